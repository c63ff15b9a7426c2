"""A run's model on a data set's test prompts: whether each answer is right, and whether its reasoning is."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from autotune.commands.evaluate import judged
from autotune.predictor import Predictor
from autotune.types import Prompt, silent

N_TEST = 1000


class Grade(NamedTuple):
    error: float
    soundness: float | None  # among the right answers, the share that come after the data set's own reasoning


def grade(predictor: Predictor, test_file: Path) -> Grade:
    rows = pl.read_parquet(test_file).head(N_TEST)
    prompts = [Prompt(i, i, *row) for i, row in enumerate(rows.select("question", "answer").rows())]
    predictions, is_wrong = judged(predictor, prompts, silent)
    reasoning = [row["response"].rpartition("Answer:")[0] for row in predictions]
    is_sound = np.array([_steps(own) == _steps(due) for own, due in zip(reasoning, rows["reasoning"], strict=True)])
    return Grade(float(is_wrong.mean()), None if is_wrong.all() else float(is_sound[~is_wrong].mean()))


def _steps(reasoning: str) -> list[str]:
    """Its sentences, in any order."""
    return sorted(filter(None, map(str.strip, reasoning.split("."))))
