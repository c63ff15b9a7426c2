"""A finished run's model."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from autotune.config.given_rows import is_table, write_rows
from autotune.errors import InputError
from autotune.method.certificate import served
from autotune.method.history import Certificate
from autotune.predictor import Prediction, Predictor
from autotune.prompts.layout import Layout
from autotune.prompts.sheet import Sheet
from autotune.prompts.template import placeholders
from autotune.results.result import Damaged, Result, home_status, result_of
from autotune.storage.run import Run
from autotune.types import Input, Progress, silent


@dataclass(repr=False)
class Tuned:
    run: Run

    def __repr__(self) -> str:
        return f"autotune.load({str(self.run.path)!r})"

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
        self, prompts: Any, sample: bool = False, seed: int | None = None, progress: Progress = silent
    ) -> list[Prediction]:
        """Answer as the certified model does. With `sample`, give one draw from the mixture of its members instead.

        `prompts` is a list of texts or chats, or rows: the `Path` of a file, a frame, a data set or a list of dicts.
        """
        return self.predictor.predict(self._inputs(prompts), sample, seed, progress)

    def _inputs(self, prompts: Any) -> list[Input]:
        if isinstance(prompts, Path):
            return self._read(prompts)
        if isinstance(prompts, str | Mapping):
            raise InputError("predict takes a list of prompts, a frame, or the pathlib.Path of a file.")
        if not is_table(prompts):
            prompts = list(prompts)
            if all(isinstance(prompt, str | list) for prompt in prompts):
                return prompts
            if not all(isinstance(row, Mapping) and "role" not in row for row in prompts):
                raise InputError(
                    "Each prompt is a text, a chat (a list of turns, inside the list of prompts) or a row."
                )
        with tempfile.TemporaryDirectory() as folder:
            return self._read(write_rows(prompts, Path(folder)))

    def _read(self, path: Path) -> list[Input]:
        """As the run read its own file; but a file with none of those columns has whole prompts, by a usual name."""
        files, like = self.run.config.prompts, Layout.recorded(self.run.history.edition.layout)
        sheet = Sheet(path, files, like=like if files else None, usual_part=None)
        named = [files.prompt or "", *placeholders(files.template or "")] if files else []
        if any(named) and not any(map(sheet.cells.named, named)):
            sheet = Sheet(path, like=Layout(is_format_1=like.is_format_1), usual_part=None)
        return sheet.inputs()


def load(run: str | Path) -> Tuned:
    """A run by its name or its folder."""
    return Tuned(Run.open(run))


@overload
def status(run: str | Path) -> Result: ...
@overload
def status(run: None = None) -> list[Result | Damaged]: ...
def status(run: str | Path | None = None) -> Result | list[Result | Damaged]:
    """How a run stands; with none named, how each of the home's does."""
    return home_status() if run is None else load(run).result
