import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import polars as pl

import autotune
from autotune.config.prompts import Prompts
from autotune.config.verifier import VerifierConfig
from autotune.files import digest
from autotune.method.records import Configured
from autotune.prompts.sheet import Sheet
from autotune.results.replies import all_traces
from autotune.storage.run import Run

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-P", "-m", "autotune.cli"]


def automaton(**changes):
    problem = {"name": "automaton", "states": 6, "symbols": 12, "length": 8} | changes.pop("problem", {})
    return {"name": "run", "epsilon": 0.05, "problem": problem, "student": {"kind": "table"}} | changes


def run(config, *overrides):
    return autotune.run(config, overrides, track=False)


def one_round(n_prompts):
    """Settings under which a run asks for this many prompts, and stops."""
    return {"method": "uniform", "phases": 1, "weak_size": n_prompts}


def outcomes(result):
    return dict(all_traces(Run.open(result.path)).group_by("outcome").len().collect().iter_rows())


def cli(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def untracked_process(config):
    """A run in a process of its own, without the seconds that Prefect and MLflow take to start."""
    code = (
        "import autotune, json, sys; from autotune.sources.paid import throttle; throttle.BACKOFF = (0.01,) * 9; "
        "autotune.run(json.loads(sys.argv[1]), track=False)"
    )
    return subprocess.Popen([sys.executable, "-P", "-c", code, json.dumps(config)], stderr=subprocess.DEVNULL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def n_steps(folder):
    return len(list(Path(folder).glob("steps/*")))


def drop_steps_from(folder, kind):
    """The last step of this kind, and all after it."""
    last = max(folder.glob(f"steps/*-{kind}"))
    for step in folder.glob("steps/*"):
        if step >= last:
            shutil.rmtree(step)


def substance(folder):
    """Every decision, count, table and model of a run: all but names and times."""
    steps = [step for step in Run.open(folder).journal.steps if not isinstance(step.record, Configured)]
    return [
        (
            asdict(step.record),
            {f.name: digest(f) for f in step.folder.rglob("*.*") if f.name not in ("seal.json", "record.parquet")},
        )
        for step in steps
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def rows_of(path, verifier=None, **keys):
    """A file's prompts, gold answers and traces, as a new run reads them."""
    sheet = Sheet(Path(path), Prompts(path=path, **keys), verifier or VerifierConfig(), with_traces=True)
    sheet.choose_verifier()
    return pl.concat(rows for _, rows in sheet.rows())
