"""Scoring on the validation prompts: the error, and the paper's err_j and p_j."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from autotune.method.batch import Replies
from autotune.method.bounds import lower_bound
from autotune.method.ranking import weighted_error
from autotune.method.records import Measured, Plan
from autotune.steps.workbench import Workbench, cost_columns, total
from autotune.storage import tables


@dataclass(frozen=True)
class Validation:
    size: int
    model: int  # the round's
    earlier: Mapping[int, pl.DataFrame]  # `passed` and `model_answer` of the models that earlier rounds have measured

    def ranges(self, plan: Plan, largest: int) -> Iterator[tuple[int, int]]:
        """Where scoring may stop early, shards start small: a model far from epsilon shows it in the first."""
        start = 0
        while start < self.size:
            wanted = self.size if plan.max_passing_error is None else max(128, start // 2)
            end = min(self.size, start + min(largest, wanted))
            yield start, end
            start = end

    def shards(self, plan: Plan, largest: int) -> Iterator[tuple]:
        """The arguments of `measure_shard`."""
        members = (*plan.voters, self.model)
        for start, end in self.ranges(plan, largest):
            known = {m: rows[start:end] for m, rows in self.earlier.items() if m in members and len(rows) >= end}
            yield members, known, start, end


def is_clearly_short(plan: Plan, n_wrong: int, n_scored: int) -> bool:
    if plan.max_passing_error is None or n_wrong < plan.min_wrong:
        return False
    return lower_bound(n_wrong, n_scored, 0.01) > plan.max_passing_error


def measure_shard(
    workbench: Workbench, members: tuple[int, ...], known: Mapping[int, pl.DataFrame], start: int, end: int
) -> pl.DataFrame:
    batch, model = workbench.batch(workbench.prompts("validation").take(range(start, end))), members[-1]
    for member, rows in known.items():
        batch.known[member] = Replies(rows["model_answer"].to_numpy(), np.full(len(rows), "", object))
    passed = known[model]["passed"] if model in known else workbench.rule.passes(batch, model, batch.all_rows)
    vote = workbench.rule.vote(batch, members)
    correct = batch.correct(batch.all_rows, vote.answers)
    return tables.table(
        "measurements",
        id=batch.ids,
        passed=passed,
        model_answer=batch.known[model].answers.tolist() if model in batch.known else [None] * len(correct),
        answer=vote.answers.tolist(),
        correct=correct,
        text=[None if right else text for text, right in zip(vote.texts, correct, strict=True)],
        **cost_columns(batch),
    )


def summarise_measurements(plan: Plan, validation: Validation, measurements: pl.DataFrame) -> Measured:
    """err_j and p_j rest on the prompts that every judge was scored on: all of them, in a boosted run."""
    passed, earlier = measurements["passed"].to_numpy(), validation.earlier
    n = min([len(passed), *(len(earlier.get(judge, ())) for judge in plan.judges)])
    ranks = np.zeros(n, np.int64)
    for judge in plan.judges if n else ():
        ranks += earlier[judge]["passed"].to_numpy()[:n]
    err_j, p_j, ess = weighted_error(plan.accept, ranks, passed[:n])
    return Measured(
        n_scored=len(passed),
        n_wrong=int((~measurements["correct"]).sum()),
        model_error=float((~passed).mean()),
        err_j=err_j,
        p_j=p_j,
        ess=ess,
        n_eval=total(measurements, "n_rollouts"),
        n_verifier=total(measurements, "n_checks"),
        n_cut_off=total(measurements, "n_cut_off"),
    )
