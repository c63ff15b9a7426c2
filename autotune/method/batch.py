"""Models answering one shard of prompts, with everything that this costs counted by prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune import draws
from autotune.errors import warn
from autotune.protocols import Model, Verifier
from autotune.types import Bools, Floats, Ints, Prompt, Rollouts, Seeds, Texts
from autotune.verifiers.grader import Grader, answers_of


@dataclass
class Replies:
    answers: Texts  # None where none is stated
    texts: Texts
    log_probs: Floats | None = None


@dataclass
class PromptBatch:
    prompts: Sequence[Prompt]
    models: Callable[[int], Model]
    verifier: Verifier
    seed: int
    known: dict[int, Replies] = field(default_factory=dict)  # greedy replies that are already on record

    def __post_init__(self) -> None:
        self.all_rows = np.arange(len(self.prompts))
        self.ids = np.array([prompt.id for prompt in self.prompts], np.uint64)
        self.n_rollouts, self.n_cut_off = np.zeros((2, len(self.prompts)), np.int64)
        self.faulted = np.zeros(len(self.prompts), bool)
        self._grader = Grader(self.verifier)
        self._inputs = np.fromiter((prompt.input for prompt in self.prompts), object, len(self.prompts))
        self._texts, self._answers, self._judged = np.full((3, len(self.prompts)), None)  # the latest, by prompt
        self._was_correct = np.zeros(len(self.prompts), bool)

    @property
    def n_checks(self) -> Ints:
        return np.array([self._grader.checks.get(prompt.id, 0) for prompt in self.prompts], np.int64)

    def seeds(self, rows: Ints, samples: Ints, *purpose: str | int) -> Seeds:
        """[rows, samples], keyed by the run's seed, the purpose, the prompt and the sample number."""
        return draws.mix(draws.mix(draws.key(self.seed, *purpose), self.ids[rows])[:, None], samples)

    def greedy(self, model: int, rows: Ints) -> Replies:
        if known := self.known.get(model):
            log_probs = None if known.log_probs is None else known.log_probs[rows]
            return Replies(known.answers[rows], known.texts[rows], log_probs)
        return self._replies(rows, self.models(model).greedy(self._inputs[rows].tolist()))

    def sample(self, model: int, rows: Ints, seeds: Seeds) -> Replies:
        """Flattened row by row."""
        return self._replies(rows.repeat(seeds.shape[1]), self.models(model).sample(self._inputs[rows].tolist(), seeds))

    def correct(self, rows: Ints, answers: Texts) -> Bools:
        """An answer on which the user's function raises is wrong. A check that does not finish marks the prompt too."""
        correct, new = self._was_correct[rows], np.flatnonzero(answers != self._judged[rows])
        verdicts = np.array(self._grader([self.prompts[i] for i in rows[new].tolist()], answers[new].tolist()), object)
        correct[new] = verdicts == "correct"
        self.faulted[rows[new[verdicts == "error"]]] = True
        if "raised" in verdicts:
            kind = self.verifier.fault.partition(":")[0]  # without the answer, so that this is said once
            warn(f"The verifier raised {kind:.80} on some of the student's answers. They count as wrong.")
        self._judged[rows[new]], self._was_correct[rows[new]] = answers[new], correct[new]
        return correct

    def _replies(self, rows: Ints, rollouts: Rollouts) -> Replies:
        """Models mostly agree, so only a text that differs from the prompt's last one is read."""
        np.add.at(self.n_rollouts, rows, 1)
        np.add.at(self.n_cut_off, rows[rollouts.cut_off], 1)
        texts = np.fromiter(rollouts.texts, object, len(rows))
        answers, new = self._answers[rows], np.flatnonzero(texts != self._texts[rows])
        answers[new] = answers_of(Rollouts(texts[new].tolist(), np.zeros(len(new), bool)), self.verifier)
        self._texts[rows[new]], self._answers[rows[new]] = texts[new], answers[new]
        answers[rollouts.cut_off] = None
        return Replies(answers, texts, rollouts.log_probs)
