"""Reads the run's traces. Writes `examples`, and the model's folder."""

from dataclasses import asdict
from pathlib import Path

from prefect import task

from autotune import draws
from autotune.method.records import Plan, Trained
from autotune.protocols import Student
from autotune.steps.examples import TrainingSet
from autotune.steps.output import StepOutput
from autotune.steps.shards import Shards
from autotune.tasks import NO_RESULTS
from autotune.types import TrainingRun


@task(name="train", **NO_RESULTS)
def train(plan: Plan, shards: Shards, student: Student, examples: TrainingSet, seed: int, draft: Path) -> StepOutput:
    """Call the base learner. With nothing to learn, the round reuses an earlier model."""
    if examples.table.is_empty():
        return StepOutput(Trained(plan.fallback), {"examples": examples.table})
    training_run = TrainingRun(
        examples=examples.as_examples(),
        start=examples.base_folder(),
        seed=draws.key(seed, "train", plan.round),
        scratch=shards.scratch,
        progress=shards.progress,
        answers=examples.answers(),
    )
    (draft / "model").mkdir()
    result = student.train(training_run, draft / "model")
    return StepOutput(Trained(plan.round, len(examples.table), **asdict(result)), {"examples": examples.table}, draft)
