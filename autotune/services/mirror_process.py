"""The MLflow mirror runs in a process of its own, so that neither its start-up nor an outage can stall a run."""

import gc
import json
import os
import queue
import re
import select
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from autotune.method.records import Configured, Plan, Stop
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.services.watcher import Watcher
from autotune.storage.run import Run

RETRY_SECONDS = 20.0


class MirrorProcess(Watcher):
    """Our side: it only ever says which folder has news."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def warned(self, text: str) -> None: ...

    def finished(self, run: Run) -> None:
        if isinstance(run.history.records[-1], Configured | Plan | Stop):
            self._tell(run.path, "RUNNING", wants_answer=False)

    def ended(self, run: Run, error: BaseException | None) -> None:
        if run.history.records:
            self.flush(run.path, "FINISHED" if not error else "FAILED" if isinstance(error, Exception) else "KILLED")

    def flush(self, path: Path, status: str = "FINISHED") -> bool:
        """Whether MLflow is now up to date. A server is not waited for; the embedded store may have to be made."""
        assert self.process.stdout
        self._tell(path, status, wants_answer=True)
        patience = 20 if os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http") else 120
        return (
            bool(select.select([self.process.stdout], [], [], patience)[0]) and self.process.stdout.readline() == "1\n"
        )

    def _tell(self, path: Path, status: str, wants_answer: bool) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            print(json.dumps([str(path), status, wants_answer]), file=self.process.stdin)


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    news: queue.SimpleQueue[list | None] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            news.put(json.loads(line))
        news.put(None)

    threading.Thread(target=listen, daemon=True).start()
    os.nice(15)
    gc.set_threshold(100_000)
    mirror, runs = MlflowMirror(), dict[str, Run]()
    due, statuses = dict[str, str](), dict[str, str]()
    with suppress(Exception):
        mirror.connect()  # which imports MLflow while the run is starting
    while True:
        messages = []
        with suppress(queue.Empty):
            messages.append(news.get(timeout=RETRY_SECONDS))
            while True:
                messages.append(news.get_nowait())
        due |= {message[0]: message[1] for message in messages if message}
        statuses |= due
        if None in messages:  # a run that has not said how it ended was killed
            due |= {path: "KILLED" for path, status in statuses.items() if status == "RUNNING"}
        for path, status in list(due.items()):
            try:
                mirror.sync(runs.setdefault(path, Run(Path(path))), status=status)
                del due[path]
            except Exception:  # whatever is wrong with MLflow, the run goes on and this is tried again
                print(re.sub(r"://[^/\s]*@", "://", traceback.format_exc(limit=1)))  # a URI may hold a password
        for path, _, wants_answer in filter(None, messages):
            if wants_answer:
                print(int(path not in due), file=answers, flush=True)
        if None in messages:
            os._exit(0)
        if not any(message and message[2] for message in messages):
            threading.Event().wait(0.5)  # quick phases are mirrored together
