"""Rows that are given as an object, as in a notebook. They are written to a file, and then read like any other."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import atomic, digest


def is_table(thing: Any) -> bool:
    """A frame of polars or pandas, an Arrow table, or a data set."""
    return any(hasattr(type(thing), name) for name in ("collect_schema", "columns", "column_names", "features"))


@contextmanager
def as_file(rows: Any) -> Iterator[Path]:
    if isinstance(rows, str | Path):
        yield Path(rows)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield store_rows(rows, Path(folder))


def store_rows(rows: Any, folder: Path) -> Path:
    """The file is named by its content, so the same rows give a run the same config."""
    if isinstance(rows, Mapping):
        raise InputError(f"This data set has several splits: {', '.join(map(str, rows))}. Give one of them.")
    if _is_from("pandas", rows) and any(rows.index.names):  # a named index is data
        rows = rows.reset_index(drop=bool(set(rows.index.names) & set(rows.columns)))
    table = _as_arrow(rows)
    with atomic(draft := folder / f".{id(rows)}.draft") as temporary:
        if table is None:
            _write_json_lines(rows.to_dict("records") if _is_from("pandas", rows) else rows, temporary)
        else:
            _write_arrow(*table, temporary)
    return draft.replace(folder / f"rows-{digest(draft)[:16]}.{'jsonl' if table is None else 'arrow'}")


def _is_from(package: str, thing: Any, kind: str = "DataFrame") -> bool:
    return package in sys.modules and isinstance(thing, getattr(sys.modules[package], kind))


def _as_arrow(rows: Any) -> tuple[Any, Iterable[Any]] | None:
    """A schema, which holds the names of a ClassLabel, and batches."""
    import pyarrow as pa

    if _is_from("datasets", rows, "Dataset"):
        return rows.features.arrow_schema, rows.with_format("arrow").iter(1000)
    if _is_from("polars", rows) or _is_from("polars", rows, "LazyFrame"):
        rows = rows.lazy().collect().to_arrow()
    elif _is_from("pandas", rows) and not any(isinstance(cell, dict) for cell in rows.head(100).to_numpy().flat):
        # Arrow would give each object of a column the keys of all.
        with suppress(pa.ArrowException):  # a column of mixed types
            rows = pa.Table.from_pandas(rows, preserve_index=False)
    return (rows.schema, [rows.unify_dictionaries()]) if isinstance(rows, pa.Table) else None


def _write_arrow(schema: Any, parts: Iterable[Any], path: Path) -> None:
    import pyarrow as pa

    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for part in parts:
            writer.write_table(part, max_chunksize=1 << 13)


def _write_json_lines(rows: Any, path: Path) -> None:
    if not isinstance(rows, Iterable):
        raise InputError(f"Prompts are a path, a frame, a data set or a list of dicts, and not {rows!r:.80}.")
    with path.open("w") as file:
        for row in rows:
            print(json.dumps(dict(row) if isinstance(row, Mapping) else row, default=_plain), file=file)


def _plain(value: Any) -> Any:
    """numpy's numbers and arrays as Python's, pandas' missing values as null, and anything else as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)
