"""Rows to a file of the kind that its name asks for."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from autotune.errors import InputError
from autotune.files import atomic
from autotune.prompts.formats.delimited import FORMULA
from autotune.storage.journal import write_table


def require_writable(path: Path, *inputs: Path) -> None:
    """Call this before the work."""
    if path.suffix not in _WRITERS:
        raise InputError(f"{path} must end in {', '.join(_WRITERS)}.")
    if path.is_dir() or any(path.resolve() == given.resolve() for given in inputs):
        raise InputError(f"{path} is a folder, or the file that is read. Name another.")


def write_rows(rows: Sequence[dict[str, Any]], path: Path) -> int:
    require_writable(path)
    with atomic(path) as temporary:
        _WRITERS[path.suffix](rows, temporary)
    return len(rows)


def _json_lines(rows: Sequence[dict[str, Any]], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _json(rows: Sequence[dict[str, Any]], path: Path) -> None:
    path.write_text(json.dumps(rows))


def _csv(rows: Sequence[dict[str, Any]], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to read UTF-8
        writer, names = csv.writer(file), _names(rows)
        writer.writerows(map(_cell, cells) for cells in (names, *(map(row.get, names) for row in rows)))


def _cell(value: Any) -> str:
    text = _as_text(value) or ""
    return f"'{text}" if FORMULA.match(text) else text


def _parquet(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """A column of mixed types is text, with JSON for what is not."""
    columns = []
    for name in _names(rows):
        values = [row.get(name) for row in rows]
        kinds = {float if isinstance(value, float) else type(value) for value in values} - {type(None)}
        try:
            is_mixed = len(kinds) > 1 and kinds != {int, float}
            columns.append(
                pl.DataFrame([{name: _as_text(v) if is_mixed else v} for v in values], infer_schema_length=None)
            )
        except pl.exceptions.PolarsError, TypeError, OverflowError:
            columns.append(pl.DataFrame({name: list(map(_as_text, values))}))
    write_table(pl.concat(columns, how="horizontal") if columns else pl.DataFrame(), path)


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _names(rows: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


_WRITERS = {".jsonl": _json_lines, ".json": _json, ".csv": _csv, ".parquet": _parquet}
