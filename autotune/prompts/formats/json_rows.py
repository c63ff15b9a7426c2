"""JSON Lines, and a JSON array of rows."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from autotune.errors import InputError
from autotune.prompts.formats.rows import MAX_DEPTH, NumberedRows, TypedDecimal, frames, open_text, text_lines

MAX_JSON_ARRAY = 1 << 30  # bytes; an array is parsed whole
# One object for the whole file: a brace alone on its first line, or pandas' {"question": {"0": ...
_SINGLE_OBJECT = re.compile(r'\s*\{\s*\n|\s*\{\s*"\w+":\s*\{\s*"0":')
# NaN and Infinity become null, and a string may hold a raw tab or line break.
_JSON = json.JSONDecoder(parse_float=TypedDecimal, parse_constant=lambda _: None, strict=False)


def read_json(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
    """One object a line, or one array of them, whatever the suffix says."""
    with open_text(file) as text:
        head = text.read(4096)
        if _SINGLE_OBJECT.match(head):
            raise InputError(
                f'{file} must be an array of rows, or have one whole row on each line (in pandas, orient="records").'
            )
        if head.lstrip().startswith("["):
            if file.stat().st_size > MAX_JSON_ARRAY:
                raise InputError(f"{file} is a JSON array of more than {MAX_JSON_ARRAY >> 30} GB. Save it as JSONL.")
            rows = _parse_json(head + text.read(), file, first_line=1)
            return frames(file, enumerate(rows, 1))
    return frames(file, _json_lines(file))


def _json_lines(file: Path) -> NumberedRows:
    for number, line in enumerate(text_lines(file), 1):
        line = line.lstrip("\ufeff")  # files that were joined end to end have a byte order mark in the middle
        if line.strip():
            yield number, _parse_json(line, file, first_line=number)


def _parse_json(text: str, file: Path, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        n_lines = text.strip().count("\n") + 1  # json puts the fault of a cut-off text after its last line
        cause = f"row {first_line + min(error.lineno, n_lines) - 1}: broken JSON ({error.msg})"
    except RecursionError:
        cause = f"row {first_line}: values are nested more than {MAX_DEPTH} deep"
    except ValueError:
        cause = f"row {first_line}: a number is too long; put it in quotes"
    raise InputError(f"{file}, {cause}. Correct or remove it.")
