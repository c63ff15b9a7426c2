"""Schedules: a Prefect deployment whose every firing is `autotune run`."""

import asyncio
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import filelock
from prefect import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import EntrypointType
from prefect.runner import Runner
from prefect.schedules import Cron, Interval

from autotune.config import Config
from autotune.config.loading import load_config
from autotune.errors import InputError
from autotune.flows.schedule import firing
from autotune.homes import home as current_home
from autotune.services.child_process import SERVED_BY
from autotune.services.prefect_runs import check_server, mark_crashed, silence_console
from autotune.services.tracking import Tracking
from autotune.steps.preparing import prepare
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, runs_folder


def schedule(
    config: Path,
    overrides: Sequence[str],
    cron: str | None,
    every: float | None,
    timezone: str,
    announce: Callable[[dict[str, str]], None],
) -> None:
    """Serve until interrupted. Everything that can be checked is checked first."""
    when = _when(cron, every, timezone)
    loaded = load_config(config, overrides)
    with home_of_config(config, loaded):
        _serve(config, loaded, overrides, when, min(10.0, (every or 60) / 2), announce)


def _serve(
    config: Path,
    loaded: Config,
    overrides: Sequence[str],
    when: Any,
    poll_seconds: float,
    announce: Callable[[dict[str, str]], None],
) -> None:
    prepare(Run(runs_folder() / loaded.name).refresh(), loaded)
    lock = filelock.FileLock(current_home() / "schedules" / f"{loaded.name}.lock")
    try:
        held = lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError(f"Another process is serving the schedule of {loaded.name!r}. Stop that one first.") from None
    with held, Tracking() as tracking:
        os.environ |= {SERVED_BY: lock.lock_file, "PREFECT_API_URL": tracking.connect_prefect(scheduler=True)}
        check_server()
        deployment = firing.to_deployment(
            loaded.name,
            schedules=[when],
            parameters={"config": str(config.absolute()), "home": str(current_home()), "overrides": list(overrides)},
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        runner = Runner(loaded.name, limit=1, query_seconds=poll_seconds, prefetch_seconds=0, pause_on_shutdown=True)
        deployment_id = runner.add_deployment(deployment)
        mark_crashed(filters.FlowRunFilter(deployment_id={"any_": [deployment_id]}))
        announce({"name": loaded.name, "url": os.environ["PREFECT_API_URL"]})
        asyncio.run(runner.start())


def schedules() -> list[dict[str, Any]]:
    with Tracking() as tracking:
        return [
            {
                "name": deployment.name,
                "config": deployment.parameters.get("config"),
                "served": _is_served(deployment.name),
            }
            | {"when": ", ".join(_describe(entry.schedule) for entry in deployment.schedules)}
            for deployment in _deployments(tracking)
        ]


def remove(name: str) -> None:
    """The run itself stays."""
    with Tracking() as tracking:
        deployments = {deployment.name: deployment.id for deployment in _deployments(tracking)}
        if name not in deployments:
            raise InputError(f"There is no schedule named {name!r}. Schedules: {', '.join(deployments) or 'none'}.")
        with get_client(sync_client=True) as client:
            client.delete_deployment(deployments[name])


def _deployments(tracking: Tracking) -> list[Any]:
    silence_console()
    tracking.connect_prefect()
    check_server()
    with get_client(sync_client=True) as client:
        return client.read_deployments(flow_filter=filters.FlowFilter(name={"any_": [firing.name]}))


def _is_served(name: str) -> bool:
    try:
        with filelock.FileLock(current_home() / "schedules" / f"{name}.lock", blocking=False):
            return False
    except filelock.Timeout:
        return True


def _describe(when: Any) -> str:
    return f"{when.cron} ({when.timezone})" if hasattr(when, "cron") else f"every {when.interval.total_seconds():g} s"


def _when(cron: str | None, every: float | None, timezone: str) -> Any:
    if (cron is None) == (every is None):
        raise InputError('Give either --cron "0 2 * * *" or --every SECONDS.')
    if every is not None and not every >= 1:
        raise InputError("--every takes a number of seconds, 1 or more.")
    try:
        ZoneInfo(timezone)
        return Interval(timedelta(seconds=every)) if every else Cron(cron, timezone=timezone)
    except ZoneInfoNotFoundError:
        raise InputError(f"There is no time zone {timezone!r}. Use a name such as Europe/Paris.") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f'That is no schedule: {error}. A cron line has five fields, such as "0 2 * * *".') from None
