"""An Excel workbook. A formula gives the value that was last saved for it."""

import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import polars as pl

from autotune.errors import InputError
from autotune.prompts.formats.delimited import HEADER_SEARCH_LINES, header_score, table_rows
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import JSON_PREFIX, NumberedRows, TypedDecimal, frames


def read_excel(file: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    import openpyxl

    with file.open("rb") as raw, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no text
        try:
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            tops = {sheet.title: list(islice(_records(sheet), HEADER_SEARCH_LINES)) for sheet in book.worksheets}
            filled = [name for name, top in tops.items() if any(any(cells) for _, cells in top)]
            # A sheet of notes beside the data is no second part.
            tables = [name for name in filled if any(reading.n_usual(cells) > 1 for _, cells in tops[name])]
            if filled:
                name = reading.choose_part(file, filled if reading.part else tables or filled)
                number, header = max(tops[name], key=lambda record: header_score(record[1], record[0], reading))
                rows = table_rows(file, _records(book[name]), header, number, reading)
                yield from frames(file, ((number, _typed(row)) for number, row in rows), reading.bad_row)
        except (BadZipFile, KeyError, SyntaxError) as error:
            raise InputError(f"Cannot read {file} as a workbook ({error}). Save it again, with no password.") from None


def _records(sheet: Any) -> NumberedRows:
    sheet.reset_dimensions()  # some programs state a wrong size, and the rows past it would be lost
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, list(map(_text, cells))


def _text(cell: Any) -> str:
    """As Excel shows it, but for rounding."""
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #REF! is no answer
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        if "%" in cell.number_format:
            return f"{100 * value:.15g}%"
        if set(cell.number_format) == {"0"} and value == int(value):  # 007
            return str(int(value)).zfill(len(cell.number_format))
        return JSON_PREFIX + (str(value) if isinstance(value, int) else f"{value:.15g}")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value).replace("_x000D_", "")


def _typed(row: dict[str, str]) -> dict[str, Any]:
    """A number stays one, whatever the decimal mark that the workbook is shown with."""
    return {name: TypedDecimal(cell[1:]) if cell.startswith(JSON_PREFIX) else cell for name, cell in row.items()}
