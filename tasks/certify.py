"""Reads the certificate prompts, which decide nothing but the bound. Writes `verdicts`."""

import polars as pl
from prefect import task

from autotune.method.records import Look
from autotune.steps.output import StepOutput
from autotune.steps.scoring import certify_shard, score_new_prompts, summarise_verdicts
from autotune.steps.shards import Shards
from autotune.tasks import NO_RESULTS


@task(name="certify", **NO_RESULTS)
def certify(look: Look, shards: Shards, prompts: pl.DataFrame, earlier: pl.DataFrame) -> StepOutput:
    """Score a frozen model on the certificate prompts that it has not met before, and bound its error over all."""
    verdicts = score_new_prompts(shards, prompts, earlier, certify_shard, look.members)
    return StepOutput(summarise_verdicts(look, verdicts), {"verdicts": verdicts})
