"""Reads the accepted prompts. Writes `retries`, with the traces that the student wrote itself."""

from collections.abc import Sequence

import polars as pl
from prefect import task

from autotune.method.records import Plan
from autotune.steps.retrying import retry_shard, retry_shards
from autotune.steps.shards import Shards
from autotune.storage import tables
from autotune.tasks import NO_RESULTS


@task(name="retry", **NO_RESULTS)
def retry(plan: Plan, shards: Shards, positions: Sequence[int]) -> pl.DataFrame:
    """Let the student try each failure again before the teacher is paid. What it gets right, it can teach itself."""
    chunks, parts = retry_shards(plan, positions, shards.size), []
    for part in shards.tables(retry_shard, ((plan, chunk) for chunk in chunks)):
        parts.append(part)
        shards.progress(len(parts), len(chunks))
    return tables.concat("retries", parts)
