"""What the work on one shard may use. It may run on a Dask worker, which builds its own from the run's folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from autotune.components import Components
from autotune.method.batch import PromptBatch
from autotune.method.voting import Rule
from autotune.problems.base import Side
from autotune.protocols import PromptSet
from autotune.sources.trace_set import TraceSet
from autotune.types import Prompt

_COSTS = ("n_rollouts", "n_checks", "n_cut_off", "faulted")


@dataclass(frozen=True)
class Workbench:
    components: Components
    prompts: Callable[[Side], PromptSet]
    trace_set: TraceSet

    @property
    def rule(self) -> Rule:
        return self.components.curriculum.rule

    def batch(self, prompts: Sequence[Prompt]) -> PromptBatch:
        components = self.components
        return PromptBatch(prompts, components.models, components.verifier, components.config.seed)


def cost_columns(batch: PromptBatch) -> dict[str, Any]:
    """The columns from which a step's counts are added up."""
    return {name: getattr(batch, name) for name in _COSTS}


def total(rows: pl.DataFrame, column: str) -> int:
    return int(rows[column].sum())
