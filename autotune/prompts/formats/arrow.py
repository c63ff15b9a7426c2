"""Parquet, Arrow and Hugging Face data sets, with each value as text."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from autotune.errors import InputError
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import BATCH_ROWS, JSON_PREFIX, MAX_DEPTH, ROW, json_cell


def read_parquet(file: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    with file.open("rb") as raw:
        parquet = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        yield from _frames(file, parquet.schema_arrow, parquet.iter_batches(BATCH_ROWS), reading)


def read_arrow(file: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    """Arrow's file format, which is also Feather, or its stream format, which `datasets` writes."""
    with file.open("rb") as raw:
        is_stream = raw.peek(6)[:6] != b"ARROW1"
        reader = pa.ipc.open_stream(raw) if is_stream else pa.ipc.open_file(raw)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _frames(file, reader.schema, batches, reading)


def read_saved_dataset(folder: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    import datasets

    return _dataset_frames(folder, datasets.load_from_disk(str(folder)), reading)


def read_hub_dataset(location: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    """`hf:OWNER/NAME` or `hf:OWNER/NAME/SUBSET`. None of the repository's code runs."""
    import datasets

    parts = str(location).removeprefix("hf:").removeprefix("/datasets/").split("/")
    name, subset = "/".join(parts[:2]), "/".join(parts[2:]) or None
    try:
        loaded = datasets.load_dataset(name, subset)
    except Exception as error:  # the library raises many kinds, and all mean the same here
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load {name} from the Hub: {cause} Give hf:OWNER/NAME/SUBSET#SPLIT.") from None
    return _dataset_frames(location, loaded, reading)


def _dataset_frames(location: Path, dataset: Any, reading: Reading) -> Iterator[pl.DataFrame]:
    if isinstance(dataset, dict):
        dataset = dataset[reading.choose_part(location, list(dataset))]
    return _frames(location, dataset.features.arrow_schema, dataset.with_format("arrow").iter(BATCH_ROWS), reading)


def _frames(file: Path, schema: pa.Schema, batches: Iterable[Any], reading: Reading) -> Iterator[pl.DataFrame]:
    reading.pads_objects = True
    class_names, n_read = {} if reading.is_format_1 else _class_names(schema), 0
    for batch in batches:
        for rows in pl.DataFrame(batch).iter_slices(BATCH_ROWS):
            try:
                columns = [_as_text(column, class_names.get(column.name)) for column in rows]
            except RecursionError:
                raise InputError(f"{file}: values are nested more than {MAX_DEPTH} deep.") from None
            yield pl.DataFrame(columns).with_columns((pl.int_range(pl.len()) + n_read + 1).alias(ROW))
            n_read += len(rows)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """`datasets` stores a ClassLabel as a number, and its names in the schema."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _as_text(column: pl.Series, class_names: list[str] | None) -> pl.Series:
    if class_names and column.dtype.is_integer():  # -1 is a label that is withheld
        return column.replace_strict(dict(enumerate(class_names)), default=None, return_dtype=pl.String)
    if column.dtype.is_float():  # a column of whole numbers with a gap in it is stored as floats
        return (JSON_PREFIX + column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")).alias(column.name)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return (JSON_PREFIX + column.cast(pl.String)).alias(column.name)
    if not column.dtype.is_nested():
        with suppress(pl.exceptions.PolarsError):  # not every type can be cast
            return column.cast(pl.String)
    return pl.Series(column.name, [json_cell(value) for value in column.to_list()], dtype=pl.String)
