"""What the steps that roll out students have in common."""

from collections.abc import Sequence
from typing import Any

from autotune.panel import Panel
from autotune.storage.run import Run
from autotune.types import Prompt


def panel_of(run: Run, prompts: Sequence[Prompt]) -> Panel:
    return Panel(prompts, run.model, run.parts.verifier, run.config.seed)


def costs(panel: Panel) -> dict[str, Any]:
    """The columns from which a step's counts are added up."""
    return {name: getattr(panel, name) for name in ("n_rollouts", "n_checks", "n_cut_off", "faulted")}
