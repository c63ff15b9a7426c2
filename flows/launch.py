"""Start a run, or go on with one."""

import gc
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.config import Config
from autotune.config.loading import ConfigSource, load_config
from autotune.errors import InputError
from autotune.flows.cluster import mapper_for
from autotune.flows.loop import advance
from autotune.flows.prepare import Prepared, prepare
from autotune.flows.services import Services
from autotune.homes import home_of_run, using_home
from autotune.storage.home_search import home_of_config
from autotune.storage.mirror import receipt
from autotune.storage.result import Result, result_of
from autotune.storage.run import Run, runs_folder
from autotune.storage.spending import discard_purchases
from autotune.tasks.job import Job, Watcher


def run(
    config: ConfigSource, overrides: Sequence[str] = (), *, watcher: Watcher | None = None, track: bool = True
) -> Result:
    """Start the run that `config` names, or continue it. `track=False` leaves out Prefect and MLflow."""
    loaded = load_config(config, overrides)
    with home_of_config(config, loaded), Services() as services:
        return launch(Run(runs_folder() / loaded.name), loaded, services if track else None, watcher)


def resume(
    run: str | Path, overrides: Sequence[str] = (), *, watcher: Watcher | None = None, track: bool = True
) -> Result:
    """Continue from the run's folder alone: its prompt files are not read again."""
    opened = Run.open(run)
    with using_home(home_of_run(opened.path)), Services() as services:
        config = load_config(opened.config, overrides) if overrides else opened.config
        if config.name != opened.config.name:
            raise InputError("A new name is a new run: start it with `autotune run CONFIG --set name=NEW`.")
        return launch(opened, config, services if track else None, watcher, read_prompts=False)


def launch(
    run: Run,
    config: Config,
    services: Services | None,
    watcher: Watcher | None,
    read_prompts: bool = True,
    usd_share: float | None = None,
) -> Result:
    with _held(run), _terminable(), _seldom_collecting():
        prepared = prepare(run, config, read_prompts, services.start if services else lambda: None, usd_share)
        if prepared.has_work(run):
            with mapper_for(config.workers) as mapper:
                job = Job(run, mapper, [watcher or Watcher()], usd_share=usd_share)
                (advance(job, prepared) if services is None else _tracked(job, prepared, services))
            run.journal.discard("*")
            discard_purchases(run)
        elif services and not _is_mirrored(run):
            services.mirroring.flush(run.path)
        result = result_of(run)
    if services and not _is_mirrored(run):
        result.notes.append("MLflow is behind this run. Nothing is lost: `autotune resume` brings it up to date.")
    return result


def _tracked(job: Job, prepared: Prepared, services: Services) -> None:
    from autotune.flows.orchestration import run_as_flow

    def work() -> None:
        status = "FINISHED"
        try:
            advance(job, prepared)
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            if job.run.history.records:
                services.mirroring.flush(job.run.path, status)

    job.watchers.append(services.mirroring)
    run_as_flow(job, prepared.parts.config.name, (prepared.configured or job.run.history.configured).run_id, work)


def _is_mirrored(run: Run) -> bool:
    return receipt(run.path).get("head") == run.journal.steps[-1].folder.name


@contextmanager
def _held(run: Run) -> Iterator[None]:
    """A run that was refused before its first step leaves no folder."""
    with run.locked():
        try:
            yield
        finally:
            if not run.journal.folders():
                with suppress(OSError):
                    (run.path / "lock").unlink()
                    run.path.rmdir()


@contextmanager
def _terminable() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A shard makes many short-lived objects, and each full collection would walk all of Prefect's and torch's."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
