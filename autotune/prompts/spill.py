"""Tables that may not fit in memory. The first of them stay there, and the rest go to a temporary file."""

import io
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Self

import numpy as np
import polars as pl

from autotune.storage import tables
from autotune.types import Bools

MEMORY_BYTES = 1 << 26  # for each spill, and for each stretch of rows that is put in order

Stored = Callable[[], pl.DataFrame]


class Spill:
    def __init__(self) -> None:
        self.n_bytes = 0
        self._file: IO[bytes] | None = None  # it has no name, so it goes when this object or the process does

    def put(self, rows: pl.DataFrame) -> Stored:
        self.n_bytes += int(rows.estimated_size())
        if self.n_bytes <= MEMORY_BYTES:
            return lambda: rows
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        # Newer Arrow strings point into shared buffers, all of which would be written for a few rows.
        written = rows.write_ipc(None, compat_level=pl.CompatLevel.oldest()).getbuffer()
        start = self._file.tell()
        self._file.write(written)
        self._file.flush()
        return partial(_read, self._file, start, len(written))


def _read(file: IO[bytes], start: int, length: int) -> pl.DataFrame:
    return pl.read_ipc(io.BytesIO(os.pread(file.fileno(), length, start)))


class Texts:
    """The long columns of some prompts. All the work of choosing and ordering is done on their numbers and hashes."""

    COLUMNS = ("prompt", "is_chat", "answer", "trace", "extra")

    def __init__(self) -> None:
        self._spill, self._parts, self._starts = Spill(), list[Stored](), [0]

    def add(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows without their long columns, and with the `text_row` that finds these again."""
        start = self._starts[-1]
        self._parts.append(self._spill.put(rows.select(self.COLUMNS)))
        self._starts.append(start + len(rows))
        return rows.drop(self.COLUMNS).with_columns(text_row=pl.int_range(start, start + len(rows), eager=True))

    def restored(self, index: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The rows of `index` with their long columns, in its order, a stretch at a time.

        One pass deals the texts out to their stretches, and each stretch is then sorted alone.
        """
        wanted = index["text_row"].to_numpy()
        stretch_rows = math.ceil(MEMORY_BYTES * self._starts[-1] / max(1, self._spill.n_bytes)) or 1
        by_text_row = np.argsort(wanted, kind="stable")
        cuts = np.searchsorted(wanted[by_text_row], self._starts)
        spill, stretches = Spill(), [list[Stored]() for _ in range(0, len(index), stretch_rows)]
        for number, part in enumerate(self._parts):
            places = np.sort(by_text_row[cuts[number] : cuts[number + 1]])
            rows = part() if len(places) else pl.DataFrame()
            for stretch in np.unique(places // stretch_rows):
                own = places[places // stretch_rows == stretch]
                piece = rows[wanted[own] - self._starts[number]].with_columns(place=own)
                stretches[stretch].append(spill.put(_compact(piece) if len(self._parts) > 1 else piece))
        for number, pieces in enumerate(stretches):
            texts = pl.concat(piece() for piece in pieces).sort("place").drop("place")
            yield index.slice(number * stretch_rows, stretch_rows).hstack(texts)

    def whole(self, index: pl.DataFrame) -> pl.DataFrame:
        """For a few rows."""
        empty = index.clear().hstack(tables.concat("pool", []).select(self.COLUMNS))
        return pl.concat([empty, *self.restored(index)])


def _compact(rows: pl.DataFrame) -> pl.DataFrame:
    """A copy. Rows that were picked from a frame keep all of its text alive."""
    return pl.DataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))


@dataclass(frozen=True)
class PromptTable:
    """One side of the split, before it is stored."""

    index: pl.DataFrame
    texts: Texts

    @property
    def keys(self) -> pl.DataFrame:
        return self.index.select("id", "unit")

    def filter(self, mask: Bools) -> Self:
        return replace(self, index=self.index.filter(mask))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (rows.select(*tables.SCHEMAS["pool"]) for rows in self.texts.restored(self.index))

    def head(self, n: int) -> pl.DataFrame:
        return self.texts.whole(self.index.head(n)).select(*tables.SCHEMAS["pool"])
