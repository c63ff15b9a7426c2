"""What the built-in problems share: prompts drawn on demand, a teacher, and a reference of known coverage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from autotune import draws
from autotune.types import Floats, Input, Ints, Prompt, Rollouts, Seeds

Side = Literal["pool", "validation", "certificate"]


class Problem(ABC):
    def __init__(self, seed: int, mislabelled: float) -> None:
        self.seed, self.mislabelled = seed, mislabelled

    @abstractmethod
    def draw(self, seeds: Seeds) -> tuple[list[str], list[str], Seeds]:
        """For each seed: a prompt, its answer, and a hash of the prompt."""

    @abstractmethod
    def solve(self, inputs: Sequence[Input], seeds: Seeds | None = None) -> list[str]:
        """The right traces; with seeds, the teacher's, which may slip."""

    @abstractmethod
    def guess(self, inputs: Sequence[Input], seeds: Seeds) -> tuple[list[str], Floats]:
        """Traces drawn uniformly from all of the right shape, and the log-probability of each."""

    def prompts(self, ids: Seeds) -> list[Prompt]:
        texts, answers, keys = self.draw(ids)
        wrong = draws.uniform(draws.mix(keys, draws.key(self.seed, "mislabel"))) <= self.mislabelled
        for i in np.flatnonzero(wrong):
            answers[i] = str(int(answers[i]) ^ 1).zfill(len(answers[i]))
        return list(map(Prompt, ids.tolist(), keys.tolist(), texts, answers, strict=True))

    def reference(self, prompts: Sequence[Prompt], seeds: Seeds, coverage: float, uncovered: float) -> Rollouts:
        """The right trace with probability 1/coverage, else a guess, which now and then ends on the right answer."""
        inputs = [prompt.input for prompt in prompts]
        keys = np.array([prompt.key for prompt in prompts], np.uint64)
        chance = (draws.uniform(draws.mix(keys, draws.key(self.seed, "uncovered"))) > uncovered) / coverage
        texts, log_guess = self.guess(inputs, seeds)
        right = np.flatnonzero(draws.uniform(seeds) <= chance)
        for i, trace in zip(right, self.solve([inputs[i] for i in right]), strict=True):
            texts[i] = trace
        with np.errstate(divide="ignore"):
            log_probs = np.log1p(-chance) + log_guess
        log_probs[right] = np.logaddexp(log_probs[right], np.log(chance[right]))
        return Rollouts(texts, np.zeros(len(texts), bool), log_probs)


@dataclass(frozen=True)
class Drawn:
    """A `PromptSet` of independent draws. Repeats are kept, and sides differ by draw."""

    problem: Problem
    side: Side
    size: int

    def __len__(self) -> int:
        return self.size

    def ids(self, positions: Sequence[int] | Ints) -> Seeds:
        return draws.mix(draws.key(self.problem.seed, "prompt", self.side), positions)

    def take(self, positions: Sequence[int]) -> list[Prompt]:
        return self.problem.prompts(self.ids(positions))
