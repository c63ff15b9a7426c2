"""Scoring how sure a model is of each held-out prompt, for the certified share."""

from collections.abc import Sequence

import polars as pl

from autotune.method.confidence import answer_with_confidence
from autotune.method.records import Calibrated, Calibration, ThresholdLook, ThresholdScored
from autotune.method.thresholds import choose, tally
from autotune.problems.base import Side
from autotune.steps.workbench import Workbench, cost_columns, total
from autotune.storage import tables


def confidence_shard(
    workbench: Workbench, side: Side, members: tuple[int, ...], positions: Sequence[int]
) -> pl.DataFrame:
    batch = workbench.batch(workbench.prompts(side).take(positions))
    replies, confidence = answer_with_confidence(batch, workbench.rule, members)
    correct = batch.correct(batch.all_rows, replies.answers)
    return tables.table(
        "confidences",
        id=batch.ids,
        answer=replies.answers.tolist(),
        correct=correct,
        confidence=confidence,
        **cost_columns(batch),
    )


def summarise_confidences(move: Calibration | ThresholdLook, rows: pl.DataFrame) -> Calibrated | ThresholdScored:
    scores = rows["confidence"].to_numpy(), rows["correct"].to_numpy()
    costs = {
        "n_eval": total(rows, "n_rollouts"),
        "n_verifier": total(rows, "n_checks"),
        "n_cut_off": total(rows, "n_cut_off"),
    }
    if isinstance(move, Calibration):
        return Calibrated(choose(move, *scores), **costs)
    n_confident, n_wrong, bounds = tally(move, *scores)
    return ThresholdScored(n_confident, n_wrong, bounds, **costs)
