"""Every use of Prefect's and MLflow's undocumented parts. tests/test_services.py fails by name if one goes away."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any


def flush_prefect_queues(timeout: float) -> None:
    """Send the task states and logs that Prefect holds in background queues."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=timeout)
    APILogWorker.drain_all(timeout=timeout)


def report_finished_task(task_key: str, name: str, started: datetime, ended: datetime, has_failed: bool) -> None:
    """Add a task run to the current flow run, as Prefect's engine does. Its REST API takes no times of the past."""
    from prefect.client.schemas.objects import TaskRun
    from prefect.states import Completed, Failed
    from prefect.utilities.engine import emit_task_run_state_change_event

    times = {"expected_start_time": started, "start_time": started, "end_time": ended}
    task_run = TaskRun(
        name=name, task_key=task_key, dynamic_key=f"early {name}", run_count=1, total_run_time=ended - started, **times
    )
    emit_task_run_state_change_event(task_run, None, (Failed if has_failed else Completed)(timestamp=ended))


async def migrate_prefect_database() -> None:
    from prefect.server.database import provide_database_interface

    await provide_database_interface().create_db()


def prefect_server_app(ephemeral: bool, webserver_only: bool) -> Any:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=ephemeral, webserver_only=webserver_only, final=True)


def create_mlflow_store(database: Path, artifacts: Path) -> None:
    """MLflow's client would keep the file open, under the name that it is about to lose."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(f"sqlite:///{database}", artifacts.as_uri()).engine.dispose()


def keep_polling_through_outages() -> None:
    """Prefect's runner ends after three failed polls, and takes the firing in hand with it."""
    from prefect.runner import _scheduled_run_poller as poller
    from prefect.runner._scheduled_run_poller import critical_service_loop

    poller.critical_service_loop = partial(critical_service_loop, consecutive=1_000_000)
