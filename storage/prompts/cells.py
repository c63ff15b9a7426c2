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
from typing import IO, Any, Self

import polars as pl

from autotune.errors import InputError
from autotune.storage.journal import scan_table

MAX_LINE = 1 << 24  # characters
MAX_JSON_ARRAY = 1 << 30  # bytes; an array is parsed whole
MAX_DEPTH = 32
CODED = "\x00"  # leads a cell that was not text: the rest is its JSON
FILE, ROW = "\x00file", "\x00row"
_BATCH = 1 << 15
_QUOTATION = re.compile(r'(?:^|\t)"[^"\t]+"[^"\t\n]')

Rows = Iterator[tuple[int, Any]]  # each with its number in the file


@dataclass(frozen=True)
class Cells:
    rows: pl.DataFrame  # the files' columns, with FILE and ROW
    files: list[Path]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows.columns if name not in (FILE, ROW)]

    def place(self, i: int) -> str:
        return f"{self.files[self.rows[FILE][i]]}, row {self.rows[ROW][i]}"


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def read_cells(path: Path, usual_names: Collection[str]) -> Cells:
    """`usual_names`, folded, tell a table's header from a title above it."""
    files, parts, spellings = _files(path), [], dict[str, str]()
    for number, file in enumerate(files):
        try:
            for part in _READERS[file.suffix.lower()](file, usual_names):
                if len(set(map(fold, part.columns))) == part.width:  # shards may differ in letter case
                    part = part.rename({name: spellings.setdefault(fold(name), name) for name in part.columns})
                parts.append(part.with_columns(pl.lit(number, pl.UInt32).alias(FILE)))
        except UnicodeError:
            raise InputError(
                f'{file} is not valid UTF-8 text. Save it again as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None
    rows = pl.concat(parts, how="diagonal") if parts else pl.DataFrame()
    if rows.width > 2:
        rows = rows.filter(pl.any_horizontal(pl.exclude(FILE, ROW).str.contains(r"\S")))
    if rows.width <= 2 or rows.is_empty():
        raise InputError(f"{path} has no rows. It needs a header and at least one row, or one JSON object a line.")
    return Cells(rows, files)


def _files(path: Path) -> list[Path]:
    kinds = ", ".join(_READERS)
    if path.is_file():
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path} is not a kind of file that can be read. Save it as one of {kinds}.")
        return [path]
    found = path.glob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    if files := sorted(f for f in found if f.suffix.lower() in _READERS and not f.name.startswith((".", "~$"))):
        return files
    raise InputError(f"There is no file at {path}. Give the path of a file ({kinds}), or of a folder or glob of them.")


def _open(file: Path) -> IO[str]:
    with file.open("rb") as raw:
        return file.open(encoding=json.detect_encoding(raw.read(4)))


def _lines(file: Path) -> Iterator[str]:
    with _open(file) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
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


_JSON = json.JSONDecoder(parse_float=_Decimal, parse_constant=lambda _: None, strict=False)


def _too_deep(value: Any, room: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return inner is not None and (room == 0 or any(_too_deep(item, room - 1) for item in inner))


def _cell(value: Any) -> str | None:
    if value is None:
        return None
    if _too_deep(value, MAX_DEPTH):
        raise RecursionError
    return CODED + (value.text if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False, default=str))


def _frames(file: Path, rows: Rows) -> Iterator[pl.DataFrame]:
    while batch := list(islice(rows, _BATCH)):
        columns: dict[str, list[str | None]] = {}
        for i, (number, row) in enumerate(batch):
            if not isinstance(row, dict):
                raise InputError(
                    f'{file}, row {number}: expected an object such as {{"question": ..., "answer": ...}}.'
                )
            for name, value in row.items():
                if name not in columns:
                    columns[name] = [None] * len(batch)
                try:
                    columns[name][i] = value if type(value) is str and value[:1] != CODED else _cell(value)
                except RecursionError:
                    raise InputError(f"{file}, row {number}: {name} is nested more than {MAX_DEPTH} deep.") from None
        try:
            frame = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
        except UnicodeError:
            number = next(n for n, row in batch if re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False)))
            raise InputError(f"{file}, row {number}: it has half of a character, such as \\ud83d. Remove it.") from None
        yield frame.with_columns(pl.Series(ROW, [number for number, _ in batch]))


def _parse(text: str, file: Path, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        cause = f"row {line + min(error.lineno, text.strip().count(chr(10)) + 1) - 1}: broken JSON ({error.msg})"
    except RecursionError:
        cause = f"row {line}: values are nested more than {MAX_DEPTH} deep"
    except ValueError:
        cause = f"row {line}: a number is too long; put it in quotes"
    raise InputError(f"{file}, {cause}. Correct or remove it.")


def _read_json(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
    """One object a line, or one array of them, whatever the suffix says."""
    with _open(file) as text:
        head = text.read(4096)
        if re.match(r'\s*\{\s*\n|\s*\{\s*"\w+":\s*\{\s*"0":', head):
            raise InputError(
                f'{file} must be an array of rows, or have one whole row on each line (in pandas, orient="records").'
            )
        if head.lstrip().startswith("["):
            if file.stat().st_size > MAX_JSON_ARRAY:
                raise InputError(f"{file} is a JSON array of more than {MAX_JSON_ARRAY >> 30} GB. Save it as JSONL.")
            return _frames(file, enumerate(_parse(head + text.read(), file, 1), 1))
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(_lines(file), 1))
    return _frames(file, ((number, _parse(line, file, number)) for number, line in lines if line.strip()))


def _read_delimited(delimiters: str, file: Path, usual_names: Collection[str]) -> Iterator[pl.DataFrame]:
    csv.field_size_limit(MAX_LINE)
    top = list(islice(_lines(file), 50))
    candidates = [(d, i, next(csv.reader([line], delimiter=d), [])) for d in delimiters for i, line in enumerate(top)]
    if not candidates:
        return iter(())

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        _, i, cells = candidate
        return min(2, len({fold(cell.strip(' "')) for cell in cells} & {*usual_names})), sum(map(bool, cells)) > 1, -i

    delimiter, skipped, cells = max(candidates, key=merit)
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    # Many programs write TSV with no quoting at all, which shows where a cell only begins with a quotation.
    is_raw = delimiter == "\t" and any(map(_QUOTATION.search, _lines(file)))
    dialect: dict[str, Any] = {"skipinitialspace": spaced, "quoting": csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL}
    reader = csv.reader(islice(_lines(file), skipped, None), delimiter=delimiter, strict=True, **dialect)
    return _frames(file, _records(file, reader, delimiter, skipped, usual_names))


def _holds_rows(cell: str, width: int) -> bool:
    """Its tabs are as many as its lines would need as rows, and none of them indents."""
    return 0 < cell.count("\t") == cell.count("\n") * (width - 1) and "\n\t" not in cell


def _records(
    file: Path, reader: Iterable[list[str]], separator: str, number: int, usual_names: Collection[str]
) -> Rows:
    header: list[str] = []
    try:
        for number, cells in enumerate(reader, number + 1):  # noqa: B020
            if not header:
                header, names = cells, [cell.strip() or f"column {i}" for i, cell in enumerate(cells, 1)]
                width = max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)
                if twice := [name for name in names if names.count(name) > 1 and fold(name) in usual_names]:
                    raise InputError(f"{file} has two columns named {twice[0]}. Remove or rename one.")
            elif len(cells) > width and "".join(cells[width:]).strip():
                raise InputError(
                    f"{file}, row {number}: it has more cells than the header's {width}. "
                    "Put text that contains the separator in double quotes."
                )
            elif separator == "\t" and any("\n" in cell and _holds_rows(cell, width) for cell in cells):
                raise InputError(
                    f"{file}, row {number}: a cell begins with a quote that closes on a later row, and what lies "
                    "between looks like rows. Remove the quote, or save the file as JSONL."
                )
            elif cells != header:  # files that were joined end to end repeat it
                yield number, dict(zip(names[:width], cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f'{file}, row {number + 1}: a quoted cell is broken ({error}). Close the quote; write "" for one inside it.'
        ) from None


def _read_parquet(file: Path, _: Collection[str]) -> Iterator[pl.DataFrame]:
    rows = scan_table(file).collect()
    try:
        columns = [_as_text(column) for column in rows]
    except RecursionError:
        raise InputError(f"{file}: values are nested more than {MAX_DEPTH} deep.") from None
    yield pl.DataFrame(columns).with_columns(pl.int_range(1, pl.len() + 1).alias(ROW))


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # a column of whole numbers with a gap in it is stored as floats
        return (CODED + column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")).alias(column.name)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return (CODED + column.cast(pl.String)).alias(column.name)
    if not column.dtype.is_nested():
        with suppress(pl.exceptions.PolarsError):
            return column.cast(pl.String)
    return pl.Series(column.name, map(_cell, column.to_list()), pl.String)


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[pl.DataFrame]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": partial(_read_delimited, ",;\t|"),
    ".tsv": partial(_read_delimited, "\t,;|"),
    ".parquet": _read_parquet,
}
