"""Any supported file as pages of text cells, each exactly as it was typed."""

import ast
import json
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from autotune.errors import InputError
from autotune.prompts.bad_rows import BadRowsError
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import FILE, JSON_PREFIX, ROW, TypedDecimal, fold, json_cell
from autotune.prompts.locations import Reader, sources_at, without_part
from autotune.prompts.spill import Spill, Stored

NESTED = rf"^{JSON_PREFIX}[\[{{]"  # a pattern for a cell that was a list or an object in its file
_SAMPLE_ROWS = 100  # whose objects show which keys a nested column has


@dataclass(frozen=True)
class Page:
    """Some thousand rows. A column is named as in the file, or by a path into one: `answers.text.0`."""

    file: Path
    places: pl.DataFrame  # FILE and ROW
    columns: dict[str, Stored]

    def __len__(self) -> int:
        return len(self.places)

    def raw(self, column: str | None) -> pl.Series:
        """A cell that was not text in its file has JSON_PREFIX."""
        if column in self.columns:
            return self.columns[column]().to_series()
        parent, _, key = (column or "").rpartition(".")
        if not parent:
            return nulls(len(self))
        inner = (_item(value, key) for value in map(parsed, self.values(parent)))
        return pl.Series([value if isinstance(value, str) else json_cell(value) for value in inner], dtype=pl.String)

    def text(self, column: str | None) -> pl.Series:
        """As typed, but for line ends. A blank cell is null."""
        typed = self.raw(column).str.strip_prefix(JSON_PREFIX)
        if typed.str.contains("\r", literal=True).any():
            typed = typed.str.replace_all("\r\n", "\n", literal=True)
        return only_where(typed.str.contains(r"\S"), typed)

    def values(self, column: str | None) -> list[Any]:
        """With the types that they had in their file."""
        return [
            json.loads(cell[1:], parse_float=TypedDecimal) if cell and cell[0] == JSON_PREFIX else cell
            for cell in self.raw(column).to_list()
        ]

    def refuse(self, faulty: pl.Series | Iterable[int], fault: str) -> None:
        """Raise an error that names the first faulty row, if there is one. `faulty` is a mask, or the rows' indices."""
        rows = faulty.arg_true().to_list() if isinstance(faulty, pl.Series) else list(faulty)
        if rows:
            raise BadRowsError(self.file, self.places[ROW].gather(rows).to_list(), fault)

    def without(self, numbers: list[int]) -> Page:
        is_kept = ~self.places[ROW].is_in(numbers)
        kept = {name: column().filter(is_kept) for name, column in self.columns.items()}
        return Page(self.file, self.places.filter(is_kept), {name: rows.clone for name, rows in kept.items()})


@dataclass
class Cells:
    path: Path
    reading: Reading
    files: list[Path] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    is_filled: dict[str, bool] = field(default_factory=dict)  # for each column, whether any of its cells is
    nested: list[str] = field(default_factory=list)  # the keys of the columns that hold objects, as paths
    n_blank: int = 0  # rows that were passed over

    @property
    def columns(self) -> list[str]:
        return list(self.is_filled)

    def named(self, name: str) -> str | None:
        """The column that the user means, in any letter case; None if there is none, or more than one."""
        if name in self.is_filled:
            return name
        same = [column for column in (*self.columns, *self.nested) if fold(column) == fold(name)]
        if len(same) == 1:
            return same[0]
        parent, _, key = name.rpartition(".")
        path = f"{found}.{key}" if parent and (found := self.named(parent)) else None
        return path if path and any(page.raw(path).count() for page in self.pages) else None

    def listed(self) -> str:
        return ", ".join(name[:60] for name in (*self.columns, *self.nested)[:40])


def read_cells(path: Path, reading: Reading) -> Cells:
    path, reading.part = without_part(path)
    cells, spill, spellings = Cells(path, reading), Spill(), dict[str, str]()
    for number, (file, reader) in enumerate(sources_at(path, reading)):
        cells.files.append(file)
        for frame in _frames(file, reader, reading):
            frame = _respelled(frame, spellings).with_columns(pl.lit(number, pl.UInt32).alias(FILE))
            if frame.width > 2:
                _add_page(cells, file, frame, spill)
    if reading.part:
        raise InputError(f"{path} has no parts, so {reading.part!r} cannot be one. Remove #{reading.part}.")
    if not cells.pages:
        raise InputError(f"{path} has no rows. It needs a header and at least one row, or one JSON object a line.")
    return cells


def _frames(file: Path, reader: Reader, reading: Reading) -> Iterator[pl.DataFrame]:
    try:
        yield from reader(file, reading)
    except UnicodeError:
        raise InputError(f'{file} is not valid UTF-8 text. Save it again as UTF-8 (in Excel, "CSV UTF-8").') from None
    except (OSError, EOFError, zlib.error, pa.ArrowException, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None


def _add_page(cells: Cells, file: Path, frame: pl.DataFrame, spill: Spill) -> None:
    has_text = frame.select(pl.exclude(FILE, ROW).str.contains(r"\S").fill_null(False))
    for column in has_text:
        cells.is_filled[column.name] = cells.is_filled.get(column.name, False) or column.any()
    frame = frame.filter(has_text.select(pl.any_horizontal(pl.all())).to_series())
    cells.n_blank += len(has_text) - len(frame)
    if frame.is_empty():
        return
    for name in has_text.columns if not cells.pages else ():
        values = (parsed(cell.removeprefix(JSON_PREFIX)) for cell in frame[name].head(_SAMPLE_ROWS).drop_nulls())
        cells.nested += dict.fromkeys(f"{name}.{key}" for value in values if isinstance(value, dict) for key in value)
    columns = {name: spill.put(frame[name].to_frame()) for name in has_text.columns}
    cells.pages.append(Page(file, frame.select(FILE, ROW), columns))


def _respelled(frame: pl.DataFrame, spellings: dict[str, str]) -> pl.DataFrame:
    """Files may differ in the letter case of a column. The first spelling is noted in `spellings`, and holds."""
    if len({fold(name) for name in frame.columns}) < frame.width:
        return frame  # this file itself tells columns apart by their spelling
    for name in frame.columns:
        spellings.setdefault(fold(name), name)
    return frame.rename({name: spellings[fold(name)] for name in frame.columns})


def parsed(value: Any) -> Any:
    """A list or an object that was typed as text, as it must be in CSV: in JSON, or as pandas prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):  # which reads literals, and runs nothing
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if isinstance(found := parse(value.strip()), list | dict):
                    return found
    return value


def _item(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and int(key) < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


def as_text(value: Any) -> str:
    """A value as a part of a prompt. A list of texts is their lines."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(map(as_text, value))
    return (json_cell(value) or "").removeprefix(JSON_PREFIX)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def only_where(mask: pl.Series, cells: pl.Series) -> pl.Series:
    """The cells where the mask is true, and null elsewhere."""
    return cells.zip_with(mask.fill_null(False), nulls(len(cells)))


def nulls(length: int) -> pl.Series:
    return pl.repeat(None, length, dtype=pl.String, eager=True)
