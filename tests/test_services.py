"""Prefect and MLflow, embedded and as real servers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import toy
from helpers import COMMAND, automaton, cli, cli_json, free_port, n_steps, run, substance, wait_until

import autotune
from autotune.flows.prefect_server import embedded_server
from autotune.storage.mirror import Mirror, receipt
from autotune.storage.run import Run


def rows(api, what):
    return httpx.post(f"{api}/{what}/filter", json={}, timeout=120).json()


def is_up(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url).is_success


@contextmanager
def started(*command, **options):
    """In a process group of its own, all of which is ended afterwards."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def kill_and_see_no_orphan(process):
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()

    def is_alive(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    assert children and wait_until(lambda: not any(map(is_alive, children)), 60)


def assert_mirrored(name):
    mirror, result = Mirror(), autotune.load(name).result
    [mirrored] = mirror.client.search_runs([mirror.client.get_experiment_by_name("autotune").experiment_id])
    assert (mirrored.info.status, mirrored.data.params["method"]) == ("FINISHED", result.method)
    assert mirrored.data.metrics["error_bound"] == result.error_bound
    for metric in ("err_j", "p_j", "aborted", "error", "n_cot", "n_student", "n_eval", "n_verifier"):
        points = sorted(
            (point.step, point.value) for point in mirror.client.get_metric_history(mirrored.info.run_id, metric)
        )
        assert points == [(phase["phase"], phase[metric]) for phase in result.phases if phase[metric] is not None]


def test_embedded_a_killed_run_is_marked_crashed_and_resumes_exactly(home):
    config = automaton(method="autotune", epsilon=0.1, weak_size=60)
    with started(*COMMAND, "run", toy.write_toml("c.toml", config)) as process:
        wait_until(lambda: n_steps(home / "runs/run") > 15)
        kill_and_see_no_orphan(process)
    assert cli_json("status", "run")["stop_reason"] is None
    result = cli_json("resume", "run")
    assert substance("run") == substance(run(config, "name=undisturbed").path)
    assert_mirrored("run")
    with embedded_server() as api:
        states = {flow_run["id"]: flow_run["state_type"] for flow_run in rows(api, "flow_runs")}
        tasks = [task for task in rows(api, "task_runs") if states[task["flow_run_id"]] == "COMPLETED"]
        assert sorted(states.values()) == ["COMPLETED", "CRASHED"]
        assert {task["state_type"] for task in tasks} == {"COMPLETED"}
        assert {"rank (phase 8, round 8)", "certify (look 0)"} <= {task["name"] for task in tasks}
        assert any(receipt(Path(result["path"]))["url"] in artifact["data"] for artifact in rows(api, "artifacts"))


def test_mlflow_keeps_one_run_and_one_point_a_phase_and_can_be_rebuilt():
    mirror = Mirror()
    for traces in (37, 9999):  # the first budget ends in the middle of a phase
        mirror.sync(Run.open(run(automaton(method="autotune", epsilon=0.2), f"budget.traces={traces}").path))
        assert_mirrored("run")
    mirror.client.log_metric(mirror.find(Run.open("run")).info.run_id, "n_cot", 1, step=0)
    assert autotune.audit("run").failures[0]["file"] == "MLflow"
    Mirror().sync(Run.open("run"), rebuild=True)
    assert autotune.audit("run").passed


def serve_and_grow(prompts, tmp_path, monkeypatch, restart):
    """Prompts are added between firings. Only failures are bought, and none twice."""
    monkeypatch.setenv("TOY_LOG", str(log := tmp_path / "bought.log"))
    config = toy.write_toml("c.toml", toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"}))
    command = [*COMMAND, "schedule", config, "--every", "4"]

    def finished(n_prompts):
        with suppress(autotune.InputError):
            result = autotune.load("toy").result
            return result.stop_reason and result.n_prompts == n_prompts and result

    def grow():
        toy.write("next.jsonl", toy.rows(3000) + toy.rows(1000, start=3000, kinds=range(40, 44)))
        Path("next.jsonl").replace(prompts)

    with started(*command) as process:
        first = wait_until(lambda: finished(3000), 240)
        if restart:
            kill_and_see_no_orphan(process)
        grow()
        with started(*command if restart else ["true"]):
            second = wait_until(lambda: finished(4000), 240)
            wait_until(lambda: receipt(Path(second.path)).get("head") == Run.open("toy").journal.steps[-1].folder.name)
    bought = log.read_text().splitlines()
    assert second.certified and len(set(bought)) == len(bought) == second.n_cot > first.n_cot
    known = set(map(toy.number_of, bought[: first.n_cot]))
    assert not known & set(map(toy.number_of, bought[first.n_cot :]))
    assert_mirrored("toy")


def test_a_schedule_with_no_server_survives_a_kill(prompts, tmp_path, monkeypatch):
    serve_and_grow(prompts, tmp_path, monkeypatch, restart=True)


@pytest.fixture
def real_servers(tmp_path, monkeypatch):
    """Prefect is up; MLflow is started by whoever calls the result."""
    prefect, mlflow = free_port(), free_port()
    monkeypatch.setenv("PREFECT_API_URL", api := f"http://127.0.0.1:{prefect}/api")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mlflow}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    options = ["--host", "127.0.0.1", "--port"]
    with started(sys.executable, "-m", "prefect", "server", "start", "--no-ui", *options, prefect):
        wait_until(lambda: is_up(f"{api}/health"))
        yield lambda: started(
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--workers",
            1,
            "--backend-store-uri",
            "sqlite:///m.db",
            *options,
            mlflow,
        )


def test_real_servers_a_schedule_and_an_mlflow_outage(real_servers, prompts, tmp_path, monkeypatch, home):
    config = toy.write_toml("first.toml", toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"}))
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "bought.log"))
    during = json.loads(cli("run", config, "--json").stdout)
    assert during["certified"] and "MLflow is behind" in during["notes"][-1]
    with real_servers():
        wait_until(lambda: is_up(f"{os.environ['MLFLOW_TRACKING_URI']}/health"))
        serve_and_grow(prompts, tmp_path, monkeypatch, restart=False)
    assert [(row["name"], row["when"]) for row in cli_json("schedule", "--list")] == [("toy", "every 4 s")]
    cli("schedule", "--remove", "toy")
    assert rows(os.environ["PREFECT_API_URL"], "deployments") == []
    assert not (home / "mlflow.db").exists() and not (home / "prefect").exists()
