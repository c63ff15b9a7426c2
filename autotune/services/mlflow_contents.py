"""What MLflow shows of a run: its metrics, parameters and description."""

import json
import re
from typing import Any

from autotune import draws
from autotune.config.loading import flatten
from autotune.method.history import Certificate, History
from autotune.method.records import Configured, Look, Plan, Scored, Stop
from autotune.method.thresholds import certified_share
from autotune.results import summary
from autotune.results.result import COUNTS, DOLLARS, Result, phases_of
from autotune.storage.run import Run

Points = dict[tuple[str, int], float]  # by metric and phase

# MLflow lists each metric's last value, by name. These come first, and are the run's totals so far.
HEADLINES = {
    "Certified": "certified",
    "Confident share": "confident_share",
    "Error bound": "error_bound",
    "Spent in dollars": "total_usd",
    "Student rollouts": "total_n_student",
    "Teacher traces": "total_n_cot",
}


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
    looks, j, so_far = iter(history.certificates), 0, History()
    for record in history.records:
        so_far.add(record)
        if isinstance(record, Plan | Look) and record.phase is not None:
            j = record.phase
        if isinstance(record, Scored) and j < len(phases):
            own = next(looks)
            points |= _look_points(own, own.bound <= own.look.epsilon, j)
        if isinstance(record, Stop) and j < len(phases):  # the last word is the served model's
            points |= _look_points(history.certificates[record.look], record.reason == "certified", j)
            points |= _share_points(so_far, j)
    headline_of = {name: headline for headline, name in HEADLINES.items()}
    return points | {(headline_of[name], j): value for (name, j), value in points.items() if name in headline_of}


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


def _share_points(history: History, phase: int) -> Points:
    """With no certified share it is 0, or MLflow would go on showing an earlier one."""
    if not (share := certified_share(history)):
        return {("confident_share", phase): 0.0}
    values = {
        "confident_share": share.share,
        "confident_error": share.error,
        "confident_error_bound": share.error_bound,
        "confidence_threshold": share.threshold,
    }
    return {(name, phase): value for name, value in values.items()}


def parameters_of(record: Configured) -> dict[str, str]:
    return {key_of(key): str(value)[:6000] for key, value in flatten(json.loads(record.config)).items()}


def key_of(text: str) -> str:
    """MLflow takes few characters in a key, and nothing that could pass for a path."""
    key = re.sub(r"[^\w .-]|(?<=\.)\.|^\.", "_", text)[:230]
    return key if key == text else f"{key}_{draws.key(text) >> 48:04x}"  # C# is not C+


def outcome_of(result: Result) -> str:
    """For a tag, which a run's page shows at the top. MLflow's own status says only that it finished."""
    if not result.stop_reason:
        return "Unfinished"
    return "Certified" if result.certified else "Not certified"


def description_of(run: Run, result: Result) -> str:
    """In Markdown. What comes from the user's files is set as code, and so stays text."""
    headline = summary.verdict(result) if run.history.stop else "This run has not finished."
    rows = [*summary.outlook(result), *summary.setting(run), *summary.costs(result)]
    lines = [f"- {name}: `{' '.join(text.replace('`', '').split())[:300]}`" for name, text in rows]
    return "\n".join([f"**{headline}**", "", *lines])


def dataset_of(run: Run) -> dict[str, str]:
    """The fields of MLflow's `Dataset`."""
    config, edition = run.config, run.history.edition
    return {
        "name": config.prompts.path.name if config.prompts else str(config.problem and config.problem.name),
        "digest": edition.digest,
        "source_type": "local" if config.prompts else "code",
        "source": json.dumps({"uri": str(config.prompts.path)} if config.prompts else {"tags": {}}),
        "profile": json.dumps({"num_rows": edition.n_prompts}),
    }


def evaluation_metrics(evaluation: dict[str, Any]) -> dict[str, float]:
    """Each group's error is under `by/`."""
    names = ("error", "error_lower", "error_bound", "untrained_error", "n", "n_wrong")
    metrics = {name: evaluation[name] for name in names}
    parts = [part for part in ("trained_on", "confident", "unsure") if part in evaluation]  # 0.2.0 saved only the first
    metrics |= {f"{part}/{name}": evaluation[part][name] for part in parts for name in ("n", "error")}
    metrics |= {f"by/{key_of(value) or 'empty'}": score["error"] for value, score in [*evaluation["by"].items()][:200]}
    return {name: float(value) for name, value in metrics.items() if value is not None}
