"""What the steps that roll out students have in common."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from autotune.panel import Panel
from autotune.storage.run import Run
from autotune.types import Prompt

_COSTS = ("n_rollouts", "n_checks", "n_cut_off", "faulted")


def panel_of(run: Run, prompts: Sequence[Prompt]) -> Panel:
    return Panel(prompts, run.model, run.parts.verifier, run.config.seed)


def costs(panel: Panel) -> dict[str, Any]:
    """The columns from which a step's counts are added up."""
    return {name: getattr(panel, name) for name in _COSTS}


def totals(rows: pl.DataFrame) -> tuple[int, int, int, int]:
    return rows.select(_COSTS).sum().row(0)
