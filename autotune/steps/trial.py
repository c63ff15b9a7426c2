"""One step of training before any trace is bought, so that a student that cannot learn here says so for free."""

import heapq
import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Protocol, runtime_checkable

import polars as pl

from autotune.components import Components
from autotune.problems import Drawn
from autotune.prompts.edition import NewEdition
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.types import Prompt

N_TYPICAL, N_LONGEST = 256, 8


@runtime_checkable
class TriesTraining(Protocol):
    """A `Student` whose training can fail for want of context or memory."""

    def try_training(
        self, prompts: Sequence[Prompt], max_trace_tokens: int | None, folder: Path, is_new_run: bool
    ) -> list[str]:
        """Raise `InputError` if it cannot train on such prompts, and give any warnings. `folder` is for scratch."""


def try_training(run: Run, components: Components, new_edition: NewEdition | None) -> list[str]:
    student, source = components.student, components.config.source
    if not isinstance(student, TriesTraining):
        return []
    prompts = _typical_and_longest(run, components, new_edition)
    if not prompts:
        return []
    run.path.parent.mkdir(parents=True, exist_ok=True)  # beside the runs, where `student.server` can see it
    with tempfile.TemporaryDirectory(dir=run.path.parent, prefix=".trial") as folder:
        max_tokens = getattr(source, "max_tokens", None)
        return student.try_training(prompts, max_tokens, Path(folder), is_new_run=not run.history.records)


def _typical_and_longest(run: Run, components: Components, new_edition: NewEdition | None) -> list[Prompt]:
    """Of the prompts that may be trained on: the pool's, and those that come with a trace of the user's own."""
    if components.config.problem:
        drawn = Drawn(components.problem, "pool", 4 * N_TYPICAL).take(range(4 * N_TYPICAL))
        return drawn[:N_TYPICAL] + heapq.nlargest(N_LONGEST, drawn, key=lambda prompt: len(prompt.input))
    owned = new_edition.others["owned"] if new_edition else run.editions[-1].table("owned")
    blocks = iter(new_edition.sets["pool"]) if new_edition else run.editions[-1].stored("pool").blocks()
    if components.config.source.needs_recorded_trace:
        blocks = (rows.drop_nulls("trace") for rows in blocks)
    else:
        blocks = (rows.with_columns(trace=pl.lit(None, pl.String)) for rows in blocks)
    first, length = next(blocks), pl.sum_horizontal(pl.col("prompt", "trace").str.len_chars())
    longest = owned.clear()
    for rows in chain([first, owned], blocks):
        longest = pl.concat([longest, rows]).sort(length, "id", descending=True).head(N_LONGEST)
    return tables.prompts_of(pl.concat([first.head(N_TYPICAL), longest]))
