"""Reads the certificate prompts, which decide nothing but the bound. Writes `verdicts`."""

import polars as pl
from prefect import task

from autotune.method.records import Look
from autotune.steps.output import StepOutput
from autotune.steps.scoring import certify_shard, summarise_verdicts
from autotune.steps.shards import Shards, in_chunks
from autotune.storage import tables
from autotune.tasks import NO_RESULTS


@task(name="certify", **NO_RESULTS)
def certify(look: Look, shards: Shards, prompts: pl.DataFrame, earlier: pl.DataFrame) -> StepOutput:
    """Score a frozen model on the certificate prompts that it has not met before, and bound its error over all."""
    unscored = prompts.join(earlier, on="id", how="anti", maintain_order="left")["position"].to_list()
    parts = []
    for part in shards.tables(certify_shard, ((look.members, chunk) for chunk in in_chunks(unscored, shards.size))):
        parts.append(part)
        shards.progress(sum(map(len, parts)), len(unscored))
    verdicts = prompts.select("id").join(tables.concat("verdicts", [earlier, *parts]), on="id", maintain_order="left")
    return StepOutput(summarise_verdicts(look, verdicts), {"verdicts": verdicts})
