"""Schedules: a Prefect deployment whose every firing is `autotune run`."""

import asyncio
import os
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import filelock
from prefect import get_client
from prefect.client.schemas import filters
from prefect.deployments.runner import EntrypointType
from prefect.runner import Runner
from prefect.schedules import Cron, Interval

from autotune import draws
from autotune.config import Config
from autotune.config.loading import load_config
from autotune.errors import InputError
from autotune.files import atomic
from autotune.flows.schedule import firing
from autotune.homes import home as current_home
from autotune.prompts.bad_rows import SetAside
from autotune.services.child_process import SERVED_BY
from autotune.services.prefect_runs import check_server, mark_crashed, silence_console
from autotune.services.private_api import keep_polling_through_outages
from autotune.services.tracking import Tracking
from autotune.steps.preparing import prepare
from autotune.storage import firings
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, is_held, runs_folder

_HOME_TAG = "autotune-home:"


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
    last = firings.last_firing(current_home(), loaded.name)
    prepare(Run(runs_folder() / loaded.name).refresh(), loaded, set_aside=SetAside(last.n_set_aside) if last else None)
    lock = filelock.FileLock(firings.serving_lock(current_home(), loaded.name))
    try:
        held = lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError(f"Another process is serving the schedule of {loaded.name!r}. Stop that one first.") from None
    with held, Tracking() as tracking:
        os.environ |= {SERVED_BY: lock.lock_file, "PREFECT_API_URL": tracking.connect_prefect(scheduler=True)}
        check_server()
        # Firings do not overlap, since the runner takes one at a time. A concurrency limit would do that too, but
        # Prefect ends a flow run that cannot renew its lease on one, as in an outage.
        deployment = firing.to_deployment(
            _deployment_name(loaded.name, tracking),
            schedules=[when],
            parameters={
                "config": str(config.absolute()),
                "home": str(current_home()),
                "overrides": list(overrides),
                "name": loaded.name,
            },
            tags=[_home_tag()],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        keep_polling_through_outages()
        runner = Runner(loaded.name, limit=1, query_seconds=poll_seconds, prefetch_seconds=0, pause_on_shutdown=True)
        deployment_id = runner.add_deployment(deployment)
        mark_crashed(filters.FlowRunFilter(deployment_id={"any_": [deployment_id]}))
        announce({"name": loaded.name, "url": os.environ["PREFECT_API_URL"]})
        asyncio.run(runner.start())


def schedules() -> list[dict[str, Any]]:
    """Those of this home. A shared server has other projects' too."""
    with Tracking() as tracking:
        return [
            {
                "name": name,
                "deployment": deployment.name,
                "config": deployment.parameters.get("config"),
                "served": is_held(firings.serving_lock(current_home(), name)),
                "when": ", ".join(_describe(entry.schedule) for entry in deployment.schedules),
                "last_firing": firings.last_firing(current_home(), name),
            }
            for name, deployment in _ours(_deployments(tracking)).items()
        ]


def remove(name: str) -> None:
    """The run itself stays."""
    with Tracking() as tracking:
        deployments = _ours(_deployments(tracking))
        if name not in deployments:
            known = ", ".join(deployments) or "none"
            raise InputError(f"There is no schedule named {name!r}. Schedules of {current_home()}: {known}.")
        with get_client(sync_client=True) as client:
            client.delete_deployment(deployments[name].id)
    firings.forget(current_home(), name)


def _deployments(tracking: Tracking) -> list[Any]:
    silence_console()
    tracking.connect_prefect()
    check_server()
    found, ours = list[Any](), filters.FlowFilter(name={"any_": [firing.name]})
    with get_client(sync_client=True) as client:
        while page := client.read_deployments(flow_filter=ours, offset=len(found)):
            found += page
    return found


def _ours(deployments: list[Any]) -> dict[str, Any]:
    """By the name of the run. One that `schedule` did not tag is known by its home's path."""

    def is_ours(deployment: Any) -> bool:
        tags = [tag for tag in deployment.tags if tag.startswith(_HOME_TAG)]
        return _home_tag() in tags if tags else deployment.parameters.get("home") == str(current_home())

    return {
        deployment.parameters.get("name") or deployment.name: deployment for deployment in filter(is_ours, deployments)
    }


def _deployment_name(name: str, tracking: Tracking) -> str:
    """The run's name, unless another project has that."""
    deployments = _deployments(tracking)
    if own := _ours(deployments).get(name):
        return own.name
    return f"{name}-{_home_tag()[-8:]}" if any(other.name == name for other in deployments) else name


def _home_tag() -> str:
    """Not from its path alone, which two machines may share; nor from a file alone, which a copy would have."""
    path = current_home() / "schedules" / "id"
    with filelock.FileLock(path.with_name("id.guard")):
        if not path.exists():
            with atomic(path) as temporary:
                temporary.write_text(uuid.uuid4().hex)
    return f"{_HOME_TAG}{draws.key(path.read_text(), str(current_home())):016x}"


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
