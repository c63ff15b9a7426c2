"""A verifier that runs a model's Python against the row's unit tests, in a sandbox.

It needs Linux and bubblewrap (`apt install bubblewrap`). The code sees Python and the system's libraries, read-only,
and a small /tmp of its own. It has no network, none of your files or variables, and limits of time and memory.
That contains the accidents of a small model. Against one that tries to escape or to cheat, use a virtual machine.
"""

import secrets
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

SECONDS = 4  # keep this under verifier.timeout: code that never ends is a wrong answer, and not a fault
MEMORY_BYTES = 1 << 30

_LIMITS = f"""\
import resource, sys
for limit, most in (("AS", {MEMORY_BYTES}), ("FSIZE", 1 << 20), ("NPROC", 256)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
exec(sys.stdin.read(), {{"__name__": "solution"}})
"""


def passes_tests(answer: str, row: dict) -> bool:
    """`answer` is the reply's block of code. `tests` is a column of assertions."""
    _require_sandbox()
    tests = row["tests"] if isinstance(row["tests"], str) else "\n".join(row["tests"])
    return _reaches_its_end(f"{answer}\n\n{tests}")


@cache
def _require_sandbox() -> None:
    """Otherwise a sandbox that does not start would make every answer wrong."""
    if not _reaches_its_end("pass"):
        raise RuntimeError("bubblewrap cannot start a sandbox here: it needs user namespaces")


def _reaches_its_end(program: str) -> bool:
    """An exit status would not show that: the answer may call `exit(0)` before the tests."""
    proof = secrets.token_hex()
    with tempfile.TemporaryFile() as output:
        try:
            subprocess.run(
                _command(),
                input=f"{program}\nprint({proof!r}, flush=True)\n".encode(),
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=SECONDS,
                env={"PATH": "/usr/local/bin:/usr/bin:/bin"},
            )
        except subprocess.TimeoutExpired:
            return False
        output.seek(0)
        return proof.encode() in output.read()


def _command() -> list[str]:
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--size", str(1 << 26), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for folder in ("/usr", "/lib", "/lib64", sys.base_prefix):
        command += ["--ro-bind-try", folder, folder]
    python = Path(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
    return [*command, "--remount-ro", "/", str(python), "-I", "-c", _LIMITS]
