"""Numbers, text and tables as a reader is shown them."""

import re
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context
from typing import Any


def printable(text: str) -> str:
    """A model's or a file's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def clipped(text: Any, width: int) -> str:
    line = " ".join(str("" if text is None else text).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.3g}%"


def at_most(bound: float | None) -> str:
    """Rounded up, so that it is still a bound."""
    return "-" if bound is None else percent(float(Context(3, ROUND_CEILING).create_decimal(repr(bound))))


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 or not usd else f"${usd:.4f}"


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:,.1f} h"
    )
