"""Options that commands share, and how they print. Results go to standard output and all else to standard error."""

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from autotune.results.wording import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override the config.")]
VerifierName = Annotated[
    str | None,
    typer.Option(
        metavar="KIND", help="exact, number, math, choice, text, json, sql or module:name. Default: what fits."
    ),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or folder.")]


def working() -> AbstractContextManager[object]:
    """What the user's own code prints must not end up among the results."""
    return redirect_stdout(sys.stderr)


def emit[T](value: T, as_json: bool, describe: Callable[[T], str]) -> None:
    print(json.dumps(value, default=asdict) if as_json else printable(describe(value)), flush=True)
