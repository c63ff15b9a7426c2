"""A run's model on the user's own file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from autotune.commands.load import Tuned, load, with_columns
from autotune.commands.writing import require_writable, write_rows
from autotune.config.given_rows import as_file
from autotune.errors import InputError, warn
from autotune.method.bounds import lower_bound, upper_bound
from autotune.method.records import Trained
from autotune.predictor import Prediction, Predictor
from autotune.prompts.distinct import check_golds
from autotune.prompts.identifiers import canonical_ids, digest_of, hashes, text_ids
from autotune.prompts.sheet import Sheet
from autotune.results.wording import at_most, percent, printable, table
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.storage import evaluations, tables
from autotune.storage.run import Run
from autotune.types import Progress, Prompt, silent
from autotune.verifiers.grader import Grader


@dataclass
class Score:
    """Each end of the interval holds with confidence 1 - delta."""

    n: int
    n_wrong: int
    error: float | None
    error_lower: float | None
    error_bound: float | None
    untrained_error: float | None


@dataclass(repr=False)
class Evaluation(Score):
    """Of the rows that the run has not trained on. docs/serving.md explains each field."""

    name: str
    file: str
    digest: str
    delta: float
    trained_on: Score
    by: dict[str, Score] = field(default_factory=dict)
    in_mlflow: bool = False
    notes: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        scores = {"all new rows": self, **{f"  {value[:40]}": score for value, score in self.by.items()}}
        scores |= {"rows it was trained on": self.trained_on} if self.trained_on.n else {}
        rows = [
            (
                name,
                f"{s.n:,}",
                percent(s.error),
                f"{percent(s.error_lower)} to {at_most(s.error_bound)}",
                percent(s.untrained_error),
            )
            for name, s in scores.items()
        ]
        shown = table(("", "rows", "error", f"{percent(1 - 2 * self.delta)} interval", "before training"), rows)
        return printable("\n".join([f"{self.name} on {self.file}:", shown, *self.notes]))


def evaluate(
    run: str | Path,
    file: Any,
    *,
    by: str | None = None,
    failures: str | Path | None = None,
    track: bool = True,
    progress: Progress = silent,
) -> Evaluation:
    """`file` is a path, or rows as `predict` takes them. `failures` names a file for the rows that the model fails."""
    tuned = load(run)
    with as_file(file) as path:
        if failures:
            require_writable(Path(failures), path)
        sheet = tuned.sheet(path)
    column = sheet.cells.named(by) if by else None
    if by and not column:
        raise InputError(f"{sheet.path} has no column {by!r}. Its columns are: {sheet.cells.listed()}.")
    rows = _labelled_rows(tuned, sheet)
    prompts, predictor = tables.prompts_of(rows), tuned.predictor
    predictions, is_wrong = _judged(predictor, prompts, progress)
    was_wrong = _judged(predictor.untrained(), prompts, progress)[1]

    def score(indices: Sequence[int]) -> Score:
        n, n_wrong, delta = len(indices), sum(is_wrong[i] for i in indices), tuned.run.config.delta
        if not n:
            return Score(0, 0, None, None, None, None)
        bounds = lower_bound(n_wrong, n, delta), upper_bound(n_wrong, n, delta)
        return Score(n, n_wrong, n_wrong / n, *bounds, sum(was_wrong[i] for i in indices) / n)

    is_known = canonical_ids(rows["prompt"], True).is_in(_trained_on(tuned.run).implode())
    new, groups = (~is_known).arg_true().to_list(), defaultdict(list)
    values = pl.concat(page.text(column) for page in sheet.cells.pages).fill_null("")
    for i in new if column else ():
        groups[values[i]].append(i)
    evaluation = Evaluation(
        **vars(score(new)),
        name=tuned.run.config.name,
        file=sheet.path.name,
        digest=digest_of(text_ids(rows["prompt"]), hashes(rows["answer"].fill_null(""))),
        delta=tuned.run.config.delta,
        trained_on=score(is_known.arg_true().to_list()),
        by={value: score(groups[value]) for value in sorted(groups)},
        notes=sheet.cells.reading.notes,
    )
    if n_repeats := len(new) - text_ids(rows["prompt"].gather(new)).n_unique():
        evaluation.notes.append(f"{n_repeats:,} rows repeat a prompt, so the interval is narrower than it should be.")
    if failures:
        answered = with_columns(sheet, predictions)
        wrong = [row | {"trained_on": is_known[i]} for i, row in enumerate(answered) if is_wrong[i]]
        evaluation.notes.append(f"{write_rows(wrong, Path(failures)):,} failures are in {failures}.")
    evaluation.in_mlflow = _record(tuned, evaluation, track)
    return evaluation


def _labelled_rows(tuned: Tuned, sheet: Sheet) -> pl.DataFrame:
    parts, verifier, checked = [], tuned.predictor.components.verifier, set[int]()
    for page, rows in sheet.rows(verifier):
        check_golds(page, rows, sheet, verifier, checked)
        parts.append(rows)
    return pl.concat(parts).with_row_index("id").with_columns(trace=None)


def _judged(predictor: Predictor, prompts: list[Prompt], progress: Progress) -> tuple[list[Prediction], list[bool]]:
    """As a look judges them: a reply that is cut off, or on which the verifier fails, is wrong."""
    predictions, verifier = (
        predictor.predict([prompt.input for prompt in prompts], progress=progress),
        predictor.components.verifier,
    )
    found = [None if row["answer"] is None else verifier.find(row["response"]) for row in predictions]
    return predictions, [verdict != "correct" for verdict in Grader(verifier)(prompts, found)]


def _trained_on(run: Run) -> pl.Series:
    """In any spelling, by any of the run's models."""
    steps = [step for (_, kind), step in run.by_round.items() if kind is Trained]
    keys = {key for step in steps for key in step.table("examples", "key")["key"]}
    return canonical_ids(pl.Series([tables.pack(run.trace_set.inputs[key])[0] for key in keys], dtype=pl.String), True)


def _record(tuned: Tuned, evaluation: Evaluation, track: bool) -> bool:
    """In the run's folder, from which MLflow gets it now or at the next sync."""
    try:
        evaluations.save(tuned.run.path, tuned.certificate.look.members, evaluation.as_dict())
        return track and bool(MlflowMirror().sync(tuned.run))
    except Exception as error:  # the folder may be read-only, and MLflow's client raises many kinds
        warn(f"The evaluation is not in MLflow yet ({type(error).__name__}).")
        return False
