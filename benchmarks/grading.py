"""A run's model on a data set's test prompts."""

from pathlib import Path

import polars as pl

from autotune.commands.evaluate import judged
from autotune.predictor import Predictor
from autotune.types import Prompt, silent

N_TEST = 1000


def error_on(predictor: Predictor, test_file: Path) -> float:
    rows = pl.read_parquet(test_file).head(N_TEST)
    prompts = [Prompt(i, i, *row) for i, row in enumerate(rows.select("question", "answer").rows())]
    _, is_wrong = judged(predictor, prompts, silent)
    return float(is_wrong.mean())
