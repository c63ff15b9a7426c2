"""Which traces a round trains on. An example is `fresh` if the model that training starts from has not seen it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from autotune.protocols import Verifier
from autotune.sources.trace_set import TraceSet
from autotune.storage import tables
from autotune.types import Example, Prompt, as_messages

BARE_ANSWER = "{prompt}\nAnswer only."


@dataclass(frozen=True)
class TrainingSet:
    table: pl.DataFrame  # empty if training would only repeat itself
    trace_set: TraceSet
    base_folder: Callable[[], Path | None]  # of the model to start from; checking its files takes time
    answers: Callable[[], list[Example]]  # the second task; reading its prompts does too

    def as_examples(self) -> list[Example]:
        inputs, traces_of = self.trace_set.inputs, self.trace_set.traces_of
        return [Example(inputs[key], traces_of(key), weight, fresh) for key, weight, fresh in self.table.iter_rows()]


def bare_answer(prompt: Prompt, verifier: Verifier) -> Example:
    """The prompt is worded apart, so that the student still reasons when it is asked plainly."""
    return Example(as_messages(prompt.input, BARE_ANSWER), (verifier.statement(prompt.answer or ""),))


def every_trace(keys: Sequence[int], seen: Collection[int], train_more: bool) -> pl.DataFrame:
    """For a model that grows: all of the run's traces, provided that one is new or more training was planned."""
    examples = _table(dict.fromkeys(keys, 1), seen)
    return examples if train_more or examples["fresh"].any() else examples.clear()


def phase_sample(
    selections: Sequence[pl.DataFrame], trace_set: TraceSet, seen: Collection[int], train_more: bool
) -> pl.DataFrame:
    """For a weak learner: what its phase's rounds have selected, if the last added to it or more training was planned.

    A prompt weighs as much as the number of times that it was drawn.
    """
    drawn = pl.concat(selections).unique("id", keep="first", maintain_order=True)["key"]
    weights = Counter(key for key in drawn if trace_set.traces_of(key))
    examples = _table(weights, seen)
    return examples if train_more or any(key in weights for key in selections[-1]["key"]) else examples.clear()


def _table(weights: Mapping[int, int], seen: Collection[int]) -> pl.DataFrame:
    fresh = [key not in seen for key in weights]
    return tables.table("examples", key=list(weights), weight=list(weights.values()), fresh=fresh)
