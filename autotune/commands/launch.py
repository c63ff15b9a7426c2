"""Start a run, or go on with one."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.config import Config
from autotune.config.loading import ConfigSource, Overrides, load_config
from autotune.errors import InputError
from autotune.homes import home_of_run, using_home
from autotune.importing import without_collecting
from autotune.prompts.bad_rows import SetAside
from autotune.results.home import remember
from autotune.results.result import Result, result_of
from autotune.services.dask_cluster import dask_mapper
from autotune.services.mlflow_mirror import last_sync
from autotune.services.tracking import Tracking
from autotune.services.watcher import Watcher
from autotune.steps.preparing import prepare
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, runs_folder
from autotune.storage.spending import discard_purchases

with without_collecting():
    from autotune.flows.job import Job
    from autotune.flows.training import train_until_certified
    from autotune.services.prefect_runs import FlowRunRecord, tracked_flow_run


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    watcher: Watcher | None = None,
    track: bool = True,
    set_aside: SetAside | None = None,
) -> Result:
    """Start the run that `config` names, or continue it. `track=False` leaves out Prefect and MLflow.

    A schedule passes `set_aside`, which takes a few bad new rows in the place of a refusal.
    """
    loaded = load_config(config, overrides)
    with home_of_config(config, loaded), Tracking() as tracking:
        return launch(
            Run(runs_folder() / loaded.name), loaded, tracking if track else None, watcher, set_aside=set_aside
        )


def resume(run: str | Path, overrides: Overrides = (), *, watcher: Watcher | None = None, track: bool = True) -> Result:
    """Continue from the run's folder alone: its prompt files are not read again."""
    opened = Run.open(run)
    with using_home(home_of_run(opened.path)), Tracking() as tracking:
        config = load_config(opened.config, overrides) if overrides else opened.config
        if config.name != opened.config.name:
            raise InputError("A new name is a new run: start it with `autotune run CONFIG --set name=NEW`.")
        return launch(opened, config, tracking if track else None, watcher, read_prompts=False)


def launch(
    run: Run,
    config: Config,
    tracking: Tracking | None,
    watcher: Watcher | None,
    read_prompts: bool = True,
    usd_share: float | None = None,
    set_aside: SetAside | None = None,
) -> Result:
    with _held(run), _terminable(), _seldom_collecting():
        prepared = prepare(
            run, config, read_prompts, tracking.start if tracking else lambda: None, usd_share, set_aside
        )
        if prepared.has_work(run):
            with dask_mapper(config, run) as cluster:
                _train(Job(run, prepared, watcher or Watcher(), cluster, usd_share), tracking)
            run.journal.discard("*")
            discard_purchases(run)
        elif tracking and not _is_mirrored(run):
            tracking.mirror().flush(run.path)
        result = result_of(run)
        remember(run)
    if tracking and not _is_mirrored(run):
        result.notes.append("MLflow is behind this run. Nothing is lost: `autotune resume` brings it up to date.")
    return result


def _train(job: Job, tracking: Tracking | None) -> None:
    if tracking is None:
        train_until_certified.fn(job)
        return
    configured = job.prepared.configured or job.run.history.configured
    job.watchers += [tracking.mirror(), record := FlowRunRecord(configured.run_id)]
    if not tracking.is_prefect_up():
        job.get_ahead(train_until_certified.fn, until=tracking.is_prefect_up)
    try:
        with tracked_flow_run(record):
            job.is_tracked = True
            # Prefect formats the name, and a run's name cannot hold a brace.
            train_until_certified.with_options(flow_run_name=job.prepared.components.config.name)(job)
    except Exception as error:
        if job.error:  # Prefect may have failed to record it
            raise job.error from job.error.__cause__
        # Prefect's own, of which there are many kinds, before the flow began or after it ended.
        job.watchers.remove(record)
        job.warn(f"Prefect cannot be reached ({type(error).__name__}), so it does not show all of this run.")
        if not job.has_ended:
            job.is_tracked = False
            train_until_certified.fn(job)


def _is_mirrored(run: Run) -> bool:
    return last_sync(run.path).get("head") == run.journal.steps[-1].folder.name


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
