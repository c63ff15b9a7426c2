"""The home of a config file, which is the same from whichever folder it is started."""

import json
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from autotune.config import Config
from autotune.config.loading import ConfigSource
from autotune.errors import RecordError
from autotune.homes import DEFAULT_NAME, given_home, home, using_home
from autotune.method.records import Configured
from autotune.storage.journal import read_step


def home_of_config(source: ConfigSource, config: Config) -> AbstractContextManager[None]:
    """One that has the config's runs; else the one beside the file; else the current folder's, as for a dict."""
    if given_home() or not isinstance(source, str | Path):
        return using_home(home())
    folder, here = Path(source).expanduser().resolve().parent, Path.cwd()
    candidates = [place / DEFAULT_NAME for place in (here, folder, *folder.parents)]
    beside = folder / DEFAULT_NAME
    default = beside if os.path.lexists(beside) else home()  # a link may lead to a home that is yet to be made
    found = next((path for path in candidates if _has_runs_of(path, config)), default)
    for place in (folder, here):  # so that later commands find it from either
        with suppress(OSError):  # something is there already, or the folder is read-only
            if place / DEFAULT_NAME != found.resolve():
                (place / DEFAULT_NAME).symlink_to(os.path.relpath(found.resolve(), place))
    return using_home(found.resolve())


def _has_runs_of(path: Path, config: Config) -> bool:
    """Its own, or its comparisons'. Another project may have a config of the same name."""
    for first in (path / "runs").glob(f"{config.name}*/steps/000000-configured"):
        with suppress(RecordError):
            record = read_step(first).record
            if (
                isinstance(record, Configured)
                and Path(json.loads(record.config)["folder"]).resolve() == config.folder.resolve()
            ):
                return True
    return False
