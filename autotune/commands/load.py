"""A finished run's model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.errors import InputError
from autotune.method.certificate import served
from autotune.method.history import Certificate
from autotune.predictor import Prediction, Predictor
from autotune.prompts.sheet import Sheet
from autotune.results.result import Result, result_of
from autotune.storage.run import Run
from autotune.types import Input, Progress, silent


@dataclass
class Tuned:
    run: Run

    @cached_property
    def result(self) -> Result:
        return result_of(self.run)

    @property
    def certificate(self) -> Certificate:
        if (serving := served(self.run.history)) is None:
            raise InputError(f"The run has no finished model yet. Let it finish: autotune resume {self.run.path}")
        return serving

    @cached_property
    def predictor(self) -> Predictor:
        run, members = self.run, self.certificate.look.members
        config = run.config.model_copy(
            update={"epsilon": run.history.first_config.epsilon}
        )  # which fixed the vote's size
        return Predictor(
            config, run.components.identities, members, {model: run.model_folder(model) for model in members}
        )

    def predict(
        self,
        prompts: Sequence[Input] | Path,
        sample: bool = False,
        seed: int | None = None,
        progress: Progress = silent,
    ) -> list[Prediction]:
        """Answer as the certified model does. With `sample`, give one draw from the mixture of its members instead."""
        if isinstance(prompts, str):
            raise InputError("predict takes a list of prompts, or the pathlib.Path of a file of them.")
        return self.predictor.predict(
            self._read(prompts) if isinstance(prompts, Path) else list(prompts), sample, seed, progress
        )

    def _read(self, path: Path) -> list[Input]:
        """The column is the run's own if the file has it, and otherwise a usual one."""
        files = self.run.config.prompts
        sheet = Sheet(path, prompt=files.prompt if files else None)
        if not sheet.has_named("prompt"):
            sheet.named.clear()
        return sheet.inputs()


def load(run: str | Path) -> Tuned:
    """A run by its name or its folder."""
    return Tuned(Run.open(run))
