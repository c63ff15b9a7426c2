"""Reads `ranks`. What it accepts and `retry` does not solve is written as `selected`."""

import polars as pl
from prefect import task

from autotune.method.records import Plan
from autotune.steps.sampling import accept
from autotune.steps.shards import Shards
from autotune.tasks import NO_RESULTS


@task(name="sample", **NO_RESULTS)
def sample(plan: Plan, shards: Shards, seed: int, ranks: pl.DataFrame) -> pl.DataFrame:
    """Algorithm 2's rejection sampling: accept each prompt with the probability that its rank has, up to the quota."""
    return accept(seed, plan, ranks)
