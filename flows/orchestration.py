"""A run as a Prefect flow run, and keeping Prefect's picture of it true."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
from prefect import flow, get_client, tags
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.client.schemas import filters
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Crashed, StateType

from autotune.errors import AutoTuneError
from autotune.history import Plan, Stop
from autotune.storage.mirror import receipt
from autotune.storage.result import phases_of
from autotune.storage.run import Run
from autotune.tasks.job import Job, Watcher

_ALIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


class Artifacts(Watcher):
    """A summary of each phase, in Prefect's UI."""

    def __init__(self) -> None:
        self.n_tasks = 0

    def began(self, run: Run, step: str) -> None:
        self.n_tasks += 1

    def finished(self, run: Run) -> None:
        record, rounds = run.history.records[-1], run.history.rounds
        if rounds and (isinstance(record, Stop) or (isinstance(record, Plan) and record.phase > rounds[-1].plan.phase)):
            phase = phases_of(run.history)[rounds[-1].plan.phase]
            rows = (
                f"| `{name}` | {value:.4g} |" if isinstance(value, float) else f"| `{name}` | {value} |"
                for name, value in phase.items()
            )
            link = [f"\n[The run in MLflow]({url})"] if (url := receipt(run.path).get("url")) else []
            with suppress(httpx.HTTPError):
                create_markdown_artifact(
                    "\n".join(["| | |", "|---|---|", *rows, *link]), description=f"Phase {phase['phase']}"
                )


def run_as_flow(job: Job, name: str, run_id: str, work: Callable[[], None]) -> None:
    """The caller holds the run's lock, so any flow run of it that Prefect thinks alive is dead."""
    quieten()
    check_server()
    tag, artifacts, flow_run_ids = f"autotune:{run_id}", Artifacts(), []
    bury(filters.FlowRunFilter(tags={"all_": [tag]}))
    job.watchers.append(artifacts)
    job.orchestrated = True

    @flow(name="autotune", flow_run_name=name, persist_result=False, description="rank, sample, query, train, measure")
    def autotune() -> None:
        flow_run_ids.append(FlowRunContext.get().flow_run.id)
        work()
        if url := receipt(job.run.path).get("url"):
            create_link_artifact(url, "The run in MLflow", description="MLflow")

    try:
        with tags(tag):
            autotune()
    finally:
        with suppress(httpx.HTTPError):
            _drain(flow_run_ids, artifacts.n_tasks)


def check_server() -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise AutoTuneError(
                f"Cannot reach Prefect at {client.api_url} ({type(error).__name__}). Start that server, or unset "
                "PREFECT_API_URL to use the embedded one, which logs to logs/prefect_server.log under AUTOTUNE_HOME."
            )


def bury(which: Any) -> None:
    """Mark flow runs whose process has died as Crashed, which also frees their concurrency slots."""
    which.state = filters.FlowRunFilterState(type={"any_": _ALIVE})
    crashed = Crashed(message="Its process ended. The run goes on from its last finished step.")
    unfinished = filters.TaskRunFilter(state={"type": {"any_": _ALIVE}})
    with get_client(sync_client=True) as client:
        for dead in client.read_flow_runs(flow_run_filter=which):
            for task in client.read_task_runs(
                flow_run_filter=filters.FlowRunFilter(id={"any_": [dead.id]}), task_run_filter=unfinished
            ):
                client.set_task_run_state(task.id, crashed, force=True)
            client.set_flow_run_state(dead.id, crashed, force=True)


def _drain(flow_run_ids: list[Any], n_tasks: int) -> None:
    """Task runs are recorded through a queue of events, which would be lost if the server ended now."""
    if FlowRunContext.get() is None:
        EventsWorker.drain_all(timeout=10)
        APILogWorker.drain_all(timeout=10)
    query = {
        "flow_runs": {"id": {"any_": list(map(str, flow_run_ids))}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}},
    }
    deadline = time.monotonic() + 15
    with get_client(sync_client=True) as client:
        while flow_run_ids and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=query).json() >= n_tasks:
                break
            time.sleep(0.1)


def quieten() -> None:
    """Prefect's log still reaches its UI. On the terminal it would bury our progress, and repeat our errors."""
    if "PREFECT_LOGGING_LEVEL" in os.environ:
        return
    for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
        if type(handler).__module__.startswith("prefect") and isinstance(handler, logging.StreamHandler):
            handler.setLevel(logging.CRITICAL)
