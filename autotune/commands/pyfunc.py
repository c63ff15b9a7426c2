"""A run's model as an MLflow model that carries its own code."""

import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import autotune
from autotune.commands.load import Tuned
from autotune.config import students
from autotune.config.user_objects import OBJECTS
from autotune.errors import InputError
from autotune.services.mlflow_mirror import MlflowMirror

# What `autotune.predictor` imports. AutoTune itself is not on PyPI, so its source goes into the model.
_REQUIRED = ("mlflow", "numpy", "scipy", "pydantic")
_REQUIRED_BY_NETWORKS = ("torch", "transformers", "tokenizers", "safetensors", "peft", "jinja2")


def save_pyfunc(tuned: Tuned, card: str, folder: Path) -> None:
    """Its parts are put together beside `folder`."""
    import mlflow

    config, source = tuned.run.config, folder.with_name("autotune")
    shutil.copytree(Path(autotune.__file__).parent, source, ignore=shutil.ignore_patterns("__pycache__"))
    tuned.predictor.save(saved := folder.with_name("predictor"))
    (saved / "README.md").write_text(card, encoding="utf-8")
    names = _REQUIRED + _REQUIRED_BY_NETWORKS if isinstance(config.student, students.NeuralConfig) else _REQUIRED
    mlflow.pyfunc.save_model(
        str(folder),
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        artifacts={"predictor": str(saved)},
        code_paths=list(map(str, [source, *_own_code(tuned)])),
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in names],
    )


def _own_code(tuned: Tuned) -> list[Path]:
    config = tuned.run.config
    if not isinstance(config.student, students.PythonConfig):
        return []
    if config.student.class_.startswith(f"{OBJECTS}:"):
        raise InputError("An MLflow model carries its student's module, and this run's was given as an object.")
    module = config.folder / config.student.class_.replace(":", ".").partition(".")[0]
    return [path for path in (module, module.with_suffix(".py")) if path.exists()]


def register_pyfunc(tuned: Tuned, folder: Path, name: str) -> str:
    from mlflow.exceptions import MlflowException

    mirror = MlflowMirror()
    client, run_id = mirror.client, mirror.sync(tuned.run)
    client.log_artifacts(run_id, str(folder), place := f"model-{tuned.certificate.look.number}")
    with suppress(MlflowException):  # it exists already; any other fault shows at the next call
        client.create_registered_model(name)
    uri = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    return f"models:/{name}/{client.create_model_version(name, uri, run_id).version}"
