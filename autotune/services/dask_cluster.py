"""Shards on Dask. Workers read the run folder themselves, so a task carries a path and a few numbers."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.config import Config
from autotune.errors import InputError
from autotune.steps.inputs import workbench_of
from autotune.steps.shards import Mapper
from autotune.steps.workbench import Workbench
from autotune.storage.run import Run

WORTH_SENDING = 2.0  # seconds that a shard takes
_ONE_AT_A_TIME = threading.Lock()  # a worker's threads would share one model


@contextmanager
def dask_mapper(config: Config, run: Run) -> Iterator[Mapper | None]:
    """None if the config asks for no workers."""
    workers = config.workers
    if workers.count == 1 and not workers.address:
        yield None
        return
    with ExitStack() as stack:

        @cache
        def connect() -> Mapper:
            from distributed import Client

            try:
                client = Client(workers.address or stack.enter_context(_local_cluster(workers.count)))
            except OSError as error:
                raise InputError(f"Cannot reach the Dask scheduler at {workers.address}: {error}") from None
            stack.enter_context(client)
            load_students = cache(partial(_load_students, client, run))

            def mapper[T](work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
                load_students()
                return _map(client, run, work, shards)

            return mapper

        yield _OnceWorthIt(run, connect) if config.student.is_quick and not workers.address else connect()


def map_in_process[T](run: Run, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
    for shard in shards:
        yield work(workbench_of(run), *shard)


class _OnceWorthIt:
    """A `Mapper` that starts no worker until a shard has taken long, as with a slow verifier."""

    def __init__(self, run: Run, connect: Callable[[], Mapper]) -> None:
        self.run, self.connect, self.is_worth_it = run, connect, False

    def __call__[T](self, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
        remaining = iter(shards)
        while not self.is_worth_it:
            if (shard := next(remaining, None)) is None:
                return
            started = time.monotonic()
            result = work(workbench_of(self.run), *shard)
            self.is_worth_it = time.monotonic() - started > WORTH_SENDING
            yield result
        yield from self.connect()(work, remaining)


def _local_cluster(n_workers: int) -> Any:
    from distributed import LocalCluster

    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // n_workers))
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        processes=True,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
        env=dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), threads),
    )


def _load_students(client: Any, run: Run) -> list[Any]:
    """All workers at once, and not each at its first shard. The futures must be kept, or Dask drops the work."""
    arguments = (_load_student, str(run.path), run.history.configured.run_id, Opaque(()))
    return [client.submit(_work, *arguments, workers=[worker], pure=False) for worker in client.nthreads()]


def _load_student(workbench: Workbench) -> None:
    _ = workbench.components.student


def _map[T](client: Any, run: Run, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
    """A few shards run ahead. If the caller stops early they are dropped, so no result depends on the workers."""
    from distributed import wait

    submitted = (
        client.submit(_work, work, str(run.path), run.history.configured.run_id, Opaque(shard), pure=False)
        for shard in shards
    )
    n_workers, ahead = max(1, len(client.nthreads())), deque[Any]()
    try:
        while True:
            # A shard that has begun cannot be stopped, so none is sent while the caller may be about to stop.
            if ahead and ahead[0].done():
                yield ahead.popleft().result()
                continue
            running = [future for future in ahead if not future.done()]
            new = list(islice(submitted, min(n_workers - len(running), 2 * n_workers - len(ahead))))
            ahead.extend(new)
            if not ahead:
                return
            if running or new:
                wait(running + new, return_when="FIRST_COMPLETED")
    finally:
        client.cancel(list(ahead))


class Opaque:
    """Dask would take a tuple that begins with a function for a task, and walk through every list."""

    def __init__(self, arguments: tuple) -> None:
        self.arguments = arguments


@lru_cache(1)
def _opened(path: str, run_id: str) -> Run:
    """One for each worker process, and with it the loaded student."""
    return Run.open(Path(path))


def _work[T](work: Callable[..., T], path: str, run_id: str, shard: Opaque) -> T:
    with _ONE_AT_A_TIME:
        return work(workbench_of(_opened(path, run_id).refresh()), *shard.arguments)
