"""A run's model on the user's own file."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from autotune.commands.grade import refuse_own_answers
from autotune.commands.load import Tuned, load, with_columns
from autotune.commands.writing import require_writable, write_rows
from autotune.config.given_rows import as_file
from autotune.errors import InputError, warn
from autotune.method.bounds import lower_bound, upper_bound
from autotune.method.records import Trained
from autotune.predictor import Prediction, Predictor
from autotune.prompts.distinct import check_golds
from autotune.prompts.enlarging import learned_gold, used_prompts
from autotune.prompts.identifiers import canonical_ids, digest_of, hashes, text_ids
from autotune.prompts.sheet import Sheet
from autotune.results.wording import at_most, percent, printable, table
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.storage import evaluations, tables
from autotune.storage.run import Run
from autotune.types import Bools, Ints, Progress, Prompt, silent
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
    unseen: Score
    confident: Score
    unsure: Score
    by_column: str | None
    by: dict[str, Score] = field(default_factory=dict)
    in_mlflow: bool = False
    notes: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        scores = {"not trained on": self, **{f"  {value[:40]}": score for value, score in self.by.items()}}
        if self.confident.n and self.unsure.n:
            scores |= {"confident": self.confident, "unsure": self.unsure}
        scores |= {"never met": self.unseen} if self.unseen.n < self.n else {}
        scores |= {"trained on": self.trained_on} if self.trained_on.n else {}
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
    groups, rows = _groups(sheet, by), _labelled_rows(tuned, sheet)
    prompts, predictor = tables.prompts_of(rows), tuned.predictor
    predictions, is_wrong = judged(predictor, prompts, progress)
    refuse_own_answers(
        sheet, [(row["answer"], prompt.answer) for row, prompt in zip(predictions, prompts, strict=True)]
    )
    score = partial(_score, is_wrong, judged(predictor.untrained(), prompts, progress)[1], tuned.run.config.delta)

    ids = canonical_ids(rows["prompt"], True)
    is_trained_on = ids.is_in(_trained_on(tuned.run).implode()).to_numpy()
    is_unseen = ~is_trained_on & ~_is_screened(tuned.run, rows["prompt"])
    is_confident = np.array([row["confident"] for row in predictions], bool)
    evaluation = Evaluation(
        **vars(score(~is_trained_on)),
        name=tuned.run.config.name,
        file=sheet.path.name,
        digest=digest_of(text_ids(rows["prompt"]), hashes(rows["answer"].fill_null(""))),
        delta=tuned.run.config.delta,
        trained_on=score(is_trained_on),
        unseen=score(is_unseen),
        confident=score(~is_trained_on & is_confident),
        unsure=score(~is_trained_on & ~is_confident),
        by_column=by,
        by={value: score(own[~is_trained_on[own]]) for value, own in groups.items() if not is_trained_on[own].all()},
        notes=sheet.cells.reading.notes,
    )
    _allow_for_screening(evaluation, score(is_unseen & is_confident))
    if n_repeats := evaluation.n - text_ids(rows["prompt"].filter(~is_trained_on)).n_unique():
        evaluation.notes.append(f"{n_repeats:,} rows repeat a prompt, so the interval is narrower than it should be.")
    if failures:
        answered = with_columns(sheet, predictions)
        wrong = [answered[i] | {"trained_on": bool(is_trained_on[i])} for i in np.flatnonzero(is_wrong)]
        evaluation.notes.append(f"{write_rows(wrong, Path(failures)):,} failures are in {failures}.")
    evaluation.in_mlflow = _record(tuned, evaluation, track)
    return evaluation


def _groups(sheet: Sheet, by: str | None) -> dict[str, Ints]:
    """The rows that have each value of a column."""
    if not by:
        return {}
    if not (column := sheet.cells.named(by)):
        raise InputError(f"{sheet.path} has no column {by!r}. Its columns are: {sheet.cells.listed()}.")
    values = pl.concat(page.text(column) for page in sheet.cells.pages).fill_null("").to_frame("value")
    groups = values.with_row_index().group_by("value").agg("index").sort("value")
    return {value: np.array(rows) for value, rows in groups.iter_rows()}


def _score(is_wrong: Bools, was_wrong: Bools, delta: float, rows: Bools | Ints) -> Score:
    n, n_wrong = len(is_wrong[rows]), int(is_wrong[rows].sum())
    if not n:
        return Score(0, 0, None, None, None, None)
    bounds = lower_bound(n_wrong, n, delta), upper_bound(n_wrong, n, delta)
    return Score(n, n_wrong, n_wrong / n, *bounds, float(was_wrong[rows].mean()))


def _allow_for_screening(evaluation: Evaluation, unseen_and_confident: Score) -> None:
    """A row that was screened and not trained on was passed over for being easy."""
    unseen = evaluation.unseen
    if (confident := evaluation.confident).n > unseen_and_confident.n:
        confident.error_bound = max(confident.error_bound or 0, unseen_and_confident.error_bound or 1)
    if n_screened := evaluation.n - unseen.n:
        evaluation.error_bound = max(evaluation.error_bound or 0, unseen.error_bound or 1)
        evaluation.notes.append(
            f"The run has screened {n_screened:,} of these rows and left them for being easy, so the error on them "
            "flatters the model. Go by the rows that it never met, whose upper bound is the one given."
        )


def _is_screened(run: Run, prompts: pl.Series) -> Bools:
    if run.config.problem or not run.history.total("n_student"):
        return np.zeros(len(prompts), bool)
    ids = canonical_ids(prompts, run.history.edition.ignores_spelling)
    return ids.is_in(used_prompts(run)["canonical_id"].implode()).to_numpy()


def _labelled_rows(tuned: Tuned, sheet: Sheet) -> pl.DataFrame:
    parts, verifier, checked = [], tuned.predictor.components.verifier, set[int]()
    for page, rows in sheet.rows(verifier):
        check_golds(page, rows, sheet, verifier, checked)
        parts.append(rows)
    return pl.concat(parts).with_row_index("id").with_columns(trace=None)


def judged(predictor: Predictor, prompts: list[Prompt], progress: Progress) -> tuple[list[Prediction], Bools]:
    """As a look judges them: a reply that is cut off, or on which the verifier fails, is wrong."""
    predictions, verifier = (
        predictor.predict([prompt.input for prompt in prompts], progress=progress),
        predictor.components.verifier,
    )
    found = [None if row["answer"] is None else verifier.find(row["response"]) for row in predictions]
    return predictions, np.array(Grader(verifier)(prompts, found)) != "correct"


def _trained_on(run: Run) -> pl.Series:
    """In any spelling, by any of the run's models."""
    steps = [step for (_, kind), step in run.by_round.items() if kind is Trained]
    keys = {key for step in steps for key in step.table("examples", "key")["key"]}
    with_trace = pl.Series([tables.pack(run.trace_set.inputs[key])[0] for key in keys], dtype=pl.String)
    with_gold = (rows["prompt"] for edition in range(len(run.editions)) for rows in learned_gold(run, edition))
    return canonical_ids(pl.concat([with_trace, *with_gold]), True)


def _record(tuned: Tuned, evaluation: Evaluation, track: bool) -> bool:
    """In the run's folder, from which MLflow gets it now or at the next sync."""
    try:
        evaluations.save(tuned.run.path, tuned.certificate.look.members, evaluation.as_dict())
        return track and bool(MlflowMirror().sync(tuned.run))
    except Exception as error:  # the folder may be read-only, and MLflow's client raises many kinds
        warn(f"The evaluation is not in MLflow yet ({type(error).__name__}).")
        return False
