"""One step of training before any trace is bought, so that a student that cannot learn here says so for free."""

import heapq
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Protocol, runtime_checkable

from autotune.components import Components
from autotune.problems import Drawn
from autotune.prompts.edition import NewEdition
from autotune.steps.shards import in_chunks
from autotune.storage import tables
from autotune.storage.run import Run, StoredPrompts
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
    pool, owned = _pool_and_owned(run, components, new_edition)
    if source.needs_recorded_trace:
        pool = (prompt for prompt in pool if prompt.trace)
    else:
        pool = (prompt._replace(trace=None) for prompt in pool)
    prompts = list(islice(pool, N_TYPICAL))
    prompts += heapq.nlargest(N_LONGEST, chain(pool, owned), key=lambda p: len(str(p.input)) + len(p.trace or ""))
    if not prompts:
        return []
    run.path.parent.mkdir(parents=True, exist_ok=True)  # beside the runs, where `student.server` can see it
    with tempfile.TemporaryDirectory(dir=run.path.parent, prefix=".trial") as folder:
        max_tokens = getattr(source, "max_tokens", None)
        return student.try_training(prompts, max_tokens, Path(folder), is_new_run=not run.history.records)


def _pool_and_owned(
    run: Run, components: Components, new_edition: NewEdition | None
) -> tuple[Iterator[Prompt], list[Prompt]]:
    """The prompts that may be trained on: the pool's, and those that come with a trace of the user's own."""
    if components.config.problem:
        return iter(Drawn(components.problem, "pool", 4 * N_TYPICAL).take(range(4 * N_TYPICAL))), []
    edition = new_edition.edition if new_edition else run.history.edition
    scan = (lambda name: new_edition.tables[name].lazy()) if new_edition else run.editions[-1].scan
    pool = StoredPrompts(scan("pool"), edition.n_pool)
    owned = tables.prompts_of(scan("owned").collect()) if edition.n_owned else []
    return chain.from_iterable(map(pool.take, in_chunks(range(len(pool)), 2**14))), owned
