"""The `autotune` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys

import typer

from autotune.cli import inspecting, running
from autotune.errors import AutoTuneError, InputError

app = typer.Typer(
    help="Teach a model to reason: buy traces only where it fails, and stop at a certified error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # it would print local variables, keys among them
)
for module, names in (
    (running, "demo init plan run resume compare schedule"),
    (inspecting, "status audit report grade predict export ui"),
):
    for name in names.split():
        app.command()(getattr(module, name))


def main() -> None:
    """Exit status: 0 it ended in order, 1 a fault or a failed audit, 2 bad input, 130 interrupted."""
    try:
        app()
    except AutoTuneError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        _fail(f"{error}. Finished steps are kept: put this right, and run the command again.", 1)


def _fail(message: str, status: int) -> None:
    from autotune.results.wording import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
