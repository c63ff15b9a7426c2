"""A run at work: it calls the tasks, records what they return, and tells the watchers."""

import shutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from prefect import Task
from prefect.utilities.annotations import quote

from autotune.method.records import Look, Plan
from autotune.services.watcher import Watcher
from autotune.steps.inputs import workbench_of
from autotune.steps.output import StepOutput
from autotune.steps.preparing import Prepared
from autotune.steps.shards import Mapper, Shards
from autotune.storage.run import Run

T = TypeVar("T")


class Job:
    # Prefect stores in clear the `__dict__` of a flow's parameter, and ours would lead to API keys.
    __slots__ = ("_said", "_scratch", "_seconds", "is_tracked", "map", "prepared", "run", "usd_share", "watchers")

    def __init__(
        self, run: Run, prepared: Prepared, watcher: Watcher, cluster: Mapper | None, usd_share: float | None
    ) -> None:
        self.run, self.prepared = run, prepared
        self.watchers = [watcher]  # the first is the user's
        self.map: Mapper = cluster or self._in_process
        self.usd_share = usd_share  # the most that this run may take of a budget that it shares
        self.is_tracked = False  # by Prefect; otherwise its tasks are called as plain functions
        self._said: set[str] = set()
        self._scratch: list[Path] = []  # of the step in hand, as is its time so far
        self._seconds = 0.0

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Tell the watchers how the block ended."""
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            for watcher in self.watchers:
                watcher.ended(self.run, failure)

    def call(self, task: Task, move: Plan | Look, **arguments: Any) -> Any:
        """Run a task of a round or a look. Each gets the move, its shards, and the arguments that the flow names."""
        place = f"phase {move.phase}, round {move.round}" if isinstance(move, Plan) else f"look {move.number}"
        name = f"{task.name} ({place})"
        for watcher in self.watchers:
            watcher.began(self.run, task.name)
        started, scratch = time.monotonic(), self.run.journal.scratch(name)
        self._scratch.append(scratch)
        shards = Shards(self.map, self.run.history.configured.shard_size, scratch, self.progress)
        if self.is_tracked:  # unquoted, Prefect would walk through every table and trace in search of futures
            quoted = {key: quote(value) for key, value in arguments.items()}
            result = task.with_options(task_run_name=name)(quote(move), quote(shards), **quoted)
        else:
            result = task.fn(move, shards, **arguments)
        self._seconds += time.monotonic() - started
        return result

    def record(self, output: StepOutput) -> None:
        self.run.append(output.record, {**output.tables, **output.large_tables}, self._seconds, output.draft)
        for watcher in self.watchers:
            watcher.finished(self.run)
        for folder in self._scratch:
            shutil.rmtree(folder, ignore_errors=True)
        self._scratch, self._seconds = [], 0.0

    def progress(self, done: int, total: int) -> None:
        for watcher in self.watchers:
            watcher.advanced(done, total)

    def warn(self, *texts: str) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                self.watchers[0].warned(text)

    def _in_process(self, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
        for shard in shards:
            yield work(workbench_of(self.run), *shard)
