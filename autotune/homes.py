"""Where state lives. A home holds runs, their budgets' accounts, the trace store, and Prefect's and MLflow's stores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

DEFAULT_NAME = ".autotune"
_chosen: ContextVar[Path | None] = ContextVar("home", default=None)


def given_home() -> Path | None:
    given = os.environ.get("AUTOTUNE_HOME")
    return Path(given).expanduser().resolve() if given else None


def home() -> Path:
    return _chosen.get() or given_home() or Path(DEFAULT_NAME).resolve()


def store_folder() -> Path:
    """The trace store has to be on a local disk, which a home that a cluster shares is not."""
    given = os.environ.get("AUTOTUNE_STORE")
    return Path(given).expanduser().resolve() if given else home()


@contextmanager
def using_home(path: Path) -> Iterator[None]:
    """For this thread, until the block ends."""
    token = _chosen.set(path)
    try:
        yield
    finally:
        _chosen.reset(token)


def home_of_run(path: Path) -> Path:
    """A run that is named by its folder still draws on the budget of the home that it lies in."""
    return given_home() or (path.parents[1] if path.parent.name == "runs" else home())
