"""A run's report: one HTML file that needs nothing else."""

import base64
import json
from collections import Counter
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from autotune.commands import plots
from autotune.commands.failure_kinds import breakdowns
from autotune.config.loading import flatten
from autotune.files import atomic
from autotune.method.certificate import served
from autotune.method.records import Calibration, Measured, ThresholdLook
from autotune.results import summary
from autotune.results.replies import all_traces, with_gold
from autotune.results.result import Result, result_of
from autotune.results.wording import OUTCOMES, clipped, dollars, percent
from autotune.services.mlflow_mirror import MlflowMirror, last_sync
from autotune.sources.trace_set import LEARNED
from autotune.steps.inputs import earlier_measurements, latest_confidences
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.storage.tables import pack
from autotune.types import Prompt

SAMPLES, LONGEST = 100, 2000  # of each kind; characters of each text


def report(run: str | Path, output: str | Path | None = None) -> Path:
    """Write a run's report, by default as report.html in its folder."""
    return Path(write_report(Run.open(run), Path(output) if output else None)["path"])


def write_report(run: Run, output: Path | None) -> dict[str, Any]:
    """It goes to MLflow too, if the run was mirrored there and it can be reached."""
    page, in_mlflow = render(run), False
    for path in {run.path / "report.html", output or run.path / "report.html"}:
        with atomic(path) as temporary:
            temporary.write_text(page, encoding="utf-8")
    if last_sync(run.path):
        with suppress(Exception):  # the mirror takes it along whenever it next catches up
            in_mlflow = bool(MlflowMirror().sync(run))
    return {"path": str(output or run.path / "report.html"), "in_mlflow": in_mlflow}


def render(run: Run) -> str:
    result, traces = result_of(run), all_traces(run)
    prompts, scored = _validation(run)
    outcomes = traces.group_by("outcome").agg(pl.col("n_replies", "input_tokens", "output_tokens", "usd").sum())
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(percent=percent, dollars=dollars, whole="{:,}".format, clip=_clip)
    template = environment.from_string(
        resources.files("autotune.commands").joinpath("report.html.jinja").read_text("utf-8")
    )
    unverified = traces.filter(outcome="unverified")
    return template.render(
        result=result,
        verdict=summary.verdict(result).replace("`", ""),
        failure=summary.failed_firing(result),
        outlook=summary.outlook(result),
        facts=[*summary.setting(run), *summary.costs(result)],
        kinds=breakdowns(run, prompts, (~scored["correct"]).to_list())
        if prompts and not scored["correct"].all()
        else {},
        is_boosted=run.components.curriculum.err_star is not None,
        serving=_serving(result),
        outcome_names=OUTCOMES,
        remarks=summary.remarks(result),
        figures=[
            (title, caption, base64.b64encode(plots.as_svg(axes)).decode())
            for title, caption, axes in _figures(run, result)
        ],
        outcomes=outcomes.sort("n_replies", "outcome", descending=True).collect().to_dicts(),
        samples={
            "Bought traces": _sample_of(run, traces.filter(pl.col("outcome") == "kept")),
            **({"Unverified traces": _sample_of(run, unverified)} if result.n_unverified else {}),
            **({"The student's own traces": _own(run)} if result.n_solved else {}),
            "Rejected replies": _sample_of(run, traces.filter(~pl.col("outcome").is_in(LEARNED))),
            "Validation prompts that still fail": _failures(prompts, scored),
        },
        settings=flatten(
            {
                "config": run.config.model_dump(mode="json"),
                "versions": json.loads(run.history.configured.versions),
                "revisions": run.components.identities,
            }
        ),
        head=run.journal.steps[-1].digest,
    )


def _clip(text: str) -> str:
    return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} […] {text[-LONGEST // 2 :]}"


def _figures(run: Run, result: Result) -> list[tuple[str, str, Any]]:
    size, rounds = (4.8, 3.2), run.history.rounds_on_edition if run.editions else []
    figures = [
        (
            "Error against spending",
            "On the validation prompts, after each phase. The dashed line is the target.",
            plots.comparison([result], None, size),
        )
    ]
    if result.usd_standalone:
        figures.append(
            (
                "Error against dollars",
                "Replies that an earlier run paid for are counted at their price.",
                plots.comparison([result], "usd_standalone", size),
            )
        )
    if not result.certified and (confidences := _confidences(run, result)):
        caption = "Validation chooses thresholds of confidence, and the certificate prompts test them."
        figures.append(("Error against share", caption, plots.error_by_share(result, confidences)))
    caption = "err_j is the new model's error on the prompts that the phase aimed at; p_j is their share."
    if err_star := run.components.curriculum.err_star:
        figures.append(("Phase by phase", caption, plots.by_phase(result, err_star)))
    if rounds and len(rounds[-1].members) > 1:
        members = rounds[-1].members
        passed = earlier_measurements(run, members)
        ranks: Any = sum(passed[model]["passed"].cast(pl.Int64) for model in members)
        figures.append(
            ("Ranks", "How many of the last round's models get each prompt right.", plots.histogram(Counter(ranks)))
        )
    return figures


def _confidences(run: Run, result: Result) -> dict[str, pl.DataFrame]:
    """The served model's, on each held-out side where they were scored."""
    members = tuple(result.model)
    steps = {side: latest_confidences(run, side, members) for side in (Calibration.side, ThresholdLook.side)}
    return {side: step.table("confidences", "confidence", "correct") for side, step in steps.items() if step}


def _serving(result: Result) -> list[tuple[str, int, int, float | None]]:
    """For each way to serve 1,000 prompts: the student's replies, the teacher's, and the latter's price if known."""
    if result.certified or result.confident_share is None:
        return []
    n_replies, n_left = result.n_cot + result.n_reference, round(1000 * (1 - result.confident_share))
    price = result.usd_standalone / n_replies if n_replies else 0.0
    ways = [("the teacher alone", 0, 1000), ("the student, with the teacher as fallback", 1000, n_left)]
    return [(name, n_student, n_teacher, n_teacher * price if price else None) for name, n_student, n_teacher in ways]


def _sample_of(run: Run, traces: pl.LazyFrame) -> tuple[int, list[dict[str, Any]]]:
    """How many there are, and a sample from the whole length of the run."""
    total = traces.select(pl.len()).collect().item()
    rows = with_gold(run, traces.gather_every(max(1, -(-total // SAMPLES))).collect())
    return total, [
        row
        | {
            "label": f"phase {row['phase']}, {OUTCOMES[row['outcome']]}. {_answers(row['gold'], row['answer'])}",
            "text": row["text"] or row["cause"],
        }
        for row in rows
    ]


def _answers(gold: str | None, stated: str | None) -> str:
    return f"Gold: {clipped(gold or 'none', 200)}. Answered: {clipped(stated or 'nothing', 200)}"


def _own(run: Run) -> tuple[int, list[dict[str, Any]]]:
    solved, inputs = list(run.trace_set.solved.items()), run.trace_set.inputs
    return len(solved), [
        {"prompt": pack(inputs[key])[0], "text": trace, "label": "right on a retry"}
        for key, (trace,) in solved[:: -(-len(solved) // SAMPLES)]
    ]


def _validation(run: Run) -> tuple[list[Prompt], pl.DataFrame]:
    """The prompts on which the served model, or the latest, was last measured, and how it did."""
    history = run.history
    if not history.rounds:
        return [], tables.concat("measurements", [])
    members = best.look.members if history.stop and (best := served(history)) else history.rounds[-1].members
    round = next(round for round in reversed(history.rounds) if round.members == members)
    scored = run.by_round[round.plan.round, Measured].table("measurements")
    return run.prompts("validation", round.plan.edition).take(range(len(scored))), scored


def _failures(prompts: list[Prompt], scored: pl.DataFrame) -> tuple[int, list[dict[str, Any]]]:
    wrong = [(prompt, row) for prompt, row in zip(prompts, scored.to_dicts(), strict=True) if not row["correct"]]
    return len(wrong), [
        {
            "prompt": pack(prompt.input)[0],
            "text": row["text"] or f"Answer: {row['answer']}",
            "label": _answers(prompt.answer, row["answer"]),
        }
        for prompt, row in wrong[:SAMPLES]
    ]
