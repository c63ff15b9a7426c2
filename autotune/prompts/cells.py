"""Any supported file as one table of text cells, each exactly as it was typed."""

import glob
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from autotune.errors import InputError
from autotune.prompts.formats.delimited import read_delimited
from autotune.prompts.formats.json_rows import read_json
from autotune.prompts.formats.parquet import read_parquet
from autotune.prompts.formats.rows import FILE, ROW, fold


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


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[pl.DataFrame]]] = {
    ".jsonl": read_json,
    ".json": read_json,
    ".csv": partial(read_delimited, ",;\t|"),
    ".tsv": partial(read_delimited, "\t,;|"),
    ".parquet": read_parquet,
}
