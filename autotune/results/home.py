"""All the runs of a home, in a time that grows no faster than their number."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from autotune.errors import RecordError
from autotune.files import atomic
from autotune.homes import home
from autotune.method.forecast import Forecast
from autotune.results.overlaps import overlapping_runs
from autotune.results.result import Result, from_record, with_surroundings
from autotune.storage import firings
from autotune.storage.run import Run, all_runs

_CACHE = "result.json"


@dataclass
class Damaged:
    name: str
    path: str
    damage: str
    stop_reason: None = None
    certified: bool = False


def home_status() -> list[Result | Damaged]:
    """One that cannot be read is named, and does not hide the others."""
    paths, version = all_runs(), metadata.version("cot-autotune")
    found, overlaps = list[Result | Damaged](), overlapping_runs(paths)
    for path in paths:
        try:
            found.append(with_surroundings(*_cached(path, version), path, overlaps.get(path.name, [])))
        except RecordError as error:
            found.append(Damaged(path.name, str(path), str(error)))
    for name, firing in firings.without_a_run(home(), {path.name for path in paths}):
        found.append(
            Damaged(name, str(home() / "runs" / name), f"The schedule of {name} has made no run: {firing.failure}")
        )
    return found


def remember(run: Run) -> None:
    """So that even the first listing is quick."""
    _cached(run.path, metadata.version("cot-autotune"), run)


def _cached(path: Path, version: str, run: Run | None = None) -> tuple[Result, str, str]:
    """A result with the run's account and id. A stopped run's is kept for as long as its records are the same."""
    signature = _signature(path, version)
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads((path / _CACHE).read_text())
        if kept["signature"] == _signed(signature, kept["values"]):
            fields, account, run_id = kept["values"]
            return (
                Result(**fields | {"forecast": fields["forecast"] and Forecast(**fields["forecast"])}),
                account,
                run_id,
            )
    run = run or Run(path).refresh()
    result, rest = from_record(run), (run.config.account, run.history.configured.run_id)
    if run.history.stop:
        values = [result.as_dict(), *rest]
        with suppress(OSError), atomic(path / _CACHE) as temporary:  # the home may be read-only
            temporary.write_text(json.dumps({"signature": _signed(signature, values), "values": values}))
    return result, *rest


def _signed(signature: str, values: list) -> str:
    return hashlib.sha256(f"{signature}{json.dumps(values)}".encode()).hexdigest()


def _signature(path: Path, version: str) -> str:
    """Of each step's seal and record. Reading their bytes takes a hundredth of the time that parsing them does."""
    found, steps = hashlib.sha256(version.encode()), f"{path}/steps"
    for step in sorted(os.listdir(steps)):  # noqa: PTH208
        for name in ("seal.json", "record.parquet"):
            with suppress(OSError), open(f"{steps}/{step}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                found.update(step.encode() + file.read())
    return found.hexdigest()
