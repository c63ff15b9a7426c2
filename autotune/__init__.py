"""AutoTune: buy reasoning traces only where the student fails, and stop at a certified error.

    result = autotune.run("autotune.toml")
    autotune.load(result.name).predict(["..."])

The functions are imported on first use, so that a student imports without Prefect, MLflow or polars.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from autotune.errors import AutoTuneError, InputError

# These libraries read their settings when they are imported. No telemetry leaves the machine.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    HF_HUB_DISABLE_TELEMETRY="1",
)
# A huge timeout is a common way to say "none", and the Hub's client overflows on one of more than 24 days.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 24 * 3600))

if TYPE_CHECKING:  # for editors
    from autotune.auditing.audit import audit
    from autotune.commands.compare import compare
    from autotune.commands.evaluate import evaluate
    from autotune.commands.export import export
    from autotune.commands.grade import grade
    from autotune.commands.launch import resume, run
    from autotune.commands.load import load, status
    from autotune.commands.plan import plan
    from autotune.commands.report import report

_MODULES = {
    "run": "autotune.commands.launch",
    "resume": "autotune.commands.launch",
    "compare": "autotune.commands.compare",
    "plan": "autotune.commands.plan",
    "load": "autotune.commands.load",
    "status": "autotune.commands.load",
    "report": "autotune.commands.report",
    "evaluate": "autotune.commands.evaluate",
    "export": "autotune.commands.export",
    "grade": "autotune.commands.grade",
    "audit": "autotune.auditing.audit",
}
__all__ = [
    "AutoTuneError",
    "InputError",
    "audit",
    "compare",
    "evaluate",
    "export",
    "grade",
    "load",
    "plan",
    "report",
    "resume",
    "run",
    "status",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
