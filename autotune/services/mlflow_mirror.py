"""MLflow as a mirror of run folders. It holds nothing that cannot be written again from them."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from autotune import draws
from autotune.config import Config
from autotune.files import atomic, digest
from autotune.homes import home
from autotune.method.records import Configured
from autotune.results.result import from_record
from autotune.services.mlflow_contents import (
    Points,
    dataset_of,
    description_of,
    evaluation_metrics,
    outcome_of,
    parameters_of,
    points_of,
)
from autotune.services.private_api import create_mlflow_store
from autotune.storage import evaluations
from autotune.storage.run import Run

EXPERIMENT = "autotune"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for chat traces
UI_PORT = 5000
_RUN_ID, _REPLACED, _DESCRIPTION = "autotune.run_id", "autotune.replaced", "mlflow.note.content"  # tags


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def last_sync(path: Path) -> dict[str, str]:
    """What the mirror last wrote for this run: `url`, `run_id`, and the `head` that it reached."""
    try:
        return json.loads((path / "mlflow.json").read_text())
    except OSError, ValueError:
        return {}


def experiment_of(config: Config) -> str:
    usual = f"/Shared/{EXPERIMENT}" if tracking_uri().startswith("databricks") else EXPERIMENT  # a workspace path
    return config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or usual


@dataclass
class MlflowMirror:
    _known: dict[str, tuple[str, Points]] = field(default_factory=dict)  # MLflow's id and points, by our id

    _client: Any = None

    @property
    def client(self) -> Any:
        return self._client or self.connect()

    def connect(self) -> Any:
        # By default a call to a server that is down blocks for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        from mlflow import MlflowClient

        if "MLFLOW_TRACKING_URI" not in os.environ:
            create_store()
        self._client = MlflowClient(tracking_uri())
        return self._client

    def find(self, run: Run) -> Any:
        """MLflow's run for this one, if it has one."""
        return next(iter(self._search(run, _RUN_ID)), None)

    def _search(self, run: Run, tag: str, deleted: bool = False) -> list[Any]:
        from mlflow.entities import ViewType

        experiment = self.client.get_experiment_by_name(experiment_of(run.config))
        wanted = f"tags.`{tag}` = '{int(run.history.configured.run_id, 16):032x}'"
        view = ViewType.DELETED_ONLY if deleted else ViewType.ACTIVE_ONLY
        return self.client.search_runs([experiment.experiment_id], wanted, view) if experiment else []

    def read(self, mirrored: Any) -> list[tuple[tuple[str, int], float]]:
        histories = (self.client.get_metric_history(mirrored.info.run_id, name) for name in mirrored.data.metrics)
        return [((point.key, point.step), point.value) for history in histories for point in history]

    def sync(self, run: Run, rebuild: bool = False, status: str | None = None) -> str:
        """Bring MLflow up to date, and give its run's id. `status` is for a run that has not stopped."""
        with filelock.FileLock(run.path / "mlflow.lock"):
            run_id, points = run.refresh().history.configured.run_id, points_of(run)
            if run_id not in self._known:
                found = self.find(run)
                self._rescue_models(run)
                self._known[run_id] = (found.info.run_id, dict(self.read(found))) if found else (self._create(run), {})
            mirrored_id, logged = self._known.pop(run_id)  # put back only if every call succeeds
            if rebuild or (run.history.stop and not logged.items() <= points.items()):
                # A point cannot be replaced, as when a raised budget reopens a phase.
                self._retire(run, mirrored_id)
                mirrored_id, logged = self._create(run), {}
            new = {name: value for name, value in points.items() if name not in logged}
            self._log(run, mirrored_id, new, "FINISHED" if run.history.stop else status)
            self._log_evaluations(run, mirrored_id)
            self._known[run_id] = (mirrored_id, logged | new)
            return mirrored_id

    def _holds_files(self, mirrored_id: str) -> bool:
        """Besides the report, which is written again: a registered model's, or the user's own."""
        return any(file.path != "report.html" for file in self.client.list_artifacts(mirrored_id))

    def _retire(self, run: Run, mirrored_id: str) -> None:
        """`mlflow gc` removes the files of a deleted run, even those that a registered model points to."""
        if not self._holds_files(mirrored_id):
            self.client.delete_run(mirrored_id)
            return
        self.client.set_tag(mirrored_id, _REPLACED, run.history.configured.run_id)
        self.client.delete_tag(mirrored_id, _RUN_ID)
        self.client.update_run(mirrored_id, name=f"{run.config.name} (replaced; kept for its files)")

    def _rescue_models(self, run: Run) -> None:
        """Version 0.1 deleted such runs."""
        for deleted in self._search(run, _RUN_ID, deleted=True):
            if self.client.search_model_versions(f"run_id = '{deleted.info.run_id}'"):
                self.client.restore_run(deleted.info.run_id)
                self._retire(run, deleted.info.run_id)

    def _create(self, run: Run) -> str:
        name = experiment_of(run.config)
        with filelock.FileLock(home() / "mlflow.lock"):
            experiment = self.client.get_experiment_by_name(name)
            location = None if "MLFLOW_TRACKING_URI" in os.environ else (home() / "mlartifacts").as_uri()
            experiment_id = (
                experiment.experiment_id if experiment else self.client.create_experiment(name, location, _KIND)
            )
        if experiment and experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment_id)
        for key in _KIND.keys() - experiment.tags.keys() if experiment else ():
            self.client.set_experiment_tag(experiment_id, key, _KIND[key])
        started, tags = int(run.journal.steps[0].finished_at * 1000), {_RUN_ID: run.history.configured.run_id}
        return self.client.create_run(experiment_id, started, tags, run.config.name).info.run_id

    def _log_evaluations(self, run: Run, mirrored_id: str) -> None:
        """Each is a child run, so that its `error` is not mixed with the phases'."""
        from mlflow.entities import Metric, Param

        if not (saved := dict(evaluations.saved(run.path))):
            return
        logged = {
            child.data.tags.get("autotune.evaluation"): child for child in self._search(run, "autotune.evaluates")
        }
        experiment_id, now = self.client.get_run(mirrored_id).info.experiment_id, int(time.time() * 1000)
        for key, evaluation in saved.items():
            if child := logged.get(key):
                if child.data.tags.get("mlflow.parentRunId") != mirrored_id:
                    self.client.set_tag(child.info.run_id, "mlflow.parentRunId", mirrored_id)
                continue
            tags = {"mlflow.parentRunId": mirrored_id, "autotune.evaluates": run.history.configured.run_id}
            child_id = self.client.create_run(experiment_id, now, tags, f"evaluate {evaluation['file']}").info.run_id
            metrics = [Metric(name, value, now, 0) for name, value in evaluation_metrics(evaluation).items()]
            self.client.log_batch(
                child_id, metrics, [Param(name, str(evaluation[name])) for name in ("file", "digest", "model")]
            )
            self.client.set_terminated(child_id)
            self.client.set_tag(child_id, "autotune.evaluation", key)

    def _log(self, run: Run, mirrored_id: str, points: Points, status: str | None) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

        history, head, result = run.history, run.journal.steps[-1], from_record(run)
        configured = history.records[0]
        assert isinstance(configured, Configured)
        first, now = parameters_of(configured), parameters_of(history.configured)
        mirrored = self.client.get_run(mirrored_id)
        # MLflow's parameters cannot change, so later values are tags.
        tags = {
            f"config.{k}": now.get(k, "unset")
            for k in first | now
            if first.get(k) != now.get(k) or f"config.{k}" in mirrored.data.tags
        }
        tags |= {f"version.{package}": version for package, version in json.loads(history.configured.versions).items()}
        tags |= {f"revision.{part}": revision for part, revision in json.loads(history.configured.identities).items()}
        tags |= {
            "autotune.head": f"{head.folder.name} {head.digest}",
            "outcome": outcome_of(result),
            "stop_reason": history.stop.reason if history.stop else "",
        }
        if run.editions and history.edition.digest not in [
            one.dataset.digest for one in mirrored.inputs.dataset_inputs
        ]:
            context = InputTag("mlflow.data.context", "training")
            self.client.log_inputs(mirrored_id, [DatasetInput(Dataset(**dataset_of(run)), [context])])
        tags |= {"prompts_digest": history.edition.digest} if run.editions else {}
        written = mirrored.data.tags.get(_DESCRIPTION, "")
        if mirrored.data.tags.get("autotune.description", _digest_of("")) == _digest_of(
            written
        ):  # nobody has edited it
            tags |= {_DESCRIPTION: (text := description_of(run, result)), "autotune.description": _digest_of(text)}
        if (report := run.path / "report.html").exists() and mirrored.data.tags.get("autotune.report") != digest(
            report
        ):
            self.client.log_artifact(mirrored_id, str(report))
            tags["autotune.report"] = digest(report)
        self.client.log_batch(
            mirrored_id,
            [Metric(name, value, int(head.finished_at * 1000), step) for (name, step), value in points.items()],
            [Param(key, value) for key, value in first.items() if key not in mirrored.data.params],
            [RunTag(key, value) for key, value in tags.items() if mirrored.data.tags.get(key) != value],
        )
        if status and status != mirrored.info.status:
            (self.client.update_run if status == "RUNNING" else self.client.set_terminated)(mirrored_id, status)
        scheme, _, rest = tracking_uri().partition("://")
        site = f"{scheme}://{rest.rpartition('@')[2]}" if scheme.startswith("http") else f"http://127.0.0.1:{UI_PORT}"
        url = f"{site.rstrip('/')}/#/experiments/{mirrored.info.experiment_id}/runs/{mirrored_id}"
        with atomic(run.path / "mlflow.json") as temporary:
            temporary.write_text(json.dumps({"url": url, "run_id": mirrored_id, "head": head.folder.name}))


def _digest_of(text: str) -> str:
    return f"{draws.key(text):016x}"


def create_store() -> None:
    """Made aside and renamed, since a migration that is killed or raced leaves the store unusable."""
    home().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home() / "mlflow.lock"):
        if not (home() / "mlflow.db").exists():
            with atomic(home() / "mlflow.db") as temporary:
                create_mlflow_store(temporary, home() / "mlartifacts")
