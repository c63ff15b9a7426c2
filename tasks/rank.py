"""Reads the pool. Writes `ranks`."""

from contextlib import closing

from prefect import task

from autotune.method.records import Plan
from autotune.steps.output import StepOutput
from autotune.steps.sampling import Acceptor
from autotune.steps.screening import pool_shards, rank_shard, summarise_ranks
from autotune.steps.shards import Shards
from autotune.storage import tables
from autotune.tasks import NO_RESULTS


@task(name="rank", **NO_RESULTS)
def rank(plan: Plan, shards: Shards, seed: int) -> StepOutput:
    """Count the judges that get each prompt right, a shard at a time, until enough prompts would be accepted."""
    parts, acceptor = [], Acceptor(seed, plan)
    with closing(shards.tables(rank_shard, ((plan, *ends) for ends in pool_shards(plan)))) as results:
        for part in results:
            parts.append(part)
            acceptor(part)
            shards.progress(min(acceptor.n_accepted, plan.quota), plan.quota)
            if acceptor.n_accepted >= plan.quota:
                break
    ranks = tables.concat("ranks", parts)
    return StepOutput(summarise_ranks(ranks), {"ranks": ranks})
