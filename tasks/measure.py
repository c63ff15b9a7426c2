"""Reads the validation prompts, which drive every decision. Writes `measurements`."""

from contextlib import closing

from prefect import task

from autotune.method.records import Plan
from autotune.steps.measuring import Validation, is_clearly_short, measure_shard, summarise_measurements
from autotune.steps.output import StepOutput
from autotune.steps.shards import Shards
from autotune.storage import tables
from autotune.tasks import NO_RESULTS


@task(name="measure", **NO_RESULTS)
def measure(plan: Plan, shards: Shards, validation: Validation) -> StepOutput:
    """Score the round's model, and its vote with those before it, on the validation prompts."""
    parts, n_scored, n_wrong = [], 0, 0
    with closing(shards.tables(measure_shard, validation.shards(plan, shards.size))) as results:
        for part in results:
            parts.append(part)
            n_scored += len(part)
            n_wrong += int((~part["correct"]).sum())
            shards.progress(n_scored, validation.size)
            if is_clearly_short(plan, n_wrong, n_scored):
                break
    measurements = tables.concat("measurements", parts)
    return StepOutput(summarise_measurements(plan, validation, measurements), {"measurements": measurements})
