"""Any supported file as one table of text cells, each exactly as it was typed."""

import csv
import glob
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import polars as pl

from autotune.errors import InputError
from autotune.storage.journal import scan_table

MAX_LINE = 1 << 24  # characters
MAX_JSON_ARRAY = 1 << 30  # bytes; an array is parsed whole
MAX_DEPTH = 32
JSON_PREFIX = "\x00"  # leads a cell that was not text in its file: the rest is its JSON
# Two columns that say where each row came from, under names that no file would use.
FILE = "\x00file"
ROW = "\x00row"

_BATCH_ROWS = 2**15
_HEADER_SEARCH_LINES = 50

# A tab-separated cell that only begins with a quotation: "Hello" she said
_LEADING_QUOTATION = re.compile(r'(?:^|\t)"[^"\t]+"[^"\t\n]')
# One object for the whole file: a brace alone on its first line, or pandas' {"question": {"0": ...
_SINGLE_OBJECT = re.compile(r'\s*\{\s*\n|\s*\{\s*"\w+":\s*\{\s*"0":')
# Half of a surrogate pair, such as JSON's "\ud83d". UTF-8 cannot hold it.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

NumberedRows = Iterator[tuple[int, Any]]  # each with its number in the file


@dataclass(frozen=True)
class Cells:
    rows: pl.DataFrame  # the files' columns, with FILE and ROW
    files: list[Path]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows.columns if name not in (FILE, ROW)]

    def place(self, i: int) -> str:
        """Where the user finds row `i`."""
        return f"{self.files[self.rows[FILE][i]]}, row {self.rows[ROW][i]}"


def fold(name: str) -> str:
    """The form in which column names are compared: `Final Answer` is `final_answer`."""
    return "_".join(name.casefold().split())


def read_cells(path: Path, usual_names: Collection[str]) -> Cells:
    """Read a file, a folder or a glob. `usual_names`, folded, tell a table's header from a title above it."""
    files = _files(path)
    frames = []
    spellings: dict[str, str] = {}
    for number, file in enumerate(files):
        for frame in _read_file(file, usual_names):
            frames.append(_respelled(frame, spellings).with_columns(pl.lit(number, pl.UInt32).alias(FILE)))
    cells = Cells(pl.concat(frames, how="diagonal") if frames else pl.DataFrame(), files)
    if cells.columns:
        has_text = pl.any_horizontal(pl.exclude(FILE, ROW).str.contains(r"\S"))
        cells = Cells(cells.rows.filter(has_text), files)
    if not cells.columns or cells.rows.is_empty():
        raise InputError(f"{path} has no rows. It needs a header and at least one row, or one JSON object a line.")
    return cells


def _files(path: Path) -> list[Path]:
    kinds = ", ".join(_READERS)
    if path.is_file():
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path} is not a kind of file that can be read. Save it as one of {kinds}.")
        return [path]
    found = path.glob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    hidden = (".", "~$")  # Excel's lock files begin with the latter
    files = sorted(file for file in found if file.suffix.lower() in _READERS and not file.name.startswith(hidden))
    if not files:
        raise InputError(
            f"There is no file at {path}. Give the path of a file ({kinds}), or of a folder or glob of them."
        )
    return files


def _read_file(file: Path, usual_names: Collection[str]) -> list[pl.DataFrame]:
    try:
        return list(_READERS[file.suffix.lower()](file, usual_names))
    except UnicodeError:
        raise InputError(f'{file} is not valid UTF-8 text. Save it again as UTF-8 (in Excel, "CSV UTF-8").') from None
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None


def _respelled(frame: pl.DataFrame, spellings: dict[str, str]) -> pl.DataFrame:
    """Files may differ in the letter case of a column. The first spelling is noted in `spellings`, and holds."""
    if len({fold(name) for name in frame.columns}) < frame.width:
        return frame  # this file itself tells columns apart by their spelling
    for name in frame.columns:
        spellings.setdefault(fold(name), name)
    return frame.rename({name: spellings[fold(name)] for name in frame.columns})


# What the readers share


def _open(file: Path) -> IO[str]:
    """As UTF-8, 16 or 32, with or without a byte order mark. json's guess serves any text."""
    with file.open("rb") as raw:
        return file.open(encoding=json.detect_encoding(raw.read(4)))


def _lines(file: Path) -> Iterator[str]:
    with _open(file) as text:
        number = 0
        while line := text.readline(MAX_LINE + 1):  # with a limit, so that an endless line cannot fill the memory
            number += 1
            if len(line) > MAX_LINE:
                raise InputError(f"{file}, row {number}: the line is longer than the limit of {MAX_LINE:,} characters.")
            yield line


class _Decimal(float):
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


def _json_cell(value: Any) -> str | None:
    """Raises RecursionError if the value is nested too deep, as json itself does at a greater depth."""
    if value is None:
        return None
    if _is_deeper_than(value, MAX_DEPTH):
        raise RecursionError
    if isinstance(value, _Decimal):
        return JSON_PREFIX + value.text
    return JSON_PREFIX + json.dumps(value, ensure_ascii=False, default=str)


def _frames(file: Path, rows: NumberedRows) -> Iterator[pl.DataFrame]:
    """In batches, so that few rows are Python objects at any time."""
    while batch := list(islice(rows, _BATCH_ROWS)):
        columns = _columns(file, batch)
        try:
            frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
        except UnicodeError:
            number = next(n for n, row in batch if _LONE_SURROGATE.search(json.dumps(row, ensure_ascii=False)))
            raise InputError(f"{file}, row {number}: it has half of a character, such as \\ud83d. Remove it.") from None
        yield frame.with_columns(pl.Series(ROW, [number for number, _ in batch]))


def _columns(file: Path, batch: list[tuple[int, Any]]) -> dict[str, list[str | None]]:
    """A column that a row lacks is null there."""
    columns: dict[str, list[str | None]] = {}
    for i, (number, row) in enumerate(batch):
        if not isinstance(row, dict):
            raise InputError(f'{file}, row {number}: expected an object such as {{"question": ..., "answer": ...}}.')
        for name, value in row.items():
            if name not in columns:
                columns[name] = [None] * len(batch)
            is_text = isinstance(value, str) and not value.startswith(JSON_PREFIX)
            try:
                columns[name][i] = value if is_text else _json_cell(value)
            except RecursionError:
                raise InputError(f"{file}, row {number}: {name} is nested more than {MAX_DEPTH} deep.") from None
    return columns


# JSON and JSONL

# NaN and Infinity become null, and a string may hold a raw tab or line break.
_JSON = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None, strict=False)


def _read_json(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
    """One object a line, or one array of them, whatever the suffix says."""
    with _open(file) as text:
        head = text.read(4096)
        if _SINGLE_OBJECT.match(head):
            raise InputError(
                f'{file} must be an array of rows, or have one whole row on each line (in pandas, orient="records").'
            )
        if head.lstrip().startswith("["):
            if file.stat().st_size > MAX_JSON_ARRAY:
                raise InputError(f"{file} is a JSON array of more than {MAX_JSON_ARRAY >> 30} GB. Save it as JSONL.")
            rows = _parse_json(head + text.read(), file, first_line=1)
            return _frames(file, enumerate(rows, 1))
    return _frames(file, _json_lines(file))


def _json_lines(file: Path) -> NumberedRows:
    for number, line in enumerate(_lines(file), 1):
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


# CSV and TSV


class _Header(NamedTuple):
    """A guess at which line is the header, and at what parts its cells."""

    delimiter: str
    lines_above: int
    cells: list[str]


def _read_delimited(delimiters: str, file: Path, usual_names: Collection[str]) -> Iterator[pl.DataFrame]:
    """`delimiters` are the ones to try, the likeliest first."""
    csv.field_size_limit(MAX_LINE)
    header = _find_header(file, delimiters, usual_names)
    if header is None:
        return iter(())
    has_space_after_delimiter = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    # Many programs write TSV with no quoting at all, which shows where a cell only begins with a quotation.
    is_unquoted = header.delimiter == "\t" and any(_LEADING_QUOTATION.search(line) for line in _lines(file))
    reader = csv.reader(
        islice(_lines(file), header.lines_above, None),
        delimiter=header.delimiter,
        skipinitialspace=has_space_after_delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    records = _numbered_records(file, reader, header.lines_above)
    return _frames(file, _delimited_rows(file, records, header.delimiter, usual_names))


def _find_header(file: Path, delimiters: str, usual_names: Collection[str]) -> _Header | None:
    """The line with the most usual names (two are enough); failing that, the first with several cells."""
    top = list(islice(_lines(file), _HEADER_SEARCH_LINES))
    guesses = [
        _Header(delimiter, lines_above=i, cells=next(csv.reader([line], delimiter=delimiter), []))
        for delimiter in delimiters
        for i, line in enumerate(top)
    ]

    def score(guess: _Header) -> tuple[int, bool, int]:
        names = {fold(cell.strip(' "')) for cell in guess.cells}
        n_usual = len(names.intersection(usual_names))
        n_filled = len([cell for cell in guess.cells if cell])
        return min(2, n_usual), n_filled > 1, -guess.lines_above

    return max(guesses, key=score, default=None)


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


def _delimited_rows(file: Path, records: NumberedRows, delimiter: str, usual_names: Collection[str]) -> NumberedRows:
    """Each record after the header, as a dict."""
    header: list[str] = next((cells for _, cells in records if cells), [])
    names = _column_names(file, header, usual_names)
    width = len(names)
    for number, cells in records:
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(
                f"{file}, row {number}: it has more cells than the header's {width}. "
                "Put text that contains the separator in double quotes."
            )
        if delimiter == "\t" and any("\n" in cell and _holds_rows(cell, width) for cell in cells):
            raise InputError(
                f"{file}, row {number}: a cell begins with a quote that closes on a later row, and what lies "
                "between looks like rows. Remove the quote, or save the file as JSONL."
            )
        if cells != header:  # files that were joined end to end repeat it
            yield number, dict(zip(names, cells, strict=False))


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


# Parquet


def _read_parquet(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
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
    return pl.Series(column.name, [_json_cell(value) for value in column.to_list()], dtype=pl.String)


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[pl.DataFrame]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": partial(_read_delimited, ",;\t|"),
    ".tsv": partial(_read_delimited, "\t,;|"),
    ".parquet": _read_parquet,
}
