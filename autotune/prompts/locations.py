"""From a path to the files that it names, each with its reader."""

import glob
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from autotune.config.base import is_hub_dataset
from autotune.errors import InputError
from autotune.prompts.formats.arrow import read_arrow, read_hub_dataset, read_parquet, read_saved_dataset
from autotune.prompts.formats.delimited import read_delimited
from autotune.prompts.formats.excel import read_excel
from autotune.prompts.formats.json_rows import read_json
from autotune.prompts.formats.reading import Reading

Reader = Callable[[Path, Reading], Iterator[pl.DataFrame]]

_TEXT_READERS: dict[str, Reader] = {  # these may be gzipped
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": partial(read_delimited, ",;\t|"),
    ".tsv": partial(read_delimited, "\t,;|"),
}
_READERS: dict[str, Reader] = {
    **_TEXT_READERS,
    ".xlsx": read_excel,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
}
_KINDS = f"{', '.join(_READERS)}; text may be gzipped"
_METADATA = ("dataset_info.json", "dataset_infos.json", "state.json")
_SPLITS = {  # the words in a file's name that say which split it belongs to
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **{name: name for name in ("dev", "eval", "holdout")},
}


def without_part(path: Path) -> tuple[Path, str | None]:
    """`data#test` is the part `test` of `data`, unless a file has that very name."""
    location, mark, part = str(path).rpartition("#")
    has_part = mark and not path.exists() and (is_hub_dataset(path) or Path(location).exists())
    return (Path(location), part) if has_part else (path, None)


def sources_at(path: Path, reading: Reading) -> list[tuple[Path, Reader]]:
    if is_hub_dataset(path):
        return [(path, read_hub_dataset)]
    if (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("dataset_info.json", "state.json")
    ):
        return [(path, read_saved_dataset)]
    if path.is_file():
        if not (reader := _reader_of(path)):
            raise InputError(f"{path} is not a kind of file that can be read. Save it as one of {_KINDS}.")
        return [(path, reader)]
    if path.is_dir():
        found = _readable(path.glob("*")) or _readable(path.glob("[!.]*/*"))
    else:
        found = _readable(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        raise InputError(f"There is no file at {path}. Give a file ({_KINDS}), a folder or glob, or hf:OWNER/NAME.")
    return _one_split(path, found, reading) if path.is_dir() else found


def _reader_of(file: Path) -> Reader | None:
    if file.suffix.lower() == ".gz":
        return _TEXT_READERS.get(file.with_suffix("").suffix.lower())
    return _READERS.get(file.suffix.lower())


def _readable(files: Iterator[Path]) -> list[tuple[Path, Reader]]:
    hidden = (".", "~$", *_METADATA)  # Excel's lock files begin with the second
    return [
        (file, reader) for file in sorted(files) if (reader := _reader_of(file)) and not file.name.startswith(hidden)
    ]


def _one_split(folder: Path, found: list[tuple[Path, Reader]], reading: Reading) -> list[tuple[Path, Reader]]:
    splits: dict[str, list[tuple[Path, Reader]]] = {}
    for file, reader in found:
        words = re.findall("[a-z]+", str(file.relative_to(folder)).lower())
        split = next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "other")
        splits.setdefault(split, []).append((file, reader))
    if splits.keys() <= {"train", "other"} and not (reading.part and "train" in splits):
        return found
    return splits[reading.choose_part(folder, list(splits))]
