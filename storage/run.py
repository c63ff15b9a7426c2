"""A run: its journal, and the state that the journal adds up to."""

import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import filelock
import numpy as np
import polars as pl

from autotune.components import Components, writer_of
from autotune.config import Config
from autotune.config.roles import LIMIT_KEYS, MORE_TRIES_KEYS
from autotune.errors import InputError
from autotune.homes import home
from autotune.method.history import History
from autotune.method.records import (
    UNTRAINED,
    Calibrated,
    Configured,
    Edition,
    Look,
    Plan,
    Queried,
    Record,
    Sampled,
    Scored,
    ThresholdScored,
    Trained,
)
from autotune.problems import Drawn
from autotune.problems.base import Side
from autotune.protocols import Model, PromptSet
from autotune.sources.trace_set import LEARNED, LIMITED, Trace, TraceSet
from autotune.storage import tables
from autotune.storage.deltas import BLOCK_ROWS, Rows
from autotune.storage.journal import Journal, Step
from autotune.types import Ints, Prompt


class StoredPrompts:
    """A `PromptSet` in Parquet, of which only a few blocks are in memory."""

    def __init__(self, edition: Step, side: Side, size: int, n_unlabelled: int) -> None:
        self.size, self.n_labelled = size, size - n_unlabelled
        self._block = lru_cache(2)(lambda number: edition.stored(side).block(number))

    def __len__(self) -> int:
        return self.size

    def rows(self, positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        """In order, a piece of one block at a time."""
        blocks, offsets = np.divmod(np.asarray(positions, np.int64), BLOCK_ROWS)
        cuts = np.flatnonzero(np.diff(blocks, prepend=-1, append=-1))
        return (self._block(int(blocks[start]))[offsets[start:end]] for start, end in pairwise(cuts))

    def take(self, positions: Sequence[int]) -> list[Prompt]:
        prompts = [prompt for piece in self.rows(positions) for prompt in tables.prompts_of(piece)]
        for i in np.flatnonzero(np.asarray(positions) >= self.n_labelled):
            prompts[i] = prompts[i]._replace(is_labelled=False)
        return prompts


@lru_cache(3)
def _identifiers(edition: Step, side: Side) -> pl.DataFrame:
    return edition.table(side, "id", "unit")


def is_held(lock: Path) -> bool:
    """By a living process, which may be this one."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def runs_folder() -> Path:
    return home() / "runs"


def all_runs() -> list[Path]:
    return sorted(path for path in runs_folder().glob("*") if Journal(path).folders())


class Run:
    components: Components

    def __init__(self, path: Path) -> None:
        self.path, self.journal, self.history = path, Journal(path), History()
        self.editions: list[Step] = []
        self.by_round: dict[tuple[int, type], Step] = {}
        self.by_look: dict[tuple[int, type], Step] = {}
        self._trace_set, self._held = TraceSet(), 0
        self._prompts: dict[tuple[int, Side], PromptSet] = {}

    @classmethod
    def open(cls, name_or_folder: str | Path) -> Self:
        return cls(cls.locate(name_or_folder)).refresh()

    @staticmethod
    def locate(name_or_folder: str | Path) -> Path:
        for path in (runs_folder() / name_or_folder, Path(name_or_folder).expanduser()):
            if Journal(path).folders():
                return path.resolve()
        known = ", ".join(path.name for path in all_runs()) or "none"
        raise InputError(
            f"There is no run named {str(name_or_folder)!r}, and no such run folder. Runs in {home()}: {known}."
        )

    @property
    def config(self) -> Config:
        return self.history.config

    def refresh(self) -> Self:
        for step in self.journal.read_on():
            self.absorb(step)
        return self

    def append(
        self, record: Record, files: Mapping[str, Rows] = {}, seconds: float = 0.0, draft: Path | None = None
    ) -> None:
        self.absorb(self.journal.append(draft or self.journal.draft(), record, files, seconds))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees this lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / "lock").acquire(timeout=0.3)  # `is_held` takes it for a moment
        except filelock.Timeout:
            raise InputError(f"Another process is working on {self.path}. Wait for it, or stop it.") from None
        with held:
            self.refresh()
            yield

    def prompts(self, side: Side, number: int = -1) -> PromptSet:
        """Of today's edition, unless `number` names another."""
        edition = self.history.editions[number]
        if (edition.number, side) not in self._prompts:
            size = getattr(edition, f"n_{side}")
            self._prompts[edition.number, side] = (
                Drawn(self.components.problem, side, size)
                if self.config.problem
                else StoredPrompts(self.editions[number], side, size, edition.n_unlabelled if side == "pool" else 0)
            )
        return self._prompts[edition.number, side]

    def identifiers(self, side: Side) -> pl.DataFrame:
        """The `id` and `unit` of each prompt, in order. Prompts of one unit are not independent."""
        if isinstance(drawn := self.prompts(side), Drawn):
            ids = drawn.ids(np.arange(len(drawn)))
            return pl.DataFrame({"id": ids, "unit": ids})
        return _identifiers(self.editions[-1], side)

    def ids_at(self, side: Side, positions: Ints) -> pl.Series:
        if isinstance(drawn := self.prompts(side), Drawn):
            return pl.Series(drawn.ids(positions))
        return self.identifiers(side)["id"].gather(positions)

    def configured_at(self, step: Step) -> Configured:
        before = self.history.records[: step.number]
        return next(record for record in reversed(before) if isinstance(record, Configured))

    def traces(self, queried: Step) -> pl.LazyFrame:
        """A query step's replies. Format 1 did not record their writer, which was the run's only one."""
        if queried.seal.format > 1:
            return pl.concat([queried.scan("traces"), queried.scan("provenance")], how="horizontal")
        then = self.configured_at(queried)
        writer = writer_of(Config.model_validate_json(then.config), json.loads(then.identities))
        return queried.scan("traces").with_columns(writer=pl.lit(writer), is_stated=False)

    def model_folder(self, model: int) -> Path | None:
        return None if model == UNTRAINED else self.by_round[model, Trained].seal.path("model")

    def model(self, model: int) -> Model:
        return self.components.student.load(self.model_folder(model))

    @property
    def trace_set(self) -> TraceSet:
        """Read on demand: `status` and `predict` have no use for the traces."""
        for step in self.journal.steps[self._held : len(self.history.records)]:
            self._hold(step)
            self._held += 1
        return self._trace_set

    def absorb(self, step: Step) -> None:
        history, record = self.history, step.record
        if isinstance(record, Edition):
            self.editions.append(step)
            self._prompts.clear()
        elif isinstance(record, Look | Scored):
            self.by_look[len(history.certificates), type(record)] = step
        elif isinstance(record, Calibrated | ThresholdScored):
            assert history.open_thresholds
            self.by_look[history.open_thresholds.number, type(record)] = step
        elif isinstance(record, Plan) or history.open_round:
            self.by_round[len(history.rounds), type(record)] = step
        history.add(record)
        if isinstance(record, Configured):
            self.components = Components(
                history.config, json.loads(record.identities), self.model, history.first_config
            )

    def _hold(self, step: Step) -> None:
        trace_set = self._trace_set
        match step.record:
            case Sampled() as sampled if sampled.n_solved:
                for key, *packed, trace in step.table("retries", "key", "prompt", "is_chat", "trace").iter_rows():
                    if trace is not None:
                        trace_set.inputs[key], trace_set.solved[key] = tables.unpack(*packed), (trace,)
            case Queried() as queried if queried.n_asked:
                traces = self.traces(step).filter(pl.col("outcome").is_in([*LEARNED, *LIMITED])).collect()
                trace_set.add(
                    tables.asked_of(step.table("asked")), (Trace(**row) for row in traces.iter_rows(named=True))
                )
            case Trained() as trained if trained.n_examples and self.config.source.is_the_student:
                trace_set.offer_to_new_student()
            case Edition() as edition:
                trace_set.start_again()
                trace_set.unverified -= trace_set.owned.keys() - trace_set.bought.keys()
                trace_set.owned.clear()
                owned = step.table("owned") if edition.n_owned else tables.concat("owned", [])
                for prompt in tables.prompts_of(owned):
                    trace_set.inputs[prompt.key] = prompt.input
                    trace_set.owned[prompt.key] = (*trace_set.owned.get(prompt.key, ()), prompt.trace or "")
                trace_set.unverified.update(owned.filter(extra=tables.UNVERIFIED)["id"])
            case Configured() as configured:
                keys = configured.source_keys
                trace_set.start_again(configured.replaces_source, bool(keys & MORE_TRIES_KEYS), bool(keys & LIMIT_KEYS))
