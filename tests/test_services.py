"""Prefect and MLflow, embedded and as real servers."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import toy
from fake_openai import KEY
from helpers import COMMAND, ROOT, automaton, cli, cli_json, free_port, n_steps, run, substance, wait_until
from prefect.settings import PREFECT_API_REQUEST_TIMEOUT, PREFECT_API_URL, temporary_settings

import autotune
from autotune.commands.launch import launch
from autotune.config.loading import load_config
from autotune.services.mlflow_mirror import MlflowMirror, last_sync
from autotune.services.prefect_server import embedded_server
from autotune.services.tracking import Tracking
from autotune.services.watcher import Watcher
from autotune.storage.run import Run, runs_folder

# The command, without its head start: otherwise a quick run could be killed before it has a flow run.
AFTER_PREFECT_IS_UP = [
    sys.executable,
    "-P",
    "-c",
    "from autotune.services.tracking import Tracking; Tracking.is_prefect_up = lambda self: True; "
    "from autotune.cli.main import main; main()",
]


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
    mirror, result = MlflowMirror(), autotune.load(name).result
    [mirrored] = mirror.client.search_runs([mirror.client.get_experiment_by_name("autotune").experiment_id])
    assert (mirrored.info.status, mirrored.data.params["method"]) == ("FINISHED", result.method)
    assert mirrored.data.metrics["error_bound"] == result.error_bound
    for metric in ("err_j", "p_j", "aborted", "error", "n_cot", "n_student", "n_eval", "n_verifier"):
        points = sorted(
            (point.step, point.value) for point in mirror.client.get_metric_history(mirrored.info.run_id, metric)
        )
        assert points == [(phase["phase"], phase[metric]) for phase in result.phases if phase[metric] is not None]


def test_embedded_a_killed_run_is_marked_crashed_and_resumes_exactly(home):
    config = automaton(method="autotune", epsilon=0.1, phases=9, weak_size=60)
    with started(*AFTER_PREFECT_IS_UP, "run", toy.write_toml("c.toml", config)) as process:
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
        assert any(last_sync(Path(result["path"]))["url"] in artifact["data"] for artifact in rows(api, "artifacts"))


def test_work_begins_before_prefect_is_up_and_prefect_shows_all_of_it(prompts, monkeypatch):
    """One run is handed over after its first round. The other fails before that."""
    asked, ending = [], []

    def is_up(self):
        asked.append(n_steps(runs_folder() / "toy"))
        return asked[-1] > 8

    class Ending(Watcher):
        def ended(self, run, error):
            ending.append(error)

    monkeypatch.setattr(Tracking, "is_prefect_up", is_up)
    config = toy.config(prompts, epsilon=0.2)
    with embedded_server() as api, temporary_settings({PREFECT_API_URL: api, PREFECT_API_REQUEST_TIMEOUT: 180}):
        with Tracking() as tracking, monkeypatch.context() as patch:
            patch.setattr(tracking, "mirror", Watcher)
            with patch.context() as broken, pytest.raises(ZeroDivisionError):
                broken.setattr(toy.Memory, "generate", lambda *_: 1 / 0)
                launch(Run(runs_folder() / "broken"), load_config(config, ["name=broken"]), tracking, Ending())
            result = launch(Run(runs_folder() / "toy"), load_config(config), tracking, Ending())
        flow_runs, tasks = {row["id"]: row for row in rows(api, "flow_runs")}, rows(api, "task_runs")
    assert 8 < asked[-1] < n_steps(result.path) and [type(error) for error in ending] == [ZeroDivisionError, type(None)]
    assert substance(result.path) == substance(run(config, "name=untracked").path)
    assert {row["name"]: row["state_type"] for row in flow_runs.values()} == {"broken": "FAILED", "toy": "COMPLETED"}
    assert [task["name"] for task in tasks if task["state_type"] == "FAILED"] == ["measure (phase 0, round 0)"]
    own = [task for task in tasks if flow_runs[task["flow_run_id"]]["name"] == "toy"]
    measures = sorted((task["start_time"], task["name"]) for task in own if task["name"].startswith("measure"))
    assert [name[-2] for _, name in measures] == list(map(str, range(len(Run.open("toy").history.rounds))))
    assert measures[0][0] < flow_runs[own[0]["flow_run_id"]]["start_time"] < measures[-1][0]


def test_a_quick_student_starts_no_workers(monkeypatch):
    monkeypatch.setattr("autotune.services.dask_cluster._local_cluster", lambda count: pytest.fail("it started"))
    assert run(automaton(epsilon=0.2), "workers.count=2").certified


def test_mlflow_keeps_one_run_and_one_point_a_phase_and_can_be_rebuilt():
    mirror = MlflowMirror()
    for traces in (37, 9999):  # the first budget ends in the middle of a phase
        mirror.sync(Run.open(run(automaton(method="autotune", epsilon=0.2), f"budget.traces={traces}").path))
        assert_mirrored("run")
    mirror.client.log_metric(mirror.find(Run.open("run")).info.run_id, "n_cot", 1, step=0)
    assert autotune.audit("run").failures[0]["file"] == "MLflow"
    MlflowMirror().sync(Run.open("run"), rebuild=True)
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
            wait_until(
                lambda: last_sync(Path(second.path)).get("head") == Run.open("toy").journal.steps[-1].folder.name
            )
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


def test_a_run_is_a_subflow_of_the_users_own_flow_and_prefect_sees_no_key(prompts, server):
    config = toy.config(prompts, epsilon=0.2, teacher=server.settings(), budget={"usd": 1})
    code = """
import json, sys
import autotune
from prefect import flow, get_client

@flow
def nightly():
    assert autotune.run(json.loads(sys.argv[1])).certified
    with get_client(sync_client=True) as client:
        runs, tasks = client.read_flow_runs(), client.read_task_runs()
    print(json.dumps([[run.model_dump(mode="json") for run in found] for found in (runs, tasks)]))

nightly()
"""
    done = subprocess.run([sys.executable, "-P", "-c", code, json.dumps(config)], capture_output=True, text=True)
    assert done.returncode == 0 and KEY not in done.stdout, done.stderr
    runs, tasks = json.loads(done.stdout)
    [ours] = [run for run in runs if run["name"] == "toy"]
    assert ours["parent_task_run_id"] and ours["state_type"] == "COMPLETED" and ours["parameters"] == {"job": "<Job>"}
    assert "query (phase 0, round 1)" in {task["name"] for task in tasks if task["flow_run_id"] == ours["id"]}


@pytest.mark.parametrize(
    "name",
    [
        "prefect.events.worker:EventsWorker.drain_all",
        "prefect.logging.handlers:APILogWorker.drain_all",
        "prefect.utilities.engine:emit_task_run_state_change_event",
        "prefect.runner._scheduled_run_poller:critical_service_loop",
        "prefect.server.database:provide_database_interface",
        "prefect.server.api.server:create_app",
        "mlflow.store.tracking.sqlalchemy_store:SqlAlchemyStore",
    ],
)
def test_each_undocumented_call_exists_and_is_made_in_one_place(name):
    assert callable(pkgutil.resolve_name(name))
    sources = [
        path for folder in ("autotune", "flows", "tasks", "storage", "cli") for path in (ROOT / folder).rglob("*.py")
    ]
    users = [path.name for path in sources if f"from {name.partition(':')[0]} import" in path.read_text()]
    assert users == ["private_api.py"]
