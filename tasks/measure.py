"""The measure step. It sees validation prompts only, and drives every decision."""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache

import numpy as np
import polars as pl

from autotune.bounds import lower_bound
from autotune.history import Measured, Plan, Trained
from autotune.panel import Replies
from autotune.ranking import weighted_error
from autotune.storage import tables
from autotune.storage.journal import Step
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.tasks.panels import costs, panel_of, totals


@step(Measured)
def measure(job: Job, plan: Plan) -> Done:
    """Score the round's model, and its vote with those before it, on the validation prompts."""
    run, parts, n_scored, n_wrong = job.run, [], 0, 0
    with closing(job.tables(measure_shard, ((plan, *ends) for ends in validation_shards(run, plan)))) as results:
        for part in results:
            parts.append(part)
            n_scored, n_wrong = n_scored + len(part), n_wrong + int((~part["correct"]).sum())
            job.progress(n_scored, run.history.edition.n_validation)
            if is_clearly_short(plan, n_wrong, n_scored):
                break
    measurements = tables.concat("measurements", parts)
    return Done(summarise_measurements(run, plan, measurements), {"measurements": measurements})


def is_clearly_short(plan: Plan, n_wrong: int, n_scored: int) -> bool:
    return plan.bar is not None and n_wrong >= plan.min_wrong and lower_bound(n_wrong, n_scored, 0.01) > plan.bar


def validation_shards(run: Run, plan: Plan) -> Iterator[tuple[int, int]]:
    """Where scoring may stop early, shards start small: a model far from epsilon shows it in the first."""
    start, size, largest = 0, run.history.edition.n_validation, run.history.configured.shard_size
    while start < size:
        end = min(size, start + min(largest, size if plan.bar is None else max(128, start // 2)))
        yield start, end
        start = end


def measure_shard(run: Run, plan: Plan, start: int, end: int) -> pl.DataFrame:
    model, rule = model_of(run, plan), run.parts.curriculum.rule
    panel = panel_of(run, run.prompts("validation").take(range(start, end)))
    earlier = {m: rows[start:end] for m, rows in on_record(run, (*plan.seats, model)).items() if len(rows) >= end}
    for m, rows in earlier.items():
        panel.known[m] = Replies(rows["model_answer"].to_numpy(), np.full(len(rows), "", object))
    passed = earlier[model]["passed"] if model in earlier else rule.passes(panel, model, panel.everyone)
    vote = rule.vote(panel, (*plan.seats, model))
    correct = panel.correct(panel.everyone, vote.answers)
    return tables.table(
        "measurements",
        id=panel.ids,
        passed=passed,
        model_answer=panel.known[model].answers.tolist() if model in panel.known else [None] * len(correct),
        answer=vote.answers.tolist(),
        correct=correct,
        text=[None if right else text for text, right in zip(vote.texts, correct, strict=True)],
        **costs(panel),
    )


def summarise_measurements(run: Run, plan: Plan, measurements: pl.DataFrame) -> Measured:
    """err_j and p_j rest on the prompts that every judge was scored on: all of them, in a boosted run."""
    judged, passed = on_record(run, plan.judges), measurements["passed"].to_numpy()
    n = min([len(passed), *(len(judged.get(judge, ())) for judge in plan.judges)])
    ranks = sum((judged[j]["passed"].to_numpy()[:n] for j in plan.judges if n), np.zeros(n, np.int64))
    err_j, p_j, ess = weighted_error(plan.accept, ranks, passed[:n])
    n_wrong = int((~measurements["correct"]).sum())
    return Measured(len(passed), n_wrong, float((~passed).mean()), err_j, p_j, ess, *totals(measurements)[:3])


def model_of(run: Run, plan: Plan) -> int:
    trained = run.by_round[plan.round, Trained].record
    assert isinstance(trained, Trained)
    return trained.model


def on_record(run: Run, models: tuple[int, ...]) -> dict[int, pl.DataFrame]:
    """How these models did on today's validation prompts, in the rounds that measured them."""
    rounds = sorted(run.history.current, key=lambda round: round.measured.n_scored)
    steps = {r.trained.model: run.by_round[r.plan.round, Measured] for r in rounds if r.trained.model in models}
    return {model: _answers(step) for model, step in steps.items()}


@lru_cache(128)
def _answers(step: Step) -> pl.DataFrame:
    return step.table("measurements", "passed", "model_answer")
