"""A run as a Prefect flow run, and keeping Prefect's picture of it true."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import get_client, runtime, tags
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.client.schemas import filters
from prefect.states import Crashed, StateType

from autotune.errors import AutoTuneError
from autotune.method.records import Plan, Stop
from autotune.results.result import phases_of
from autotune.services.mlflow_mirror import last_sync
from autotune.services.private_api import flush_prefect_queues, report_finished_task
from autotune.services.watcher import TaskCall, Watcher
from autotune.storage.run import Run

_ALIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


class FlowRunRecord(Watcher):
    """What Prefect would not show by itself: a summary of each phase, and the tasks that ran before it was up."""

    def __init__(self) -> None:
        self.n_tasks = 0
        self.flow_run_id: str | None = None
        self._early_calls: list[TaskCall] = []
        self._summaries: list[tuple[str, str]] = []  # that are yet to be sent

    def flow_began(self) -> None:
        self.flow_run_id = runtime.flow_run.id
        for call in self._early_calls:
            report_finished_task(*call)
        self._send_summaries()

    def ran_untracked(self, call: TaskCall) -> None:
        self._early_calls.append(call)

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
            link = [f"\n[The run in MLflow]({url})"] if (url := last_sync(run.path).get("url")) else []
            self._summaries.append(("\n".join(["| | |", "|---|---|", *rows, *link]), f"Phase {phase['phase']}"))
            if self.flow_run_id:
                self._send_summaries()

    def _send_summaries(self) -> None:
        with suppress(httpx.HTTPError):
            for markdown, description in self._summaries:
                create_markdown_artifact(markdown, description=description)
        self._summaries.clear()

    def ended(self, run: Run, error: BaseException | None) -> None:
        if not error and (url := last_sync(run.path).get("url")):
            create_link_artifact(url, "The run in MLflow", description="MLflow")


@contextmanager
def tracked_flow_run(run_id: str, record: FlowRunRecord) -> Iterator[None]:
    """For the flow run that the block starts. We hold the run's lock, so any other of this run is dead."""
    is_subflow = bool(runtime.flow_run.id)
    silence_console()
    check_server()
    tag = f"autotune:{run_id}"
    mark_crashed(filters.FlowRunFilter(tags={"all_": [tag]}))
    try:
        with tags(tag):
            yield
    finally:
        if not is_subflow:  # the flow that called us still needs the queues
            flush_prefect_queues(timeout=10)
        with suppress(httpx.HTTPError):
            _wait_for_task_runs(record.flow_run_id, record.n_tasks)


def check_server() -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise AutoTuneError(
                f"Cannot reach Prefect at {client.api_url} ({type(error).__name__}). Start that server, or unset "
                "PREFECT_API_URL to use the embedded one, which logs to logs/prefect_server.log under AUTOTUNE_HOME."
            )


def mark_crashed(which: Any) -> None:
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


def _wait_for_task_runs(flow_run_id: str | None, n_tasks: int) -> None:
    """The server records task runs from a queue of events, which would be lost if it ended now."""
    query = {
        "flow_runs": {"id": {"any_": [flow_run_id]}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}},
    }
    deadline = time.monotonic() + 15
    with get_client(sync_client=True) as client:
        while flow_run_id and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json=query).json() >= n_tasks:
                break
            time.sleep(0.1)


def silence_console() -> None:
    """Prefect's log still reaches its UI. On the terminal it would bury our progress, and repeat our errors."""
    if "PREFECT_LOGGING_LEVEL" in os.environ:
        return
    for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
        if type(handler).__module__.startswith("prefect") and isinstance(handler, logging.StreamHandler):
            handler.setLevel(logging.CRITICAL)
