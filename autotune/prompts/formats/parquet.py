"""Parquet, with each value as text."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from autotune.errors import InputError
from autotune.prompts.formats.rows import JSON_PREFIX, MAX_DEPTH, ROW, json_cell
from autotune.storage.journal import scan_table


def read_parquet(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
    rows = scan_table(file).collect()
    try:
        columns = [_as_text(column) for column in rows]
    except RecursionError:
        raise InputError(f"{file}: values are nested more than {MAX_DEPTH} deep.") from None
    yield pl.DataFrame(columns).with_columns(pl.int_range(1, pl.len() + 1).alias(ROW))


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # a column of whole numbers with a gap in it is stored as floats
        return (JSON_PREFIX + column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")).alias(column.name)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return (JSON_PREFIX + column.cast(pl.String)).alias(column.name)
    if not column.dtype.is_nested():
        with suppress(pl.exceptions.PolarsError):  # not every type can be cast
            return column.cast(pl.String)
    return pl.Series(column.name, [json_cell(value) for value in column.to_list()], dtype=pl.String)
