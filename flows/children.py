"""Helper processes that cannot be orphaned: each ends when its standard input closes, as it does when we die."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from autotune.homes import home


@contextmanager
def child(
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
