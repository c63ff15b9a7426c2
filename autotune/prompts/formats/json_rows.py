"""JSON Lines, a JSON array of rows, and an object that has such an array under a key."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from autotune.errors import InputError
from autotune.prompts.bad_rows import BadRowsError, refuse_or_set_aside
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import MAX_DEPTH, MAX_LINE, NumberedRows, TypedDecimal, frames, open_text, text_lines

MAX_JSON_DOCUMENT = 1 << 30  # characters; an array or a single object is parsed whole
_BY_COLUMN = re.compile(r'\s*\{\s*"[^"]+":\s*\{\s*"0":')  # pandas' {"question": {"0": ...
_ASKED_OF_ALL = ("task_prefix", "instruction")  # beside the rows, as in BIG-Bench, and a part of each question
# NaN and Infinity become null, and a string may hold a raw tab or line break.
_JSON = json.JSONDecoder(parse_float=TypedDecimal, parse_constant=lambda _: None, strict=False)


def read_json(file: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    """Whatever the suffix says."""
    if not _is_one_document(file):
        return frames(file, _json_lines(file, reading), reading.bad_row)
    with open_text(file) as opened:
        text = opened.read(MAX_JSON_DOCUMENT + 1)
    if len(text) > MAX_JSON_DOCUMENT:
        raise InputError(f"{file} is one JSON value of more than {MAX_JSON_DOCUMENT >> 30} GB. Save it as JSONL.")
    if _BY_COLUMN.match(text):
        raise InputError(
            f'{file} must be an array of rows, or have one whole row on each line (in pandas, orient="records").'
        )
    document = _parse_json(text, file, first_line=1)
    return frames(
        file,
        enumerate(_rows_in(document, file, reading) if isinstance(document, dict) else document, 1),
        reading.bad_row,
    )


def _is_one_document(file: Path) -> bool:
    """And not a row on each line."""
    with open_text(file) as text:
        lines = filter(None, (line.strip() for line in iter(lambda: text.readline(MAX_LINE), "")))
        first, second = next(lines, ""), next(lines, "")
    return first.startswith("[") or (
        first.startswith("{") and not (second.startswith(("{", "\ufeff")) and first.endswith("}"))
    )


def _rows_in(document: dict[str, Any], file: Path, reading: Reading) -> list[Any]:
    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and reading.n_usual(list(value)) > 0

    arrays = {key: value for key, value in document.items() if isinstance(value, list) and value}
    parts = {key: rows for key, rows in arrays.items() if is_row(rows[0])}
    if not reading.part and reading.n_usual([key for key in document if key not in parts and key not in _ASKED_OF_ALL]):
        return [document]  # a file of one row
    if parts := parts or {key: rows for key, rows in arrays.items() if isinstance(rows[0], dict)}:
        shared = {key: document[key] for key in _ASKED_OF_ALL if key in document}
        return [shared | row if isinstance(row, dict) else row for row in parts[reading.choose_part(file, list(parts))]]
    return list(document.values()) if all(map(is_row, document.values())) else [document]  # rows by their ids


def _json_lines(file: Path, reading: Reading) -> NumberedRows:
    for number, line in enumerate(text_lines(file), 1):
        line = line.lstrip("\ufeff")  # files that were joined end to end have a byte order mark in the middle
        if line.strip():
            try:
                yield number, _parse_json(line, file, first_line=number)
            except BadRowsError as error:
                refuse_or_set_aside(error, reading.set_aside)


def _parse_json(text: str, file: Path, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        n_lines = text.strip().count("\n") + 1  # json puts the fault of a cut-off text after its last line
        number, cause = first_line + min(error.lineno, n_lines) - 1, f"broken JSON ({error.msg})"
    except RecursionError:
        number, cause = first_line, f"values are nested more than {MAX_DEPTH} deep"
    except ValueError:
        number, cause = first_line, "a number is too long; put it in quotes"
    raise BadRowsError(file, [number], f"{cause}. Correct or remove it.")
