"""Try a verifier on a file of responses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from autotune.config.given_rows import as_file
from autotune.config.user_objects import spec_of
from autotune.config.verifier import VerifierConfig, named_verifier
from autotune.errors import InputError
from autotune.prompts.formats.rows import ROW
from autotune.prompts.sheet import NEEDS_GOLD, Sheet
from autotune.storage import tables
from autotune.types import Verdict
from autotune.verifiers import build_verifier
from autotune.verifiers.grader import Grader, shown


class Grade(TypedDict):
    row: int
    outcome: Verdict
    extracted: str | None
    gold: str | None


def grade(
    path: Any, verifier: Any = None, *, response: str | None = None, database: str | Path | None = None
) -> list[Grade]:
    """Check `response` against `answer` on each row of a file, a frame or a list of dicts.

    `verifier` is a kind, or your own function, as an object or as "module:name".
    """
    with as_file(path) as file:
        return graded(file, spec_of(verifier) if callable(verifier) else verifier, response, database)[1]


def graded(
    path: Path, verifier: str | None, response: str | None, database: str | Path | None
) -> tuple[str, list[Grade]]:
    """The same, with the kind that was used: by default, the one that fits the gold answers."""
    keys: dict[str, Any] = named_verifier(verifier or ("sql" if database else None))
    if (keys.get("kind") == "sql") != bool(database):
        raise InputError("The sql verifier and --database FILE go together: give both or neither.")
    settings = VerifierConfig(**keys, database=Path(database) if database else None)
    settings.identity(Path.cwd(), None, None)  # which refuses a function or a database that is not there
    sheet = Sheet(path, verifier=settings, response=response, usual_part=None, needs_prompt=False)
    column, kind = sheet.columns.require("response"), sheet.choose_verifier()
    own, grades = build_verifier(sheet.verifier, Path.cwd()), list[Grade]()
    for page, rows in sheet.rows(own):
        answers = [own.find(reply) for reply in page.text(column).fill_null("")]
        prompts = tables.prompts_of(rows.with_row_index("id").with_columns(trace=None))
        for row, prompt, found, verdict in zip(
            page.places[ROW], prompts, answers, Grader(own)(prompts, answers), strict=True
        ):
            outcome: Verdict = "error" if verdict == "raised" else verdict
            grades.append({"row": row, "outcome": outcome, "extracted": shown(found, own), "gold": prompt.answer})
    refuse_own_answers(sheet, [(row["extracted"], row["gold"]) for row in grades])
    return kind, grades


def refuse_own_answers(sheet: Sheet, pairs: Sequence[tuple[str | None, str | None]]) -> None:
    """`predict` on a list gives no column of gold. `pairs` has a model's answer and the file's for each row."""
    columns = [name for name in sheet.cells.columns if name != "confident"]
    if columns == ["prompt", "answer", "response"] and sum(a == b for a, b in pairs) >= 0.95 * len(pairs):
        raise InputError(
            f"{sheet.path} looks like the output of `predict`, whose `answer` is the model's own and not gold. "
            f"{NEEDS_GOLD} If these are gold, name their column `gold`."
        )
