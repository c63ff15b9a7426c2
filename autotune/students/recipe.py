"""What a training run shows the student, in which order and at what rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from autotune.students.tokens import Tokens
from autotune.types import Ints

MAX_REPLAY_RATIO = 4  # earlier examples for each showing of a fresh one
SHORT_TRACE_TOKENS = 64  # up to this length, a student can learn to write a trace word for word
ENOUGH_SHOWINGS = 4096  # of fresh examples: further passes are made only up to this


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A kind of student's hyperparameters."""

    learning_rate: float
    warm_start_lr_factor: float  # scales that rate when training on from an earlier model
    weight_decay: float
    batch_size: int
    passes: int  # over the fresh examples; earlier ones are replayed among them
    passes_if_few: int = 0  # in place of `passes`, where it is more
    min_steps: int
    fitted_loss: float  # nats a trace, below which more training on the same traces gains little
    fitted_token_loss: float  # and for a long trace, nats a token: its wording cannot all be foreseen
    full_rate_examples: float = math.inf  # with more examples than this, the rate and the decay fall
    gradient_checkpointing: bool | Literal["auto"] = "auto"

    def with_exactly(self, passes: int) -> Self:
        """So many passes, however few the examples."""
        return replace(self, passes=passes, passes_if_few=0, min_steps=0)

    def passes_over(self, n_fresh: int) -> int:
        return max(self.passes, min(self.passes_if_few, ENOUGH_SHOWINGS // max(1, n_fresh)))

    def is_fitted(self, loss: float, n_tokens: float) -> bool:
        """For a mean loss on traces of a mean length."""
        return loss <= max(self.fitted_loss, self.fitted_token_loss * (n_tokens - SHORT_TRACE_TOKENS))


class EncodedExample(NamedTuple):
    """An `Example` in tokens."""

    prompt: Tokens
    targets: list[Tokens]
    weight: float
    fresh: bool

    @property
    def n_tokens(self) -> int:
        return sum(len(self.prompt) + len(target) for target in self.targets)


class TrainingStep(NamedTuple):
    batch: list[EncodedExample]
    lr_factor: float  # of the peak rate
    is_closing: bool = True  # it comes after the last bare answer, so its loss is that of traces


def plan_steps(
    examples: Sequence[EncodedExample], answers: Sequence[EncodedExample], recipe: Recipe, seed: int, is_warm: bool
) -> list[TrainingStep]:
    """Bare answers are shown once, among the first half of the traces' showings.

    Training ends on traces alone, with a schedule of its own. Without that, right answers more often follow wrong
    reasoning.
    """
    rng = np.random.default_rng(seed)
    traces = [examples[i] for i in _showings(examples, recipe, rng)]
    lr_factor = recipe.warm_start_lr_factor if is_warm else 1.0
    if not answers:
        return _steps(traces, recipe, lr_factor)
    weight = mean_target_length(examples) / mean_target_length(answers)  # so that an answer counts as much as a trace
    weighted = [answers[i]._replace(weight=weight) for i in rng.permutation(len(answers)).tolist()]
    half = len(traces) // 2
    mixed = _steps(_interleaved(traces[:half], weighted), recipe, lr_factor)
    return [step._replace(is_closing=False) for step in mixed] + _steps(
        traces[half:], recipe, recipe.warm_start_lr_factor
    )


def mean_target_length(examples: Sequence[EncodedExample]) -> float:
    return float(np.mean([len(example.targets[0]) for example in examples]))


def _steps(showings: list[EncodedExample], recipe: Recipe, lr_factor: float) -> list[TrainingStep]:
    batches = [showings[i : i + recipe.batch_size] for i in range(0, len(showings), recipe.batch_size)]
    return [TrainingStep(batch, lr_factor * _lr_schedule(i, len(batches))) for i, batch in enumerate(batches)]


def _showings(examples: Sequence[EncodedExample], recipe: Recipe, rng: np.random.Generator) -> list[int]:
    """The examples in order, by index. The cost follows the fresh ones, so a run's total stays linear in its traces."""
    is_fresh = np.array([example.fresh for example in examples])
    fresh, earlier = np.flatnonzero(is_fresh), np.flatnonzero(~is_fresh)

    passes = recipe.passes_over(len(fresh))
    n_fresh = passes * len(fresh)
    n_replayed = _n_replayed(n_fresh, len(earlier), passes)
    n_filler = max(0, recipe.min_steps * recipe.batch_size - n_fresh - n_replayed)
    return _interleaved(
        _shuffled_passes(fresh, n_fresh, rng).tolist(),
        _shuffled_passes(earlier, n_replayed, rng).tolist(),
        _shuffled_passes(np.arange(len(examples)), n_filler, rng).tolist(),
    )


def _interleaved[T](*streams: list[T]) -> list[T]:
    """Each stream spread evenly over the whole, so that an example's showings lie far apart."""
    times = np.concatenate([np.linspace(0, 1, len(stream), endpoint=False) for stream in streams])
    items = [item for stream in streams for item in stream]
    return [items[i] for i in np.argsort(times, kind="stable")]


def _n_replayed(n_fresh: int, n_earlier: int, passes: int) -> int:
    """How many showings of earlier examples go with `n_fresh` showings of fresh ones."""
    if n_fresh == 0:
        return n_earlier
    # Failures are a skewed sample, and a training run that is half failures unlearns as much as it teaches.
    wanted = max(n_fresh, min(n_earlier, MAX_REPLAY_RATIO * n_fresh))
    return min(wanted, passes * n_earlier)


def _shuffled_passes(indices: Ints, count: int, rng: np.random.Generator) -> Ints:
    """`count` of the indices, from one shuffle after another."""
    if count == 0:
        return np.zeros(0, np.int64)
    passes = [rng.permutation(indices) for _ in range(math.ceil(count / len(indices)))]
    return np.concatenate(passes)[:count]


def _lr_schedule(step: int, n_steps: int) -> float:
    """The share of the peak rate: a linear warm-up, then a linear decay."""
    # Adam starts each training run afresh, and its first steps are full-sized whatever the gradient.
    warm_up = max(4, n_steps // 20)
    return min((step + 1) / warm_up, (n_steps - step) / max(1, n_steps - warm_up + 1))
