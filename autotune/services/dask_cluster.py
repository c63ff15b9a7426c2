"""Shards on Dask. Workers read the run folder themselves, so a task carries a path and a few numbers."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.config.run import Workers
from autotune.errors import InputError
from autotune.steps.inputs import workbench_of
from autotune.steps.shards import Mapper, T
from autotune.storage.run import Run

_ONE_AT_A_TIME = threading.Lock()  # a worker's threads would share one model


@contextmanager
def dask_mapper(workers: Workers, run: Run) -> Iterator[Mapper | None]:
    """None if the config asks for no workers."""
    if workers.count == 1 and not workers.address:
        yield None
        return
    from distributed import Client

    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(workers.address or stack.enter_context(_local_cluster(workers.count))))
        except OSError as error:
            raise InputError(f"Cannot reach the Dask scheduler at {workers.address}: {error}") from None
        yield partial(_map, client, run)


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


def _map(client: Any, run: Run, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
    """A few shards run ahead. If the caller stops early they are dropped, so no result depends on the workers."""
    submitted = (
        client.submit(_work, work, str(run.path), run.history.configured.run_id, Opaque(shard), pure=False)
        for shard in shards
    )
    ahead = deque(islice(submitted, len(client.nthreads()) + 1))
    try:
        while ahead:
            yield ahead[0].result()
            ahead.popleft()
            ahead.extend(islice(submitted, 1))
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


def _work(work: Callable[..., T], path: str, run_id: str, shard: Opaque) -> T:
    with _ONE_AT_A_TIME:
        return work(workbench_of(_opened(path, run_id).refresh()), *shard.arguments)
