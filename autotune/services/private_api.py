"""Every use of Prefect's and MLflow's undocumented parts. tests/test_services.py fails by name if one goes away."""

from pathlib import Path
from typing import Any


def flush_prefect_queues(timeout: float) -> None:
    """Send the task states and logs that Prefect holds in background queues."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=timeout)
    APILogWorker.drain_all(timeout=timeout)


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
