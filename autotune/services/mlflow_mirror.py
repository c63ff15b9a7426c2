"""MLflow as a mirror of run folders. It holds nothing that cannot be written again from them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from autotune.config.loading import flatten
from autotune.files import atomic, digest
from autotune.homes import home
from autotune.method.history import Certificate
from autotune.method.records import Configured, Look, Plan, Scored, Stop
from autotune.results.result import COUNTS, DOLLARS, phases_of
from autotune.services.private_api import create_mlflow_store
from autotune.storage.run import Run

EXPERIMENT = "autotune"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for chat traces
UI_PORT = 5000
Points = dict[tuple[str, int], float]  # by metric and phase


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def last_sync(path: Path) -> dict[str, str]:
    """What the mirror last wrote for this run: `url`, `run_id`, and the `head` that it reached."""
    try:
        return json.loads((path / "mlflow.json").read_text())
    except (OSError, ValueError):
        return {}


def points_of(run: Run) -> Points:
    """A phase is mirrored once it is over, so that it has one point."""
    phases = phases_of(run.history)[: None if run.history.stop else -1]
    points: Points = {}
    totals = dict.fromkeys((*COUNTS, *DOLLARS, "n_comp"), 0.0)
    for j, phase in enumerate(phases):
        totals = {name: total + phase[name] for name, total in totals.items()}
        values = phase | {f"total_{name}": total for name, total in totals.items()}
        points |= {(name, j): float(value) for name, value in values.items() if name != "phase" and value is not None}
    history = run.history
    looks, j = iter(history.certificates), 0
    for record in history.records:
        if isinstance(record, Plan | Look) and record.phase is not None:
            j = record.phase
        if isinstance(record, Scored) and j < len(phases):
            own = next(looks)
            points |= _look_points(own, own.bound <= own.look.epsilon, j)
        if isinstance(record, Stop) and j < len(phases):  # the last word is the served model's
            points |= _look_points(history.certificates[record.look], record.reason == "certified", j)
    return points


def _look_points(certificate: Certificate, certified: bool, phase: int) -> Points:
    look, scored = certificate.look, certificate.scored
    values = {
        "error_bound": scored.error_bound,
        "n_wrong": scored.n_wrong,
        "n_holdout": look.n_holdout,
        "look_delta": look.look_delta,
        "certified": certified,
    }
    return {(name, phase): float(value) for name, value in values.items()}


def parameters_of(record: Configured) -> dict[str, str]:
    return {key: str(value)[:6000] for key, value in flatten(json.loads(record.config)).items()}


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
        experiment = self.client.get_experiment_by_name(EXPERIMENT)
        wanted = f"tags.`autotune.run_id` = '{int(run.history.configured.run_id, 16):032x}'"
        return experiment and next(iter(self.client.search_runs([experiment.experiment_id], wanted)), None)

    def read(self, mirrored: Any) -> list[tuple[tuple[str, int], float]]:
        histories = (self.client.get_metric_history(mirrored.info.run_id, name) for name in mirrored.data.metrics)
        return [((point.key, point.step), point.value) for history in histories for point in history]

    def sync(self, run: Run, rebuild: bool = False, status: str | None = None) -> str:
        """Bring MLflow up to date, and give its run's id. `status` is for a run that has not stopped."""
        with filelock.FileLock(run.path / "mlflow.lock"):
            run_id, points = run.refresh().history.configured.run_id, points_of(run)
            if run_id not in self._known:
                found = self.find(run)
                self._known[run_id] = (found.info.run_id, dict(self.read(found))) if found else (self._create(run), {})
            mirrored_id, logged = self._known.pop(run_id)  # put back only if every call succeeds
            if rebuild or (run.history.stop and not logged.items() <= points.items()):
                # A point cannot be replaced, as when a raised budget reopens a phase.
                self.client.delete_run(mirrored_id)
                mirrored_id, logged = self._create(run), {}
            new = {name: value for name, value in points.items() if name not in logged}
            self._log(run, mirrored_id, new, "FINISHED" if run.history.stop else status)
            self._known[run_id] = (mirrored_id, logged | new)
            return mirrored_id

    def _create(self, run: Run) -> str:
        with filelock.FileLock(home() / "mlflow.lock"):
            experiment = self.client.get_experiment_by_name(EXPERIMENT)
            location = None if "MLFLOW_TRACKING_URI" in os.environ else (home() / "mlartifacts").as_uri()
            experiment_id = (
                experiment.experiment_id if experiment else self.client.create_experiment(EXPERIMENT, location, _KIND)
            )
        if experiment and experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment_id)
        started, tags = int(run.journal.steps[0].finished_at * 1000), {"autotune.run_id": run.history.configured.run_id}
        return self.client.create_run(experiment_id, started, tags, run.config.name).info.run_id

    def _log(self, run: Run, mirrored_id: str, points: Points, status: str | None) -> None:
        from mlflow.entities import Metric, Param, RunTag

        history, head = run.history, run.journal.steps[-1]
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
            "stop_reason": history.stop.reason if history.stop else "",
        }
        tags |= {"prompts_digest": history.edition.digest} if run.editions else {}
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


def create_store() -> None:
    """Made aside and renamed, since a migration that is killed or raced leaves the store unusable."""
    home().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home() / "mlflow.lock"):
        if not (home() / "mlflow.db").exists():
            with atomic(home() / "mlflow.db") as temporary:
                create_mlflow_store(temporary, home() / "mlartifacts")
