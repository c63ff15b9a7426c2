"""Ranking the pool's prompts: how many of the round's judges get each one right."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from autotune.errors import AutoTuneError
from autotune.method.batch import PromptBatch
from autotune.method.confidence import answer_with_confidence, greedy_confidence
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

    trace_set = workbench.trace_set.as_seen_by(plan)

    def is_candidate(prompt: Prompt) -> bool:
        if trace_set.is_settled(prompt.key):
            return not plan.skip_settled
        return bool(prompt.trace) or not needs_trace

    chosen = list(map(is_candidate, prompts))
    return list(compress(prompts, chosen)), positions[chosen]


def rank_shard(workbench: Workbench, plan: Plan, start: int, end: int) -> pl.DataFrame:
    prompts, positions = candidates(workbench, plan, start, end)
    is_labelled = np.array([prompt.is_labelled for prompt in prompts], bool)
    parts = [
        rank(workbench, plan, list(compress(prompts, rows)), positions[rows])
        for rank, rows in ((_by_gold, is_labelled), (_by_confidence, ~is_labelled))
        if rows.any()
    ]
    return tables.concat("ranks", parts).sort("position")


def _by_gold(workbench: Workbench, plan: Plan, prompts: list[Prompt], positions: Ints) -> pl.DataFrame:
    batch = workbench.batch(prompts)
    consulted, ranks = rank_lazily(batch, workbench.rule, plan, acceptance_draws(batch.seed, plan, batch.ids))
    if (n_faults := int(batch.faulted.sum())) > max(FEW_FAULTS, len(prompts) / 2):  # none of them would be bought
        raise AutoTuneError(
            f"The verifier gave no verdict on {n_faults} of {len(prompts)} of the student's answers: "
            f"{batch.verifier.fault}. Raise verifier.timeout, or have it return False for answers that take too long."
        )
    confidence = np.full(len(prompts), np.nan)
    doubted_ranks = list(filter(plan.needs_confidence, range(len(plan.accept))))
    if len(doubted := np.flatnonzero(np.isin(ranks, doubted_ranks))):
        confidence[doubted] = greedy_confidence(batch, plan.judges[-1], doubted)
    return _table(batch, positions, consulted=consulted, rank=ranks, confidence=pl.Series(confidence, nan_to_null=True))


def _by_confidence(workbench: Workbench, plan: Plan, prompts: list[Prompt], positions: Ints) -> pl.DataFrame:
    """With no gold, no judge is known to be right. How sure they are stands in for that."""
    batch, n = workbench.batch(prompts), len(prompts)
    scores = answer_with_confidence(batch, workbench.rule, plan.judges).confidence if plan.judges else [None] * n
    return _table(batch, positions, consulted=[len(plan.judges)] * n, rank=[0] * n, confidence=scores)


def _table(batch: PromptBatch, positions: Ints, **found: Any) -> pl.DataFrame:
    keys = [prompt.key for prompt in batch.prompts]
    columns = {"confidence": [None] * len(keys)} | found | cost_columns(batch)
    return tables.table("ranks", position=positions, id=batch.ids, key=keys, **columns)


def summarise_ranks(ranks: pl.DataFrame) -> Ranked:
    return Ranked(
        n_screened=len(ranks),
        n_student=total(ranks, "n_rollouts"),
        n_verifier=total(ranks, "n_checks"),
        n_cut_off=total(ranks, "n_cut_off"),
        n_faults=total(ranks, "faulted"),
    )
