"""CSV and TSV, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from autotune.errors import InputError
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import (
    MAX_LINE,
    NumberedRows,
    fold,
    frames,
    text_lines,
)
from autotune.prompts.names import PREDICTED

HEADER_SEARCH_LINES = 50
FORMULA = re.compile(r"\s*(?:[=@]|[-+](?![\d.,]+\Z))")  # what a spreadsheet would evaluate; -5 is only a number

# A tab-separated cell that only begins with a quotation: "Hello" she said
_LEADING_QUOTATION = re.compile(r'(?:^|\t)"[^"\t]+"[^"\t\n]')


class _Header(NamedTuple):
    """A guess at which line is the header, and at what parts its cells."""

    delimiter: str
    lines_above: int
    cells: list[str]


def read_delimited(delimiters: str, file: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    """`delimiters` are the ones to try, the likeliest first."""
    csv.field_size_limit(MAX_LINE)
    header = _find_header(file, delimiters, reading)
    if header is None:
        return iter(())
    has_space_after_delimiter = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    # Many programs write TSV with no quoting at all, which shows where a cell only begins with a quotation.
    is_unquoted = header.delimiter == "\t" and any(_LEADING_QUOTATION.search(line) for line in text_lines(file))
    reading.has_semicolons |= header.delimiter == ";"
    lines_above = header.lines_above if _is_header(header.cells, reading) else 0
    reader = csv.reader(
        islice(text_lines(file), lines_above, None),
        delimiter=header.delimiter,
        skipinitialspace=has_space_after_delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    records = _numbered_records(file, reader, lines_above)
    if header.delimiter == "\t":
        records = _without_swallowed_rows(file, records, len(reading.header or header.cells))
    return frames(file, table_rows(file, records, header.cells, lines_above + 1, reading), reading.bad_row)


def header_score(cells: list[str], number: int, reading: Reading) -> tuple[int, bool, int]:
    """The header is the line with the most usual names (two are enough); failing that, the first with several cells."""
    n_filled = len([cell for cell in cells if cell])
    return (
        min(2, reading.n_usual(cells)),
        len(cells) == len(reading.header) if reading.header else n_filled > 1,
        -number,
    )


def _is_header(cells: list[str], reading: Reading) -> bool:
    """Where the user has named the columns, a line must look like a header to be taken for one."""
    return not reading.header or reading.n_usual(cells) >= min(2, len(cells))


def _find_header(file: Path, delimiters: str, reading: Reading) -> _Header | None:
    top = list(islice(text_lines(file), HEADER_SEARCH_LINES))
    guesses = [
        _Header(delimiter, lines_above=i, cells=next(csv.reader([line], delimiter=delimiter), []))
        for delimiter in delimiters
        for i, line in enumerate(top)
    ]
    return max(guesses, key=lambda guess: header_score(guess.cells, guess.lines_above, reading), default=None)


def _numbered_records(file: Path, reader: Iterable[list[str]], lines_above: int) -> NumberedRows:
    """Numbered as a spreadsheet shows them: a record of several lines is one row."""
    number = lines_above
    try:
        for cells in reader:
            number += 1
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f'{file}, row {number + 1}: a quoted cell is broken ({error}). Close the quote; write "" for one inside it.'
        ) from None


def table_rows(file: Path, records: NumberedRows, likeliest: list[str], first: int, reading: Reading) -> NumberedRows:
    """Each record after the header, as a dict. `likeliest` is the best guess at the header, and `first` its number."""
    header = list(reading.header or ())
    if _is_header(likeliest, reading):
        header = next((cells for number, cells in records if cells and number >= first), [])
    names = _column_names(file, header, reading.usual_names)
    width, is_ours = len(names), PREDICTED.issubset(names)
    for number, cells in records:
        if len(cells) > width and "".join(cells[width:]).strip():
            advice = "Put text that contains the separator in double quotes."
            reading.bad_row(file, number, f"it has more cells than the header's {width}. {advice}")
        elif cells != header:  # files that were joined end to end repeat it
            yield number, dict(zip(names, map(_unescaped, cells) if is_ours else cells, strict=False))


def _unescaped(cell: str) -> str:
    """`predict` puts a quote before what a spreadsheet would evaluate."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell


def _without_swallowed_rows(file: Path, records: NumberedRows, width: int) -> NumberedRows:
    for number, cells in records:
        if any("\n" in cell and _holds_rows(cell, width) for cell in cells):
            raise InputError(
                f"{file}, row {number}: a cell begins with a quote that closes on a later row, and what lies "
                "between looks like rows. Remove the quote, or save the file as JSONL."
            )
        yield number, cells


def _column_names(file: Path, header: list[str], usual_names: Collection[str]) -> list[str]:
    """A blank cell of the header gets a name, unless only blank ones follow it."""
    names = [cell.strip() or f"column {i}" for i, cell in enumerate(header, 1)]
    for name in names:
        if names.count(name) > 1 and fold(name) in usual_names:
            raise InputError(f"{file} has two columns named {name}. Remove or rename one.")
    width = max((i for i, cell in enumerate(header, 1) if cell.strip()), default=0)
    return names[:width]


def _holds_rows(cell: str, width: int) -> bool:
    """Its tabs are as many as its lines would need as rows, and none of them indents."""
    n_tabs = cell.count("\t")
    return n_tabs > 0 and n_tabs == cell.count("\n") * (width - 1) and "\n\t" not in cell
