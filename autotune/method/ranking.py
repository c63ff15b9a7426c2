"""Algorithm 2's acceptance test, with the draw made first so that ranking can stop early."""

from collections.abc import Sequence

import numpy as np

from autotune import draws
from autotune.method.batch import PromptBatch
from autotune.method.records import Plan
from autotune.method.voting import Rule
from autotune.types import Bools, Floats, Ints, Seeds


def acceptance_draws(seed: int, plan: Plan, ids: Seeds) -> Floats:
    return draws.uniform(draws.mix(draws.key(seed, "accept", plan.phase), ids))


def undecided(accept: Sequence[float], draw: Floats, rank: Ints, consulted: Ints | int) -> Bools:
    """Whether the judges not yet consulted could still change the outcome."""
    j = len(accept) - 1
    lowest, highest = np.zeros((2, j + 1, j + 1))  # over the ranks still possible, by rank so far and judges left
    for r in range(j + 1):
        lowest[r, : j + 1 - r] = np.minimum.accumulate(accept[r:])
        highest[r, : j + 1 - r] = np.maximum.accumulate(accept[r:])
    return (lowest[rank, j - consulted] < draw) & (draw <= highest[rank, j - consulted])


def rank_lazily(batch: PromptBatch, rule: Rule, plan: Plan, draw: Floats) -> tuple[Ints, Ints]:
    """How many judges each prompt met, and how many of those were right (equations 6 and 17)."""
    consulted, rank = np.zeros((2, len(draw)), np.int64)
    judged_as = rule.representatives(batch)
    waiting = batch.all_rows  # whose acceptance is not decided yet
    verdicts: dict[int, Bools] = {}  # a model may be a judge several times, and is asked once
    for i, judge in enumerate(plan.judges):
        waiting = waiting[undecided(plan.accept, draw[waiting], rank[judged_as[waiting]], i)]
        if not len(waiting):
            break
        live = np.flatnonzero(np.bincount(judged_as[waiting]))
        if judge not in verdicts:
            verdicts[judge] = np.zeros(len(draw), bool)
            verdicts[judge][live] = rule.passes(batch, judge, live)
        rank[live] += verdicts[judge][live]
        consulted[live] += 1
    batch.faulted = batch.faulted[judged_as]
    return consulted[judged_as], rank[judged_as]


def accepted(accept: Sequence[float], draw: Floats, rank: Ints, faulted: Bools) -> Bools:
    """A verifier's fault is no reason to buy a trace."""
    return (draw <= np.array(accept)[rank]) & ~faulted


def weighted_error(accept: Sequence[float], rank: Ints, passed: Bools) -> tuple[float | None, float, float]:
    """err_j, p_j (equation 13) and the effective sample size, from full ranks."""
    weights = np.array(accept)[rank]
    if not weights.any():
        return None, 0.0, 0.0
    scaled = weights / weights.max()
    return (
        float(scaled[~passed].sum() / scaled.sum()),
        float(weights.mean()),
        float(scaled.sum() ** 2 / (scaled**2).sum()),
    )
