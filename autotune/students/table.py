"""The automaton's exact learner: it counts the transitions that its traces show."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from autotune import draws
from autotune.errors import AutoTuneError
from autotune.problems import Automaton
from autotune.types import Floats, Input, Ints, Learned, Lesson, Rollouts, Seeds

_COUNTS = "model.safetensors"
_BLOCK = 4096  # prompts whose arrays fit in the processor's cache


def _cells(problem: Automaton, inputs: Sequence[Input], traces: Sequence[str]) -> tuple[Ints, Ints]:
    """For each step of each trace: the table's row (state and symbol), and the state that followed."""
    try:
        visited = problem.states.read([trace.partition("\n")[0] for trace in traces]).astype(np.int64)
    except ValueError:
        raise AutoTuneError('The "table" student learns only from traces that list the states visited.') from None
    before = np.pad(visited[:, :-1], ((0, 0), (1, 0)))
    return before * problem.symbols.count + problem.read(inputs), visited


class Table:
    """The maximum-likelihood table. A transition that it has not seen leads anywhere with equal chance."""

    def __init__(self, problem: Automaton, counts: Floats) -> None:
        self.problem = problem
        counts = np.where(counts.any(1, keepdims=True), counts, 1.0)
        self.probabilities = counts / counts.sum(1, keepdims=True)
        self.by_likelihood = np.argsort(-counts, axis=1, kind="stable")
        self.cumulative = np.take_along_axis(counts, self.by_likelihood, 1).cumsum(1)
        self.cumulative /= self.cumulative[:, -1:]
        self.likeliest, self.is_unsure = self.by_likelihood[:, 0].copy(), self.cumulative[:, 0] < 1

    def greedy(self, inputs: Sequence[Input]) -> Rollouts:
        texts = []
        for start in range(0, len(inputs), _BLOCK):
            visited = self.problem.walk(self.likeliest, self.problem.read(inputs[start : start + _BLOCK]))
            texts += self.problem.states.write(visited, answered=True)
        return Rollouts(texts, np.zeros(len(texts), bool))

    def sample(self, inputs: Sequence[Input], seeds: Seeds) -> Rollouts:
        symbols = self.problem.read(inputs).T.repeat(seeds.shape[1], axis=1)
        visited, state = np.empty(symbols.shape, np.int64), np.zeros(seeds.size, np.int64)
        probability = np.zeros(seeds.size)
        for t, column in enumerate(symbols):
            rows = state * self.problem.symbols.count + column
            state, unsure = self.likeliest.take(rows), np.flatnonzero(self.is_unsure.take(rows))
            rows, draw = rows[unsure], draws.uniform(draws.mix(seeds.ravel()[unsure], t))
            rare = np.flatnonzero(draw > self.cumulative[rows, 0])
            places = (self.cumulative[rows[rare]] < draw[rare, None]).sum(1)
            state[unsure[rare]] = self.by_likelihood[rows[rare], places]
            probability[unsure] += np.log(self.probabilities[rows, state[unsure]])
            visited[t] = state
        return Rollouts(self.problem.states.write(visited.T, answered=True), np.zeros(seeds.size, bool), probability)

    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities[_cells(self.problem, inputs, traces)]).sum(1)


class TableStudent:
    shard_size = 16384
    first_quota = 32
    retries = 0

    def __init__(self, problem: Automaton) -> None:
        self.problem = problem
        self._shape = (len(problem.transitions), problem.states.count)
        self._tables = lru_cache(256)(self._read)

    def load(self, folder: Path | None) -> Table:
        return self._tables(folder)

    def train(self, lesson: Lesson, folder: Path) -> Learned:
        """Counts every example afresh, so `lesson.start` does not matter. Several keepers share a prompt's weight."""
        rows = [(e.input, target, e.weight / len(e.targets)) for e in lesson.examples for target in e.targets]
        inputs, traces, weights = zip(*rows, strict=True)
        cells = np.ravel_multi_index(_cells(self.problem, inputs, traces), self._shape)
        counts = np.bincount(cells.ravel(), np.repeat(weights, cells.shape[1]), np.prod(self._shape))
        save_file({"counts": counts.reshape(self._shape)}, folder / _COUNTS)
        return Learned()

    def _read(self, folder: Path | None) -> Table:
        return Table(self.problem, load_file(folder / _COUNTS)["counts"] if folder else np.zeros(self._shape))
