"""The rank step."""

from collections.abc import Iterator
from contextlib import closing
from itertools import compress

import numpy as np
import polars as pl

from autotune.history import Plan, Ranked
from autotune.ranking import eta, rank_lazily
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.tasks.panels import costs, panel_of, totals
from autotune.tasks.sample import Acceptor
from autotune.types import Ints, Prompt


@step(Ranked)
def rank(job: Job, plan: Plan) -> Done:
    """Count the judges that get each prompt right, a shard at a time, until enough prompts would be accepted."""
    parts, n_accepted, acceptor = [], 0, Acceptor(job.run.config.seed, plan)
    with closing(job.tables(rank_shard, ((plan, *ends) for ends in pool_shards(plan)))) as results:
        for part in results:
            parts.append(part)
            n_accepted += len(acceptor(part))
            job.progress(min(n_accepted, plan.quota), plan.quota)
            if n_accepted >= plan.quota:
                break
    ranks = tables.concat("ranks", parts)
    return Done(summarise_ranks(ranks), {"ranks": ranks})


def pool_shards(plan: Plan) -> Iterator[tuple[int, int]]:
    end = plan.start + plan.length
    return ((start, min(start + plan.shard, end)) for start in range(plan.start, end, plan.shard))


def candidates(run: Run, plan: Plan, start: int, end: int) -> tuple[list[Prompt], Ints]:
    """A shard's prompts and their positions, less those that would not be bought again or have no recorded trace."""
    pool = run.prompts("pool")
    positions = np.arange(start, end)
    prompts = pool.take((positions % len(pool)).tolist())
    holdings = run.holdings
    needs_record = run.config.source.needs_recorded_trace
    if plan.skip_owned or needs_record:
        is_open = [
            not plan.skip_owned if holdings.is_settled(prompt.key) else bool(prompt.trace or not needs_record)
            for prompt in prompts
        ]
        prompts, positions = list(compress(prompts, is_open)), positions[is_open]
    return prompts, positions


def rank_shard(run: Run, plan: Plan, start: int, end: int) -> pl.DataFrame:
    prompts, positions = candidates(run, plan, start, end)
    panel = panel_of(run, prompts)
    consulted, ranks = rank_lazily(panel, run.parts.curriculum.rule, plan, eta(panel.seed, plan, panel.ids))
    keys = [prompt.key for prompt in prompts]
    return tables.table(
        "ranks", position=positions, id=panel.ids, key=keys, consulted=consulted, rank=ranks, **costs(panel)
    )


def summarise_ranks(ranks: pl.DataFrame) -> Ranked:
    return Ranked(len(ranks), *totals(ranks))
