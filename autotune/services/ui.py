"""Prefect's and MLflow's own UIs over the local stores, on loopback only."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress

from autotune.errors import AutoTuneError, InputError
from autotune.homes import home
from autotune.services.child_process import child_process
from autotune.services.mlflow_mirror import create_store, last_sync
from autotune.services.prefect_server import embedded_server
from autotune.storage.run import all_runs


def serve(prefect_port: int, mlflow_port: int, announce: Callable[[dict[str, str]], None]) -> None:
    """Until interrupted."""
    try:
        socket.create_server(("127.0.0.1", mlflow_port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {mlflow_port}: {error.strerror}. Choose another with --mlflow-port."
        ) from None
    with ExitStack() as stack:
        api = stack.enter_context(embedded_server(prefect_port, ui=True))
        create_store()
        mlflow = stack.enter_context(child_process(__name__, str(mlflow_port)))
        sites = {"prefect": api.removesuffix("/api"), "mlflow": f"http://127.0.0.1:{mlflow_port}"}
        for url in (f"{api}/health", f"{sites['mlflow']}/health"):
            _wait_for(url)
        announce(sites | {"mlflow_runs": f"{sites['mlflow']}/{_page_of_runs()}"})
        mlflow.wait()


def _page_of_runs() -> str:
    """MLflow's own first page is about tracing chats."""
    urls = (last_sync(path).get("url", "") for path in all_runs())
    return next((found[0] for url in urls if (found := re.search(r"#/experiments/\w+/runs", url))), "")


def _wait_for(url: str) -> None:
    deadline, opener = time.monotonic() + 180, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while time.monotonic() < deadline:
        with suppress(OSError), opener.open(url, timeout=30):
            return
        time.sleep(0.3)
    raise AutoTuneError(f"{url} did not start. The logs are in {home() / 'logs'}.")


def main() -> None:
    """`mlflow server` starts workers of its own, so the whole process group is ended with the parent."""
    options = [
        "--backend-store-uri",
        f"sqlite:///{home() / 'mlflow.db'}",
        "--artifacts-destination",
        str(home() / "mlartifacts"),
    ]
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        sys.argv[1],
        "--workers",
        "1",
        *options,
    ]
    subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)
