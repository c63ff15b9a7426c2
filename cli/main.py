"""The `autotune` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from autotune.cli import inspecting, running
from autotune.errors import AutoTuneError, InputError
from autotune.results.wording import printable

app = typer.Typer(
    help="Teach a model to reason: buy traces only where it fails, and stop at a certified error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # it would print local variables, keys among them
)
for module, names in (
    (running, "demo init plan run resume compare schedule"),
    (inspecting, "status audit report grade evaluate predict export ui"),
):
    for name in names.split():
        app.command()(getattr(module, name))


def main() -> None:
    """Exit status: 0 it ended in order, 1 a fault or a failed audit, 2 bad input, 130 interrupted."""
    try:
        with _only_results_on_stdout(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app()
    except AutoTuneError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        _fail(f"{error}. Finished steps are kept: put this right, and run the command again.", 1)
    except Exception:  # such as one of the user's own code, whose text may quote a prompt
        _fail(f"Finished steps are kept.\n{traceback.format_exc()}", 1)


@contextmanager
def _only_results_on_stdout() -> Iterator[None]:
    """What the user's code, a library or a child process writes to the descriptor goes to standard error, for good."""
    encoding = sys.stdout.encoding
    if sys.stdout is not sys.__stdout__:  # the command was called from Python, with its output redirected
        yield
        return
    with os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding, errors="backslashreplace") as results:
        os.dup2(2, 1)
        with redirect_stdout(results):
            yield


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(printable(f"Warning: {message}"), file=sys.stderr)


def _fail(message: str, status: int) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
