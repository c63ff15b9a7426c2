"""All the runs of a home, in a time that grows no faster than their number."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from autotune.errors import RecordError
from autotune.files import atomic
from autotune.homes import home
from autotune.method.forecast import Forecast
from autotune.results.overlaps import overlapping_runs
from autotune.results.result import Result, from_record, with_surroundings
from autotune.storage import firings
from autotune.storage.run import Run, all_runs

_CACHE = "result.json"
_CLAIMS: tuple[str, ...] = ("stop_reason", "certified", "epsilon", "delta", "error", "error_bound", "n_cot", "usd")
_CLAIMS += ("confident_share", "confident_error_bound", "confidence_threshold")
_version = cache(partial(metadata.version, "cot-autotune"))


class _Listed(NamedTuple):
    result: Result
    account: str
    run_id: str


@dataclass
class Damaged:
    name: str
    path: str
    damage: str
    stop_reason: None = None
    certified: bool = False


def home_status() -> list[Result | Damaged]:
    """One that cannot be read is named, and does not hide the others."""
    paths = all_runs()
    found, overlaps = list[Result | Damaged](), overlapping_runs(paths)
    for path in paths:
        try:
            found.append(
                with_surroundings(
                    *(_remembered(path) or remember(Run(path).refresh())), path, overlaps.get(path.name, [])
                )
            )
        except RecordError as error:
            found.append(Damaged(path.name, str(path), str(error)))
    for name, firing in firings.without_a_run(home(), {path.name for path in paths}):
        found.append(
            Damaged(name, str(home() / "runs" / name), f"The schedule of {name} has made no run: {firing.failure}")
        )
    return found


def remember(run: Run) -> _Listed:
    """A stopped run's result is kept for as long as its records are the same, so that listing it parses none."""
    listed = _Listed(from_record(run), run.config.account, run.history.configured.run_id)
    if run.history.stop:
        values = [listed.result.as_dict(), *listed[1:]]
        with suppress(OSError), atomic(run.path / _CACHE) as temporary:  # the home may be read-only
            temporary.write_text(json.dumps({"signature": _signed(_signature(run.path), values), "values": values}))
    return listed


def is_listed_truly(run: Run) -> bool:
    if not (kept := _remembered(run.path)):
        return True
    result = from_record(run)
    return all(getattr(kept.result, name) == getattr(result, name) for name in _CLAIMS)


def _remembered(path: Path) -> _Listed | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads((path / _CACHE).read_text())
        if kept["signature"] == _signed(_signature(path), kept["values"]):
            fields, *rest = kept["values"]
            return _Listed(
                Result(**fields | {"forecast": fields["forecast"] and Forecast(**fields["forecast"])}), *rest
            )
    return None


def _signed(signature: str, values: list) -> str:
    return hashlib.sha256(f"{signature}{json.dumps(values)}".encode()).hexdigest()


def _signature(path: Path) -> str:
    """Of each step's seal and record. Reading their bytes takes a hundredth of the time that parsing them does."""
    found, steps = hashlib.sha256(_version().encode()), f"{path}/steps"
    for step in sorted(os.listdir(steps)):  # noqa: PTH208
        for name in ("seal.json", "record.parquet", *(["look.parquet"] if step.endswith("look") else [])):
            with suppress(OSError), open(f"{steps}/{step}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                found.update(step.encode() + file.read())
    return found.hexdigest()
