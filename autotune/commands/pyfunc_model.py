"""The code of an exported MLflow model. MLflow stores this file, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow

from autotune.predictor import Predictor
from autotune.types import Input


class AutoTuneModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self.predictor = Predictor.load(Path(context.artifacts["predictor"]))

    def predict(self, context: Any, model_input: list[Any], params: Any = None) -> list[dict[str, Any]]:
        """A row for each prompt. Its answer is the empty string where the model states none."""
        predictions = self.predictor.predict(list(map(_input_of, model_input)))
        return [{"answer": row["answer"] or "", "confident": row["confident"]} for row in predictions]


def _input_of(prompt: Any) -> Input:
    """A text, a chat's list of turns, or {"messages": turns} with any "tools"."""
    if isinstance(prompt, str):
        return prompt
    turns, tools = (prompt.get("messages"), prompt.get("tools")) if isinstance(prompt, dict) else (prompt, None)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        raise ValueError(f'A prompt is a text, a list of turns or {{"messages": turns}}, and not {prompt!r:.80}.')
    if tools:
        return [turns[0] | {"tools": tools}, *turns[1:]]
    return turns[0]["content"] if len(turns) == 1 else turns  # as a run reads a chat of one turn


mlflow.models.set_model(AutoTuneModel())
