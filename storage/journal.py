"""A run folder as an append-only chain of steps.

A step is a folder, `steps/000012-ranked/`, that appears by one rename and never changes. Its
`seal.json` holds the digest of each of its files and of the seal before it. No file is used
before it has been checked against its seal.
"""

import json
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import polars as pl
import pyarrow.parquet as pq

from autotune.errors import RecordError
from autotune.files import digest, digests, require_digest, sync
from autotune.method.records import Edition, Record
from autotune.storage import tables
from autotune.storage.deltas import BLOCK_ROWS, Delta, Rows, Table
from autotune.storage.schemas import STORED_NAMES, TABLES

FORMAT = 4
SEAL = "seal.json"
KINDS: dict[str, type[Record]] = {kind.__name__.lower(): kind for kind in get_args(Record)}
_WITH_DELTAS = ("edition", "look", "scored", "calibrated", "thresholdscored")  # their tables may be stored as changes


def write_table(rows: pl.DataFrame, path: Path) -> None:
    with path.open("wb") as file:  # a file object, since polars reads meaning into some paths
        rows.write_parquet(file, row_group_size=BLOCK_ROWS)


def scan_table(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


@dataclass(frozen=True)
class Seal:
    folder: Path
    format: int
    previous: str | None  # the digest of the seal before it
    files: dict[str, str]  # digests, by path within the step
    digest: str  # its own, which stands for this step and all before it
    verified: set[str] = field(default_factory=set)

    def path(self, name: str) -> Path:
        """Of a file or folder of the step, once it has been found whole."""
        if name not in self.verified:
            for file, sealed in self.files.items():
                if name in (file, file.partition("/")[0]):
                    require_digest(self.folder / file, sealed)
            if not (self.folder / name).exists() and name.endswith(".parquet"):
                raise RecordError(f"{self.folder / name} is missing. Restore it from a copy.")
            self.verified.add(name)
        return self.folder / name


@dataclass(frozen=True)
class Step:
    folder: Path
    record: Record
    finished_at: float
    seconds: float
    seal: Seal = field(compare=False)
    earlier: Step | None = field(default=None, compare=False, repr=False)  # the latest of the same kind
    _tables: dict[str, Table] = field(default_factory=dict, compare=False, repr=False)

    def scan(self, name: str) -> pl.LazyFrame:
        """Of a table that is always stored whole."""
        return _read(self.seal, name)

    def table(self, name: str, *columns: str) -> pl.DataFrame:
        if self._has_delta(name):
            return self.stored(name).collect(*columns)
        return self.scan(name).select(*columns or [pl.all()]).collect()

    def stored(self, name: str) -> Table:
        """For a table that may not fit in memory."""
        chain = [self]
        while name not in chain[-1]._tables and chain[-1]._has_delta(name):
            if (earlier := chain[-1].earlier) is None:
                raise RecordError(f"{chain[-1].folder} is damaged: it changes a table that no earlier step has.")
            chain.append(earlier)
        first = chain.pop()
        if name not in first._tables:
            rows = first.scan(name)
            first._tables[name] = Table(name, rows, rows.select(pl.len()).collect().item())
        table = first._tables[name]
        for step in reversed(chain):
            table = table.after(step._delta(name))
        self._tables[name] = table
        if self.earlier and self.earlier.earlier:  # steps are read in order, so the last two are enough to keep
            self.earlier.earlier._tables.pop(name, None)
        return table

    def check(self) -> None:
        for name in self.seal.files:
            self.seal.path(name)

    def delta(self, name: str) -> Delta | None:
        """None if the table is stored whole."""
        return self._delta(name) if self._has_delta(name) else None

    def _has_delta(self, name: str) -> bool:
        return f"{name}.order.parquet" in self.seal.files

    def _delta(self, name: str) -> Delta:
        return Delta(*(self.scan(f"{name}.{part}").collect() for part in ("order", "added")))

    @property
    def number(self) -> int:
        return int(self.folder.name.partition("-")[0])

    @property
    def digest(self) -> str:
        return self.seal.digest


def _write(rows: Rows, folder: Path, name: str) -> None:
    path = folder / f"{name}.parquet"
    if isinstance(rows, pl.DataFrame):
        write_table(rows.rename(STORED_NAMES, strict=False), path)
        return
    options = {"compression": "zstd", "write_statistics": False, "use_dictionary": False, "store_schema": False}
    with path.open("wb") as file, pq.ParquetWriter(file, TABLES["pool"], **options) as writer:
        for part in rows:
            writer.write_table(part.to_arrow(compat_level=pl.CompatLevel.oldest()), BLOCK_ROWS)


def _read(seal: Seal, name: str) -> pl.LazyFrame:
    code_names = {stored: own for own, stored in STORED_NAMES.items()}
    return scan_table(seal.path(f"{name}.parquet")).rename(code_names, strict=False)


def write_seal(folder: Path, previous: str | None) -> None:
    files = {name: file_digest for name, file_digest in digests(folder).items() if name != SEAL}
    (folder / SEAL).write_text(json.dumps({"format": FORMAT, "previous": previous, "files": files}, indent=1))


def read_seal(folder: Path) -> Seal:
    try:
        fields = json.loads((folder / SEAL).read_text())
        if (version := fields["format"]) > FORMAT:
            raise RecordError(
                f"{folder / SEAL} has format {version}, and this version reads {FORMAT}. Upgrade AutoTune."
            )
        seal = Seal(folder, version, fields["previous"], dict(fields["files"]), digest(folder / SEAL))
        if version < 1 or "record.parquet" not in seal.files:
            raise ValueError("it is no seal")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RecordError(f"{folder / SEAL} is damaged ({error}). Restore it from a copy.") from error
    return seal


def read_step(folder: Path, earlier: Step | None = None) -> Step:
    seal = read_seal(folder)
    try:
        row = _read(seal, "record").collect().row(0, named=True)
        record = tables.record_of(KINDS[folder.name.partition("-")[2]], row)
        return Step(folder, record, row["finished_at"], row["seconds"], seal, earlier)
    except (ValueError, LookupError, TypeError, pl.exceptions.PolarsError) as error:
        raise RecordError(f"{folder} is damaged: its record.parquet cannot be read ({error}).") from error


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.steps: list[Step] = []

    def folders(self) -> list[Path]:
        return sorted((self.path / "steps").glob("[0-9]*-*"))

    def read_on(self) -> list[Step]:
        """The steps that have appeared since the last call."""
        known = len(self.steps)
        for folder in self.folders()[known:]:
            if not folder.name.startswith(f"{len(self.steps):06}-"):
                raise RecordError(f"{folder.parent} lacks step {len(self.steps)}. Restore it from a copy.")
            step = read_step(folder, self._latest(folder.name.partition("-")[2]))
            if step.seal.previous != (self.steps[-1].digest if self.steps else None):
                raise RecordError(f"{folder / SEAL}, or the seal before it, is damaged. Restore them from a copy.")
            self.steps.append(step)
        return self.steps[known:]

    def _latest(self, kind: str) -> Step | None:
        if kind not in _WITH_DELTAS:
            return None
        return next((step for step in reversed(self.steps) if type(step.record) is KINDS[kind]), None)

    def scratch(self, name: str) -> Path:
        """A folder for an unfinished step's progress. It survives an interruption."""
        (folder := self.path / "work" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def discard(self, pattern: str) -> None:
        for folder in (self.path / "work").glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)

    def draft(self) -> Path:
        """An empty folder for the files of the next step."""
        self.discard("draft")
        return self.scratch("draft")

    def append(self, draft: Path, record: Record, files: Mapping[str, Rows], seconds: float) -> Step:
        now = time.time()
        _write(tables.record_table(record, now, seconds), draft, "record")
        earlier = self._latest(kind := type(record).__name__.lower())
        # Until its prompts change, a run's tables are few, and each is plain Parquet.
        editions = (step for step in self.steps if isinstance(step.record, Edition))
        has_changed = earlier is not None and (isinstance(record, Edition) or len(list(editions)) > 1)
        for name, rows in files.items():
            assert not isinstance(rows, pl.DataFrame) or rows.schema == tables.SCHEMAS[name], name
            if earlier and has_changed and (changes := earlier.stored(name).changes_to(rows)):
                _write(changes[0], draft, f"{name}.order")
                _write(changes[1], draft, f"{name}.added")
            else:
                _write(rows, draft, name)
        write_seal(draft, self.steps[-1].digest if self.steps else None)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        folder = self.path / "steps" / f"{len(self.steps):06}-{kind}"
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
        sync(folder.parent)
        seal = read_seal(folder)
        seal.verified.update(name.partition("/")[0] for name in seal.files)  # their digests were taken just now
        self.steps.append(Step(folder, record, now, seconds, seal, earlier))
        return self.steps[-1]
