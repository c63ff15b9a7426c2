"""Models answering one shard of prompts, with everything that this costs counted by prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune import draws
from autotune.protocols import Model, Verifier
from autotune.types import Bools, Ints, Prompt, Rollouts, Seeds
from autotune.verifiers.grader import Grader, answers_of


@dataclass
class Replies:
    answers: list[str | None]
    texts: list[str]


@dataclass
class Panel:
    prompts: Sequence[Prompt]
    models: Callable[[int], Model]
    verifier: Verifier
    seed: int
    known: dict[int, Replies] = field(default_factory=dict)  # greedy replies that are already on record

    def __post_init__(self) -> None:
        self.everyone = np.arange(len(self.prompts))
        self.ids = np.array([prompt.id for prompt in self.prompts], np.uint64)
        self.n_rollouts, self.n_cut_off = np.zeros((2, len(self.prompts)), np.int64)
        self.faulted = np.zeros(len(self.prompts), bool)
        self._grader = Grader(self.verifier)

    @property
    def n_checks(self) -> Ints:
        return np.array([self._grader.checks.get(prompt.id, 0) for prompt in self.prompts], np.int64)

    def seeds(self, rows: Ints, samples: Ints, *purpose: str | int) -> Seeds:
        """[rows, samples], keyed by the run's seed, the purpose, the prompt and the sample number."""
        return draws.mix(draws.mix(draws.key(self.seed, *purpose), self.ids[rows])[:, None], samples)

    def greedy(self, model: int, rows: Ints) -> Replies:
        if known := self.known.get(model):
            return Replies([known.answers[i] for i in rows.tolist()], [known.texts[i] for i in rows.tolist()])
        rollouts = self._counted(rows, self.models(model).greedy([self.prompts[i].input for i in rows.tolist()]))
        return Replies(answers_of(rollouts), rollouts.texts)

    def sample(self, model: int, rows: Ints, seeds: Seeds) -> Rollouts:
        inputs = [self.prompts[i].input for i in rows.tolist()]
        return self._counted(rows.repeat(seeds.shape[1]), self.models(model).sample(inputs, seeds))

    def correct(self, rows: Ints, answers: Sequence[str | None]) -> Bools:
        """A verifier's fault is not correct, and marks the prompt."""
        verdicts = self._grader(list(map(self.prompts.__getitem__, rows.tolist())), answers)
        if "error" in verdicts:
            self.faulted[rows[[verdict == "error" for verdict in verdicts]]] = True
        return np.fromiter(map("correct".__eq__, verdicts), bool, len(verdicts))

    def _counted(self, rows: Ints, rollouts: Rollouts) -> Rollouts:
        np.add.at(self.n_rollouts, rows, 1)
        np.add.at(self.n_cut_off, rows[rollouts.cut_off], 1)
        return rollouts
