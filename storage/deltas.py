"""A table stored as its changes from the same table of an earlier step.

A nightly run adds a few prompts to very many, and scores nearly the same certificate prompts again. Such a step has
`NAME.added.parquet`, with the new rows, and `NAME.order.parquet`, which lays the table out as stretches of rows. Each
stretch is a `start` and a `length` in the earlier table followed by the added rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
import polars as pl

from autotune.storage import tables
from autotune.types import Bools, Ints

BLOCK_ROWS = 1 << 14
MIN_ROWS = 256  # a smaller table takes no more room than its changes would
_NUMBERED = "look"  # whose `position` is each row's place, and so changes for all


class LargeTable(Protocol):
    """One that may not fit in memory."""

    @property
    def keys(self) -> pl.DataFrame:
        """Columns that stand for all of a row."""

    def filter(self, mask: Bools) -> Self: ...

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Its parts, in order."""


Rows = pl.DataFrame | LargeTable


class Delta(NamedTuple):
    stretches: pl.DataFrame
    added: pl.DataFrame

    @property
    def order(self) -> Ints:
        starts, lengths = (self.stretches[name].to_numpy() for name in ("start", "length"))
        return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Table:
    """The latest whole copy of a table, with every change since."""

    name: str
    whole: pl.LazyFrame
    n_whole: int
    added: pl.DataFrame | None = None
    order: Ints | None = None  # of `whole` followed by `added`

    def __len__(self) -> int:
        return self.n_whole if self.order is None else len(self.order)

    def after(self, delta: Delta) -> Self:
        earlier = tables.concat(self.name, []) if self.added is None else self.added
        rows = np.arange(self.n_whole) if self.order is None else self.order
        rows = np.concatenate([rows, self.n_whole + len(earlier) + np.arange(len(delta.added))])
        return replace(self, added=pl.concat([earlier, delta.added], rechunk=True), order=rows[delta.order])

    def collect(self, *columns: str) -> pl.DataFrame:
        rows = self.whole.select(*columns or [pl.all()]).collect()
        if self.added is None or self.order is None:
            return rows
        rows = pl.concat([rows, self.added.select(rows.columns)])[self.order]
        is_numbered = self.name == _NUMBERED and "position" in rows.columns
        return rows.with_columns(position=pl.int_range(pl.len())) if is_numbered else rows

    def block(self, number: int) -> pl.DataFrame:
        """Of a table of prompts."""
        if self.added is None or self.order is None:
            return self.whole.slice(number * BLOCK_ROWS, BLOCK_ROWS).collect()
        wanted = self.order[number * BLOCK_ROWS : (number + 1) * BLOCK_ROWS]
        rows, places = np.unique(wanted, return_inverse=True)
        old, parts = rows[rows < self.n_whole], []
        for block in np.unique(old // BLOCK_ROWS):
            own = old[old // BLOCK_ROWS == block] % BLOCK_ROWS
            parts.append(self.whole.slice(int(block) * BLOCK_ROWS, BLOCK_ROWS).collect()[own])
        return pl.concat([*parts, self.added[rows[len(old) :] - self.n_whole]])[places]

    def blocks(self) -> Iterator[pl.DataFrame]:
        return map(self.block, range(-(-len(self) // BLOCK_ROWS)))

    def changes_to(self, rows: Rows) -> tuple[pl.DataFrame, Rows] | None:
        """The stretches and the added rows; None once so much has changed that a whole copy is as good."""
        keys = rows.drop("position", strict=False) if isinstance(rows, pl.DataFrame) else rows.keys
        if len(keys) < MIN_ROWS:
            return None
        earlier = self.collect(*keys.columns).with_row_index("found").unique(keys.columns, keep="first")
        found = keys.join(earlier, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")["found"]
        is_new = found.is_null().to_numpy()
        if is_new.sum() + (0 if self.added is None else len(self.added)) > self.n_whole / 2:
            return None
        order = np.where(is_new, len(self) + is_new.cumsum() - 1, found.fill_null(0).cast(pl.Int64).to_numpy())
        firsts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
        stretches = tables.table("order", start=order[firsts], length=np.diff(firsts, append=len(order)))
        return stretches, rows.filter(is_new)
