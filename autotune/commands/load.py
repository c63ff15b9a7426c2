"""A finished run's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, overload

from autotune.config.given_rows import as_file, is_table
from autotune.errors import InputError
from autotune.method.certificate import served
from autotune.method.history import Certificate
from autotune.method.thresholds import certified_share
from autotune.predictor import Prediction, Predictor
from autotune.prompts.formats.rows import fold
from autotune.prompts.layout import Layout
from autotune.prompts.sheet import Sheet, sheet_like
from autotune.results.home import Damaged, home_status
from autotune.results.result import Result, result_of
from autotune.storage.run import Run
from autotune.types import Progress, silent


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
        first_epsilon = run.history.first_config.epsilon  # which fixed the vote's size
        config = run.config.model_copy(update={"epsilon": first_epsilon})
        folders, share = {model: run.model_folder(model) for model in members}, certified_share(run.history)
        return Predictor(config, run.components.identities, members, folders, share.threshold if share else None)

    def predict(
        self, prompts: Any, sample: bool = False, seed: int | None = None, progress: Progress = silent
    ) -> list[dict[str, Any]]:
        """Answer as the certified model does. With `sample`, give one draw from the mixture of its members instead.

        `prompts` is a list of texts or chats, or rows: the `Path` of a file, a frame, a data set or a list of dicts.
        Each answer has `prompt`, `answer`, `response` and `confident`, and its row's columns.
        """
        if isinstance(prompts, str | Mapping):
            raise InputError("predict takes a list of prompts, a frame, or the pathlib.Path of a file.")
        if not isinstance(prompts, Path) and not is_table(prompts):
            prompts = list(prompts)
            if all(isinstance(prompt, str | list) for prompt in prompts):
                return list(map(dict, self.predictor.predict(prompts, sample, seed, progress)))
            if not all(isinstance(row, Mapping) and "role" not in row for row in prompts):
                raise InputError(
                    "Each prompt is a text, a chat (a list of turns, inside the list of prompts) or a row."
                )
        with as_file(prompts) as path:
            sheet = self.sheet(path)
        if sheet.cells.n_blank and not isinstance(prompts, Path):  # the answers would not line up with the rows
            raise InputError(f"{sheet.cells.n_blank:,} of the rows are empty. Fill them in, or drop them.")
        return with_columns(sheet, self.predictor.predict(sheet.inputs(), sample, seed, progress))

    def sheet(self, path: Path) -> Sheet:
        return sheet_like(path, self.run.config, Layout.recorded(self.run.history.edition.layout))


def with_columns(sheet: Sheet, predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """The file's answer, or None, becomes `gold`. Any other column whose name is taken gets `input_` before it."""
    columns, gold = sheet.cells.columns, sheet.gold_column()
    names = {
        name: f"input_{name}" if fold(name) in ("prompt", "answer", "response", "confident", "gold") else name
        for name in columns
    }
    names |= {gold: "gold"} if gold and names.get(gold) != gold else {}
    pairs = [*names.items(), *([(gold, "gold")] if gold and names[gold] == gold else [])]
    cells = (zip(*(page.values(name) for name, _ in pairs), strict=True) for page in sheet.cells.pages)
    rows = []
    for values, prediction in zip(chain.from_iterable(cells), predictions, strict=True):
        own = {new: value for (_, new), value in zip(pairs, values, strict=True)}
        rows.append({**own, "gold": own.get("gold"), **prediction})
    if all(row.get("input_prompt") == row["prompt"] for row in rows):
        rows = [{name: value for name, value in row.items() if name != "input_prompt"} for row in rows]
    return rows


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
