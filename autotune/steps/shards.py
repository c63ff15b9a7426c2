"""A step's work comes in shards: the unit of progress, of parallel work, and of what an interruption keeps."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from autotune.files import atomic, digest
from autotune.steps.workbench import Workbench
from autotune.storage.journal import scan_table, write_table
from autotune.types import Progress

WORTH_KEEPING = 0.25  # seconds; a quicker shard is as cheap to do again


class Mapper(Protocol):
    def __call__[T](self, work: Callable[..., T], shards: Iterable[tuple]) -> Generator[T]:
        """`work(workbench, *shard)` for each shard, in order. The caller may stop early."""


@dataclass(frozen=True)
class Shards:
    map: Mapper
    size: int  # the most prompts that the student takes at once
    scratch: Path  # survives an interruption
    progress: Progress

    def tables(self, work: Callable[..., pl.DataFrame], shards: Iterable[tuple]) -> Generator[pl.DataFrame]:
        """Map `work` over shards. Those that were finished before an interruption are not done again."""
        return self.map(_cached, ((self.scratch / str(i), work, *shard) for i, shard in enumerate(shards)))


def in_chunks(positions: Sequence[int], size: int) -> list[Sequence[int]]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def _cached(workbench: Workbench, path: Path, work: Callable[..., pl.DataFrame], *shard: Any) -> pl.DataFrame:
    """A shard's table lies beside its digest, so one that is damaged is done again."""
    table, checksum = path.with_suffix(".parquet"), path.with_suffix(".sha256")
    if table.exists() and checksum.exists() and checksum.read_bytes() == digest(table).encode():
        return scan_table(table).collect()
    started = time.monotonic()
    rows = work(workbench, *shard)
    if time.monotonic() - started > WORTH_KEEPING:
        with atomic(table) as temporary:
            write_table(rows, temporary)
        checksum.write_text(digest(table))
    return rows
