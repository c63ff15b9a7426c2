"""What every task is given, and what makes a function a step of a run."""

import shutil
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import polars as pl

from autotune.errors import warn
from autotune.files import atomic, digest
from autotune.history import Look, Plan, Record
from autotune.storage.journal import scan_table, write_table
from autotune.storage.run import Run

WORTH_KEEPING = 0.25  # seconds; a quicker shard is as cheap to do again

T = TypeVar("T")
Move = TypeVar("Move", Plan, Look)


class Mapper(Protocol):
    def __call__(self, work: Callable[..., T], run: Run, shards: Iterable[tuple]) -> Generator[T]:
        """`work(run, *shard)` for each shard, in order. The caller may stop early."""


def in_process(work: Callable[..., T], run: Run, shards: Iterable[tuple]) -> Generator[T]:
    for shard in shards:
        yield work(run, *shard)


class Watcher:
    """Told how a run is getting on. This one passes on warnings, and ignores the rest."""

    def began(self, run: Run, step: str) -> None: ...

    def advanced(self, done: int, total: int) -> None: ...

    def finished(self, run: Run) -> None:
        """A step has been added to the run's journal."""

    def warned(self, text: str) -> None:
        """Something that the user should know now, and not only at the end."""
        warn(text)


@dataclass
class Job:
    run: Run
    map: Mapper = in_process
    watchers: list[Watcher] = field(default_factory=lambda: [Watcher()])  # the first is the user's
    orchestrated: bool = False  # steps are Prefect tasks
    usd_share: float | None = None  # the most that this run may take of a budget that it shares
    scratch: Path = field(init=False)  # of the step in hand
    _said: set[str] = field(init=False, default_factory=set)

    def warn(self, *texts: str) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                self.watchers[0].warned(text)

    def progress(self, done: int, total: int) -> None:
        for watcher in self.watchers:
            watcher.advanced(done, total)

    def record(self, done: "Done", seconds: float = 0.0) -> None:
        self.run.append(done.record, done.tables, seconds, done.draft)
        for watcher in self.watchers:
            watcher.finished(self.run)

    def tables(self, work: Callable[..., pl.DataFrame], shards: Iterable[tuple]) -> Generator[pl.DataFrame]:
        """Map `work` over shards. Those that were finished before an interruption are not done again."""
        return self.map(_cached, self.run, ((self.scratch / str(i), work, *s) for i, s in enumerate(shards)))


def _cached(run: Run, path: Path, work: Callable[..., pl.DataFrame], *shard: Any) -> pl.DataFrame:
    """A shard's table lies beside its digest, so one that is damaged is done again."""
    table, checksum = path.with_suffix(".parquet"), path.with_suffix(".sha256")
    if table.exists() and checksum.exists() and checksum.read_bytes() == digest(table).encode():
        return scan_table(table).collect()
    started = time.monotonic()
    rows = work(run, *shard)
    if time.monotonic() - started > WORTH_KEEPING:
        with atomic(table) as temporary:
            write_table(rows, temporary)
        checksum.write_text(digest(table))
    return rows


class Done(NamedTuple):
    record: Record
    tables: dict[str, pl.DataFrame] = {}
    draft: Path | None = None  # a folder from `Journal.draft` that holds the step's other files


def step(kind: type[Record]) -> Callable[[Callable[[Job, Move], Done]], Callable[[Job, Move], None]]:
    """Run as a Prefect task, and record the result. A step that is already on record does nothing."""

    def decorate(work: Callable[[Job, Move], Done]) -> Callable[[Job, Move], None]:
        @wraps(work)
        def call(job: Job, move: Move) -> None:
            if kind in job.run.history.open_round:
                return
            place = f"phase {move.phase}, round {move.round}" if isinstance(move, Plan) else f"look {move.number}"
            name = f"{work.__name__} ({place})"

            def perform() -> None:
                for watcher in job.watchers:
                    watcher.began(job.run, work.__name__)
                started, job.scratch = time.monotonic(), job.run.journal.scratch(name)
                done = work(job, move)
                job.record(done, time.monotonic() - started)
                shutil.rmtree(job.scratch, ignore_errors=True)

            (_as_task(perform, work, name) if job.orchestrated else perform)()

        return call

    return decorate


def _as_task(perform: Callable[[], None], work: Callable, run_name: str) -> Callable[[], None]:
    from prefect import task
    from prefect.cache_policies import NO_CACHE

    # It takes no arguments and returns nothing: the run folder is the only state, and Prefect stores none of it.
    named = {"name": work.__name__, "description": work.__doc__, "task_run_name": run_name}
    return task(perform, cache_policy=NO_CACHE, persist_result=False, **named)
