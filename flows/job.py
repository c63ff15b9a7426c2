"""A run at work: it calls the tasks, records what they return, and tells the watchers."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from prefect import Task
from prefect.utilities.annotations import quote

from autotune.method.records import Calibration, Look, Plan, ThresholdLook
from autotune.services.dask_cluster import map_in_process
from autotune.services.watcher import TaskCall, Watcher
from autotune.steps.output import StepOutput
from autotune.steps.preparing import Prepared
from autotune.steps.shards import Mapper, Shards
from autotune.storage.run import Run


class _HandOver(BaseException):
    """Leaves the flow's function between two steps, so that Prefect can call it again."""


def _place(move: Plan | Look | Calibration | ThresholdLook) -> str:
    if isinstance(move, Plan):
        return f"phase {move.phase}, round {move.round}"
    return f"look {move.number}" if isinstance(move, Look) else f"{move.side} prompts, {move.number}"


class Job:
    # Prefect stores in clear the `__dict__` of a flow's parameter, and ours would lead to API keys.
    __slots__ = (
        "_failure",
        "_said",
        "_scratch",
        "_seconds",
        "_until",
        "error",
        "has_ended",
        "is_tracked",
        "map",
        "prepared",
        "run",
        "usd_share",
        "watchers",
    )

    def __init__(
        self, run: Run, prepared: Prepared, watcher: Watcher, cluster: Mapper | None, usd_share: float | None
    ) -> None:
        self.run, self.prepared = run, prepared
        self.watchers = [watcher]  # the first is the user's
        self.map: Mapper = cluster or partial(map_in_process, run)
        self.usd_share = usd_share  # the most that this run may take of a budget that it shares
        self.is_tracked = False  # by Prefect; otherwise its tasks are called as plain functions
        self.has_ended = False
        self.error: BaseException | None = None  # that it ended with
        self._said: set[str] = set()
        self._scratch: list[Path] = []  # of the step in hand, as is its time so far
        self._seconds = 0.0
        self._until: Callable[[], bool] | None = None  # while it gets ahead
        self._failure: Exception | None = None  # that it met then

    def get_ahead(self, flow_function: Callable[[Job], object], until: Callable[[], bool]) -> None:
        """Work while Prefect's server starts. The folder is the only state, so the flow goes on where this stops."""
        self._until = until
        try:
            flow_function(self)
        except _HandOver:
            pass
        except Exception as error:  # the flow raises it, so that Prefect shows it
            self._failure = error
        except BaseException as interruption:
            self._tell_ending(interruption)
            raise
        finally:
            self._until = None

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Tell the watchers that the flow has begun, and how the block ended."""
        if self._until:
            yield
            return
        for watcher in self.watchers:
            watcher.flow_began()
        try:
            if self._failure:
                raise self._failure
            yield
        except BaseException as error:
            self._tell_ending(error)
            raise
        self._tell_ending(None)

    def _tell_ending(self, error: BaseException | None) -> None:
        self.has_ended, self.error = True, error
        for watcher in self.watchers:
            watcher.ended(self.run, error)

    def call(self, task: Task, move: Plan | Look | Calibration | ThresholdLook, **arguments: Any) -> Any:
        """Run a task of a round or a look. Each gets the move, its shards, and the arguments that the flow names."""
        if self._until and not self._scratch and self._until():
            raise _HandOver
        name = f"{task.name} ({_place(move)})"
        for watcher in self.watchers:
            watcher.began(self.run, task.name)
        started, scratch = time.monotonic(), self.run.journal.scratch(name)
        self._scratch.append(scratch)
        shards = Shards(self.map, self.run.history.configured.shard_size, scratch, self.progress)
        if self.is_tracked:  # unquoted, Prefect would walk through every table and trace in search of futures
            quoted = {key: quote(value) for key, value in arguments.items()}
            result = task.with_options(task_run_name=name)(quote(move), quote(shards), **quoted)
        else:
            with self._untracked(task, name):
                result = task.fn(move, shards, **arguments)
        self._seconds += time.monotonic() - started
        return result

    @contextmanager
    def _untracked(self, task: Task, name: str) -> Iterator[None]:
        started, has_failed = datetime.now(UTC), True
        try:
            yield
            has_failed = False
        finally:
            for watcher in self.watchers:
                watcher.ran_untracked(TaskCall(task.task_key, name, started, datetime.now(UTC), has_failed))

    def record(self, output: StepOutput) -> None:
        self.run.append(output.record, {**output.tables, **output.large_tables}, self._seconds, output.draft)
        if output.record is self.prepared.configured:  # so that a second call of the flow does not record it again
            self.prepared = self.prepared._replace(configured=None)
        elif self.prepared.new_edition and output.record is self.prepared.new_edition.edition:
            self.prepared = self.prepared._replace(new_edition=None)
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
                for watcher in self.watchers:
                    watcher.warned(text)
