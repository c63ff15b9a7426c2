"""Reads the validation prompts to choose thresholds, or the certificate prompts to test them. Writes `confidences`."""

import polars as pl
from prefect import task

from autotune.method.records import Calibration, ThresholdLook
from autotune.steps.calibrating import confidence_shard, summarise_confidences
from autotune.steps.output import StepOutput
from autotune.steps.scoring import score_new_prompts
from autotune.steps.shards import Shards
from autotune.tasks import NO_RESULTS


@task(name="calibrate", **NO_RESULTS)
def calibrate(
    move: Calibration | ThresholdLook, shards: Shards, prompts: pl.DataFrame, earlier: pl.DataFrame
) -> StepOutput:
    """Score how sure a frozen model is of each prompt that it has not met before, and whether it is right."""
    rows = score_new_prompts(shards, prompts, earlier, confidence_shard, move.side, move.members)
    return StepOutput(summarise_confidences(move, rows), {"confidences": rows})
