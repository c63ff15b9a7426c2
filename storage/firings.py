"""How a schedule's last firing went. It is kept beside the runs, since a firing can fail before there is one."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import filelock

from autotune.files import atomic
from autotune.storage.run import is_held

_SUFFIX = ".firing.json"


@dataclass
class Firing:
    started_at: str
    state: Literal["running", "completed", "failed"] = "running"
    failure: str | None = None
    is_served: bool | None = None  # by `autotune schedule`, now; None for a deployment of the user's own
    n_set_aside: int = 0  # rows that could not be used
    set_aside: list[str] = field(default_factory=list)  # the first of them, each with its place and fault


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="seconds")


def last_firing(home: Path, name: str) -> Firing | None:
    path = _path(home, name)
    with suppress(OSError, ValueError, TypeError):
        was_held, firing = is_held(path.with_suffix(".lock")), Firing(**json.loads(path.read_text()))
        if firing.state == "running" and not was_held and not is_held(path.with_suffix(".lock")):
            firing.state, firing.failure = "failed", "Its process was killed, or ran out of memory."
        if firing.is_served is not None:
            firing.is_served = is_held(serving_lock(home, name))
        return firing
    return None


def without_a_run(home: Path, run_names: Collection[str]) -> Iterator[tuple[str, Firing]]:
    for path in sorted(home.glob(f"schedules/*{_SUFFIX}")):
        name = path.name.removesuffix(_SUFFIX)
        if name not in run_names and (firing := last_firing(home, name)) and firing.failure:
            yield name, firing


@contextmanager
def recording(home: Path, name: str, is_served: bool | None) -> Iterator[Firing]:
    """The block is a firing. Until it says otherwise, the rows that were set aside before still are."""
    before, path = last_firing(home, name) or Firing(""), _path(home, name)
    firing = Firing(timestamp(), is_served=is_served, n_set_aside=before.n_set_aside, set_aside=before.set_aside)
    with filelock.FileLock(path.with_suffix(".lock")):
        _write(path, firing)
        try:
            yield firing
            firing.state = "completed"
        except BaseException as error:
            firing.state, firing.failure = "failed", f"{type(error).__name__}: {error}"[:2000].removesuffix(": ")
            raise
        finally:
            _write(path, firing)


def serving_lock(home: Path, name: str) -> Path:
    return home / "schedules" / f"{name}.lock"


def forget(home: Path, name: str) -> None:
    _path(home, name).unlink(missing_ok=True)


def _path(home: Path, name: str) -> Path:
    return home / "schedules" / f"{name}{_SUFFIX}"


def _write(path: Path, firing: Firing) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(asdict(firing)))
