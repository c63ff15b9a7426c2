"""The code of an exported MLflow model. MLflow stores this file, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow

from autotune.predictor import Predictor


class AutoTuneModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self.predictor = Predictor.load(Path(context.artifacts["predictor"]))

    def predict(self, context: Any, model_input: list[str], params: Any = None) -> list[str]:
        """One answer a prompt; the empty string where the model states none."""
        return [prediction["answer"] or "" for prediction in self.predictor.predict(model_input)]


mlflow.models.set_model(AutoTuneModel())
