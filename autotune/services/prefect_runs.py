"""A run as a Prefect flow run, and keeping Prefect's picture of it true."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import chain
from typing import Any

import httpx
from prefect import get_client, get_run_logger, runtime, settings
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.client.schemas import filters
from prefect.states import Completed, Crashed, State, StateType

from autotune.errors import AutoTuneError
from autotune.method.records import Plan, Stop
from autotune.results import summary
from autotune.results.progress import line_of
from autotune.results.result import Result, from_record, phases_of
from autotune.results.wording import printable
from autotune.services.mlflow_mirror import last_sync
from autotune.services.private_api import flush_prefect_queues, report_finished_task
from autotune.services.watcher import TaskCall, Watcher
from autotune.storage.run import Run

PATIENCE = 10.0  # seconds
_ALIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


class FlowRunRecord(Watcher):
    """What Prefect would not show by itself: our log, each phase's summary, and the tasks that ran before it was up.

    A thread makes the requests, so that a server that is down stalls nothing.
    """

    def __init__(self, run_id: str) -> None:
        self.tag, self.n_tasks = f"autotune:{run_id}", 0
        self.flow_run_id: str | None = None
        self._early: list[Callable[[], object]] = []  # for when the flow has begun
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None

    def flow_began(self) -> None:
        self.flow_run_id = runtime.flow_run.id
        self._sender = threading.Thread(target=copy_context().run, args=[self._send], daemon=True)
        self._sender.start()
        for report in self._early:
            report()

    def ran_untracked(self, call: TaskCall) -> None:
        self._report(partial(report_finished_task, *call))

    def began(self, run: Run, step: str) -> None:
        self.n_tasks += 1

    def warned(self, text: str) -> None:
        self._report(lambda: get_run_logger().warning("%s", printable(text)))

    def finished(self, run: Run) -> None:
        record, rounds = run.history.records[-1], run.history.rounds
        if line := line_of(run):
            self._report(lambda: get_run_logger().info("%s", line))
        if rounds and (isinstance(record, Stop) or (isinstance(record, Plan) and record.phase > rounds[-1].plan.phase)):
            phase = phases_of(run.history)[rounds[-1].plan.phase]
            rows = (
                f"| `{name}` | {value:.4g} |" if isinstance(value, float) else f"| `{name}` | {value} |"
                for name, value in phase.items()
            )
            link = [f"\n[The run in MLflow]({url})"] if (url := last_sync(run.path).get("url")) else []
            markdown = "\n".join(["| | |", "|---|---|", *rows, *link])
            self._requests.put(partial(create_markdown_artifact, markdown, description=f"Phase {phase['phase']}"))

    def ended(self, run: Run, error: BaseException | None) -> None:
        if not self._sender:
            return
        if not error:
            get_run_logger().info("%s", repr(from_record(run)))
            if url := last_sync(run.path).get("url"):
                self._requests.put(partial(create_link_artifact, url, "The run in MLflow", description="MLflow"))
        self._requests.put(None)
        self._sender.join(PATIENCE)

    def _report(self, report: Callable[[], object]) -> None:
        """These only add to Prefect's own queues."""
        if self.flow_run_id:
            report()
        else:
            self._early.append(report)

    def _send(self) -> None:
        for request in chain([self._tag_flow_run], iter(self._requests.get, None)):
            with suppress(httpx.HTTPError, RuntimeError):  # the second, once the flow has closed its client
                request()

    def _tag_flow_run(self) -> None:
        """Not with `prefect.tags`: tasks would inherit it, and ask the server for its concurrency limit before each."""
        with get_client(sync_client=True) as client:
            client.update_flow_run(self.flow_run_id, tags=[*runtime.flow_run.tags, self.tag])


def final_state(result: Result) -> State:
    """Prefect shows a state's name wherever it lists the flow run."""
    lines = [summary.verdict(result), *(f"{name.capitalize()}: {text}" for name, text in summary.outlook(result))]
    return Completed(name="Certified" if result.certified else "Not certified", message=" ".join(lines))


@contextmanager
def tracked_flow_run(record: FlowRunRecord) -> Iterator[None]:
    """For the flow run that the block starts. We hold the run's lock, so any other of this run is dead."""
    is_subflow = bool(runtime.flow_run.id)
    silence_console()
    # By default a call to a server that has gone away is tried for minutes.
    impatient = {settings.PREFECT_CLIENT_MAX_RETRIES: 1, settings.PREFECT_API_REQUEST_TIMEOUT: PATIENCE}
    with settings.temporary_settings(set_defaults=impatient):
        mark_crashed(filters.FlowRunFilter(tags={"all_": [record.tag]}))
        try:
            yield
        finally:
            if not is_subflow:  # the flow that called us still needs the queues
                flush_prefect_queues(timeout=PATIENCE)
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
