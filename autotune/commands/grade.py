"""Try a verifier on a file of responses."""

from pathlib import Path
from typing import Any, TypedDict

import polars as pl

from autotune.config.registry import VERIFIERS
from autotune.config.run import VerifierConfig
from autotune.errors import InputError
from autotune.prompts.formats.rows import ROW
from autotune.prompts.sheet import Sheet
from autotune.storage import tables
from autotune.types import Verdict
from autotune.verifiers import build_verifier, fitting_kind
from autotune.verifiers.extract import extract
from autotune.verifiers.grader import Grader

KINDS = [kind for kind in VERIFIERS if kind != "python"]


class Grade(TypedDict):
    row: int
    outcome: Verdict
    extracted: str | None
    gold: str | None


def grade(path: str | Path, verifier: str | None = None) -> list[Grade]:
    """Check `response` against `answer` on each row. `verifier` is a kind, or "module:name" for your own function."""
    return graded(Path(path), verifier)[1]


def graded(path: Path, verifier: str | None) -> tuple[str, list[Grade]]:
    """The same, with the kind that was used: by default, the one that fits the gold answers."""
    by_function = ":" in (verifier or "")
    if verifier and not by_function and verifier not in KINDS:
        raise InputError(
            f"There is no verifier {verifier!r}. Use {', '.join(KINDS)}, or module:name for your own function."
        )
    sheet = Sheet(path)
    responses = sheet.text(sheet.require("response")).fill_null("")
    rows = sheet.answers(required=not by_function, with_traces=False).with_columns(
        id=pl.int_range(pl.len()), prompt=pl.lit(""), is_chat=False, extra=sheet.text(None)
    )
    if by_function and sheet.column("prompt"):
        rows = rows.with_columns(sheet.prompts.drop("reply"))
    if by_function:
        rows = rows.with_columns(extra=sheet.extras(sheet.column("prompt"), sheet.column("answer")))
    kind: Any = "python" if by_function else verifier or fitting_kind(rows["answer"].unique().to_list())
    settings = VerifierConfig(kind=kind, function=verifier if by_function else None)
    answers = list(map(extract, responses))
    outcomes = Grader(build_verifier(settings, Path.cwd()))(tables.prompts_of(rows), answers)
    columns = zip(sheet.cells.rows[ROW], outcomes, answers, rows["answer"], strict=True)
    return kind, [
        {"row": row, "outcome": outcome, "extracted": found, "gold": gold} for row, outcome, found, gold in columns
    ]
