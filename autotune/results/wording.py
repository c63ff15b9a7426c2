"""Numbers, text and tables as a reader is shown them."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import ROUND_CEILING, Context
from typing import Any

OUTCOMES = {  # of a teacher's reply
    "kept": "kept",
    "unverified": "kept unverified, for want of a gold answer",
    "wrong": "with another answer than gold",
    "no_answer": "with no answer",
    "cut_off": "cut off",
    "refused": "refused by the model",
    "rejected": "turned away by the server",
    "hidden": "with their reasoning withheld",
    "improbable": "right but too improbable",
    "deferred": "left for later",
    "failed": "that the server failed on",  # in format 1
    "error": "that the verifier failed on",
}


def printable(text: str) -> str:
    """A model's or a file's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def clipped(text: Any, width: int) -> str:
    line = " ".join(str("" if text is None else text).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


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


def date(timestamp: str | None) -> str:
    """On this machine's clock."""
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M %Z") if timestamp else "-"


def sides(sizes: Any) -> str:
    """Of an edition or an estimate."""
    held_out = f"{sizes.n_validation:,} for validation, {sizes.n_certificate:,} for the certificate"
    unlabelled = f" ({sizes.n_unlabelled:,} unlabelled)" if sizes.n_unlabelled else ""
    return f"{sizes.n_pool:,} in the pool{unlabelled}, {held_out}"
