"""Ranking the pool's prompts: how many of the round's judges get each one right."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import polars as pl

from autotune.errors import AutoTuneError
from autotune.method.ranking import acceptance_draws, rank_lazily
from autotune.method.records import Plan, Ranked
from autotune.sources.source import FEW_FAULTS
from autotune.steps.workbench import Workbench, cost_columns, total
from autotune.storage import tables
from autotune.types import Ints, Prompt


def pool_shards(plan: Plan) -> Iterator[tuple[int, int]]:
    end = plan.start + plan.length
    return ((start, min(start + plan.rank_shard_size, end)) for start in range(plan.start, end, plan.rank_shard_size))


def candidates(workbench: Workbench, plan: Plan, start: int, end: int) -> tuple[list[Prompt], Ints]:
    """A shard's prompts and their positions, less those that would not be bought again or have no recorded trace."""
    pool, positions = workbench.prompts("pool"), np.arange(start, end)
    prompts = pool.take((positions % len(pool)).tolist())
    needs_trace = workbench.components.config.source.needs_recorded_trace
    if not plan.skip_settled and not needs_trace:
        return prompts, positions

    def is_candidate(prompt: Prompt) -> bool:
        if workbench.trace_set.is_settled(prompt.key):
            return not plan.skip_settled
        return bool(prompt.trace) or not needs_trace

    chosen = list(map(is_candidate, prompts))
    return list(compress(prompts, chosen)), positions[chosen]


def rank_shard(workbench: Workbench, plan: Plan, start: int, end: int) -> pl.DataFrame:
    prompts, positions = candidates(workbench, plan, start, end)
    batch = workbench.batch(prompts)
    consulted, ranks = rank_lazily(batch, workbench.rule, plan, acceptance_draws(batch.seed, plan, batch.ids))
    if (n_faults := int(batch.faulted.sum())) > max(FEW_FAULTS, len(prompts) / 2):  # none of them would be bought
        raise AutoTuneError(
            f"The verifier gave no verdict on {n_faults} of {len(prompts)} of the student's answers: "
            f"{batch.verifier.fault}. Raise verifier.timeout, or have it return False for answers that take too long."
        )
    keys = [prompt.key for prompt in prompts]
    return tables.table(
        "ranks", position=positions, id=batch.ids, key=keys, consulted=consulted, rank=ranks, **cost_columns(batch)
    )


def summarise_ranks(ranks: pl.DataFrame) -> Ranked:
    return Ranked(
        n_screened=len(ranks),
        n_student=total(ranks, "n_rollouts"),
        n_verifier=total(ranks, "n_checks"),
        n_cut_off=total(ranks, "n_cut_off"),
        n_faults=total(ranks, "faulted"),
    )
