"""What the readers share: lines of text, and rows as frames of cells."""

import gzip
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self

import polars as pl

from autotune.errors import InputError

MAX_LINE = 1 << 24  # characters
MAX_DEPTH = 32
JSON_PREFIX = "\x00"  # leads a cell that was not text in its file: the rest is its JSON
# Two columns that say where each row came from, under names that no file would use.
FILE = "\x00file"
ROW = "\x00row"

BATCH_ROWS = 2**13

# Half of a surrogate pair, such as JSON's "\ud83d". UTF-8 cannot hold it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

NumberedRows = Iterator[tuple[int, Any]]  # each with its number in the file


def fold(name: str) -> str:
    """The form in which column names are compared: `Final Answer` is `final_answer`."""
    return "_".join(name.casefold().split())


def open_text(file: Path) -> IO[str]:
    """As UTF-8, 16 or 32, with or without a byte order mark. json's guess serves any text."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rb") as raw:
        return opener(file, "rt", encoding=json.detect_encoding(raw.read(4)))


def text_lines(file: Path) -> Iterator[str]:
    with open_text(file) as text:
        number = 0
        while line := text.readline(MAX_LINE + 1):  # with a limit, so that an endless line cannot fill the memory
            number += 1
            if len(line) > MAX_LINE:
                raise InputError(f"{file}, row {number}: the line is longer than the limit of {MAX_LINE:,} characters.")
            yield line


class TypedDecimal(float):
    """A JSON number that remembers its spelling: `1.50` is not `1.5`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(item, depth - 1) for item in items)


def json_cell(value: Any) -> str | None:
    """Raises RecursionError if the value is nested too deep, as json itself does at a greater depth."""
    if value is None:
        return None
    if _is_deeper_than(value, MAX_DEPTH):
        raise RecursionError
    if isinstance(value, TypedDecimal):
        return JSON_PREFIX + value.text
    return JSON_PREFIX + json.dumps(value, ensure_ascii=False, default=str)


def frames(file: Path, rows: NumberedRows, bad_row: Callable[[Path, int, str], None]) -> Iterator[pl.DataFrame]:
    """In batches, so that few rows are Python objects at any time."""
    while batch := list(islice(rows, BATCH_ROWS)):
        try:
            frame = _frame(batch)
        except (
            AttributeError,
            RecursionError,
            UnicodeError,
        ):  # few batches have a fault, so only then is it looked for
            faults = {number: fault for number, row in batch if (fault := _fault_of(row))}
            for number, fault in faults.items():
                bad_row(file, number, fault)
            frame = _frame([(number, row) for number, row in batch if number not in faults])
        yield frame


def _frame(batch: list[tuple[int, Any]]) -> pl.DataFrame:
    """A column that a row lacks is null there."""
    columns: dict[str, list[str | None]] = {}
    for i, (_, row) in enumerate(batch):
        for name, value in row.items():
            if name not in columns:
                columns[name] = [None] * len(batch)
            is_text = isinstance(value, str) and not value.startswith(JSON_PREFIX)
            columns[name][i] = value if is_text else json_cell(value)
    numbers = pl.Series([number for number, _ in batch], dtype=pl.Int64)
    return pl.DataFrame({**columns, ROW: numbers}, schema={**dict.fromkeys(columns, pl.String), ROW: pl.Int64})


def _fault_of(row: Any) -> str | None:
    if not isinstance(row, dict):
        return 'expected an object such as {"question": ..., "answer": ...}.'
    for name, value in row.items():
        if _is_deeper_than(value, MAX_DEPTH):
            return f"{name} is nested more than {MAX_DEPTH} deep."
    has_half = _LONE_SURROGATE.search(json.dumps(row, ensure_ascii=False))
    return "it has half of a character, such as \\ud83d. Remove it." if has_half else None
