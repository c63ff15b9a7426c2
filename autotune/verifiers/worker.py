"""A check that can hang or crash, run in a process of its own."""

import faulthandler
import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.config.user_code import load_object
from autotune.config.user_objects import pickled, unpickled
from autotune.errors import InputError
from autotune.types import Verdict

_NO_REPLY = "it timed out, or its process died"


class Worker:
    """Calls `module:name` in a child that is ended at the timeout and replaced. Any thread may use it."""

    def __init__(self, spec: str, folder: Path, timeout: float) -> None:
        self.spec, self.folder, self.timeout = spec, folder, timeout
        self.fault = ""  # the cause of the latest one
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def __call__(self, *arguments: Any) -> Verdict:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            result = self._exchange(json.dumps(arguments) + "\n")
        if isinstance(result, bool):
            return "correct" if result else "wrong"
        self.fault = result
        return "error" if result == _NO_REPLY else "raised"

    def _start(self) -> None:
        # In a session of its own, so that Ctrl-C cannot turn a check in progress into a fault.
        setup = json.dumps([self.spec, str(self.folder), self.timeout, sys.path, pickled(self.spec)])
        command = [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self._stop = weakref.finalize(self, _end, self._process)
        if (greeting := self._exchange(setup + "\n")) is not True:
            raise InputError(f"The verifier did not start: {greeting}")

    def _exchange(self, line: str) -> bool | str:
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(line)
            self._process.stdin.flush()
            if reply := self._process.stdout.readline():
                return json.loads(reply)
        self._stop()
        return _NO_REPLY


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:
        pass  # leaving the block closes its pipes and waits


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)  # what the function prints must not pass for a reply
    spec, folder, timeout, sys.path[:], sent = json.loads(requests.readline())
    try:
        function = unpickled(sent) if sent else load_object(spec, Path(folder))
    except Exception as error:
        print(json.dumps(str(error)), file=replies)
        return
    print("true", file=replies)
    for line in requests:
        # This watchdog needs neither the interpreter's lock nor a living parent.
        faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
        try:
            result = function(*json.loads(line))
            reply = bool(result) if result in (True, False) else f"it returned {result!r}, not True or False"
        except (Exception, SystemExit) as error:
            reply = f"{type(error).__name__}: {error}"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies)
