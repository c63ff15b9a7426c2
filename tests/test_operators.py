"""What Prefect and MLflow show, and what happens when they are shared or go away."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import toy
from helpers import COMMAND, free_port, run
from prefect.settings import PREFECT_API_URL, temporary_settings

import autotune
from autotune.commands import schedule
from autotune.errors import RunWarning
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.services.prefect_server import embedded_server, wait_for_answer
from autotune.services.watcher import Watcher
from autotune.storage.run import Run


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", str(tmp_path_factory.mktemp("shared")))
        with embedded_server() as url:
            wait_for_answer(url)
            yield url


class Line:
    """Passes connections on to a server until it is cut."""

    def __init__(self, url):
        self.listener, self.target = socket.create_server(("127.0.0.1", 0)), urlsplit(url)
        self.url, self.sockets = f"http://127.0.0.1:{self.listener.getsockname()[1]}/api", [self.listener]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection((self.target.hostname, self.target.port))
                self.sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.copy, args=pair, daemon=True).start()

    def copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def cut(self):
        for one in self.sockets:
            with suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


def test_prefect_shows_the_verdict_and_the_log_even_behind_a_proxy(api, prompts):
    settings = {"PREFECT_API_URL": api, "http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    config = toy.write_toml("c.toml", toy.config(prompts, name="shown", budget={"traces": 5}))
    done = subprocess.run([*COMMAND, "run", config], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and "Prefect cannot" not in done.stderr, done.stderr
    [flow_run] = httpx.post(f"{api}/flow_runs/filter", json={"flow_runs": {"name": {"any_": ["shown"]}}}).json()
    assert (flow_run["state_type"], flow_run["state_name"]) == ("COMPLETED", "Not certified")
    assert "budget.traces is spent" in flow_run["state"]["message"]
    logs = httpx.post(f"{api}/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}}).json()
    assert "before training: error 100%" in [log["message"] for log in logs]


def test_a_run_goes_on_through_a_prefect_outage_and_starts_during_one(api, prompts):
    line = Line(api)

    class Outage(Watcher):
        def began(self, run, step):
            if step == "train":
                line.cut()

    expected = run(toy.config(prompts), "name=undisturbed")
    for name in ("toy", "later"):
        with temporary_settings({PREFECT_API_URL: line.url}), pytest.warns(RunWarning, match="Prefect cannot be"):
            assert autotune.run(toy.config(prompts, name=name), watcher=Outage()).phases == expected.phases


def test_two_projects_with_one_name_keep_their_own_schedules(api, prompts, monkeypatch, tmp_path):
    async def serve_nothing(self):
        pass

    monkeypatch.setattr("prefect.runner.Runner.start", serve_nothing)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    config = toy.write_toml(Path("autotune.toml"), toy.config(prompts, name=None))
    with temporary_settings({PREFECT_API_URL: api}):
        for home, every in (("a", 3600), ("b", 7200), ("b", 9000)):
            os.environ["AUTOTUNE_HOME"] = str(tmp_path / home)
            schedule.schedule(config, [], None, every, "UTC", lambda _: None)
        assert [(row["name"], row["when"]) for row in schedule.schedules()] == [("autotune", "every 9000 s")]
        schedule.remove("autotune")
    [left] = httpx.post(f"{api}/deployments/filter", json={}).json()
    assert (left["name"], left["parameters"]["home"]) == ("autotune", str(tmp_path / "a"))


def test_mlflow_shows_the_outcome_and_never_deletes_a_registered_models_files(paid, monkeypatch):
    config = paid | {"experiment": "team/reasoning", "epsilon": 0.2}
    config["teacher"]["extra"] = {"schema": {"$defs": "x"}}
    run(config, "budget.traces=5")
    mirror = MlflowMirror()
    for i in range(101):
        mirror.client.create_registered_model(f"m{i:03}")
    assert autotune.export("toy", pyfunc="model", register="m100")["registered"] == "models:/m100/1"
    holder = mirror.client.get_model_version("m100", 1).run_id
    result = run(config)
    mirrored = mirror.client.get_run(mirror.sync(Run.open("toy"), rebuild=True))
    assert mirror.client.get_run(holder).info.lifecycle_stage == "active" and autotune.audit("toy").passed
    assert mirror.client.get_experiment(mirrored.info.experiment_id).name == "team/reasoning"
    assert (mirrored.data.metrics["Teacher traces"], mirrored.data.metrics["Certified"]) == (result.n_cot, 1)
    assert mirrored.data.tags["mlflow.note.content"].startswith("**Certified")
    assert mirrored.data.tags["outcome"] == "Certified"
    assert [one.dataset.digest for one in mirrored.inputs.dataset_inputs] == [result.prompts_digest]

    mirror.client.set_tag(holder, "autotune.run_id", Run.open("toy").history.configured.run_id)
    mirror.client.delete_run(holder)  # as version 0.1 did
    MlflowMirror().sync(Run.open("toy"))
    assert mirror.client.get_run(holder).info.lifecycle_stage == "active"


def test_a_pyfunc_model_takes_chats_and_loads_where_autotune_is_not_installed(prompts):
    run(toy.config(prompts, epsilon=0.2))
    autotune.export("toy", pyfunc="model")
    assert "autotune" not in Path("model/requirements.txt").read_text()
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "kind 1"}]
    code = (
        "import json, sys, mlflow; model = mlflow.pyfunc.load_model('model'); "
        "print([model.predict([prompt])[0]['answer'] for prompt in json.loads(sys.argv[1])])"
    )
    libraries = [path for path in {*sys.path, sysconfig.get_path("purelib")} if path.endswith("site-packages")]
    inputs = json.dumps(["kind 1", chat, {"messages": chat}])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}  # -S leaves out the editable install
    done = subprocess.run([sys.executable, "-SPc", code, inputs], env=environment, capture_output=True, text=True)
    assert done.stdout == "['7', '7', '7']\n", done.stderr
