"""Helper processes that cannot be orphaned: each ends when its standard input closes, as it does when we die."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from autotune.homes import home

SERVED_BY = "AUTOTUNE_SERVED_BY"  # names the lock that a schedule's serving process holds


@contextmanager
def child_process(
    module: str, *arguments: str, env: Mapping[str, str] = {}, pass_fds: Sequence[int] = (), grace: float = 10.0
) -> Iterator[subprocess.Popen[str]]:
    """Run `module.main()`. In a session of its own, so that it outlasts Ctrl-C and can record what happened."""
    (home() / "logs").mkdir(parents=True, exist_ok=True)
    with (home() / "logs" / f"{module.rpartition('.')[2]}.log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {module} as m; m.main()", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            bufsize=1,
            env={**os.environ, "AUTOTUNE_HOME": str(home()), **env},
            pass_fds=pass_fds,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with process:
            process.kill()


def end_with_holder_of(lock: Path) -> None:
    """For a process that Prefect starts: if the one that holds this lock is killed, ours must not live on unseen."""

    def watch() -> None:
        with filelock.FileLock(lock).acquire(poll_interval=0.5):
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
