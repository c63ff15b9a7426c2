"""The automaton's exact learner: it counts the transitions that its traces show."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from autotune import draws
from autotune.errors import AutoTuneError
from autotune.problems import Automaton
from autotune.types import Evidence, Floats, Input, Ints, Rollouts, Seeds, TrainingResult, TrainingRun

_COUNTS = "model.safetensors"
_BATCH_SIZE = 4096  # prompts whose arrays fit in the processor's cache


def _transitions(problem: Automaton, inputs: Sequence[Input], traces: Sequence[str]) -> tuple[Ints, Ints]:
    """For each step of each trace: the table's row (state and symbol), and the state that followed."""
    try:
        visited = problem.states.read([trace.partition("\n")[0] for trace in traces]).astype(np.int64)
    except ValueError:
        raise AutoTuneError('The "table" student learns only from traces that list the states visited.') from None
    before = np.pad(visited[:, :-1], ((0, 0), (1, 0)))
    return before * problem.symbols.count + problem.read(inputs), visited


class Table:
    """The maximum-likelihood table. A transition that it has not seen leads anywhere with equal chance."""

    evidence: Evidence = "probability"

    def __init__(self, problem: Automaton, counts: Floats) -> None:
        self.problem = problem
        counts = np.where(counts.any(1, keepdims=True), counts, 1.0)
        self.probabilities = counts / counts.sum(1, keepdims=True)
        self.by_likelihood = np.argsort(-counts, axis=1, kind="stable")
        self.cumulative = np.take_along_axis(counts, self.by_likelihood, 1).cumsum(1)
        self.cumulative /= self.cumulative[:, -1:]
        self.likeliest = self.by_likelihood[:, 0].copy()
        self.is_unsure = self.cumulative[:, 0] < 1  # the row has more than one possible next state

    def greedy(self, inputs: Sequence[Input]) -> Rollouts:
        texts = []
        for start in range(0, len(inputs), _BATCH_SIZE):
            visited = self.problem.walk(self.likeliest, self.problem.read(inputs[start : start + _BATCH_SIZE]))
            texts += self.problem.states.write(visited, answered=True)
        return Rollouts(texts, cut_off=np.zeros(len(texts), bool))

    def sample(self, inputs: Sequence[Input], seeds: Seeds, avoid: Sequence[Sequence[str]] = ()) -> Rollouts:
        symbols = self.problem.read(inputs).T.repeat(seeds.shape[1], axis=1)  # [steps, rollouts]
        flat_seeds = seeds.ravel()
        visited = np.empty(symbols.shape, np.int64)
        states = np.zeros(seeds.size, np.int64)
        log_probs = np.zeros(seeds.size)
        for t, step_symbols in enumerate(symbols):
            rows = states * self.problem.symbols.count + step_symbols
            states = self.likeliest.take(rows)
            # Most rows of a trained table are certain, and need no draw.
            unsure = np.flatnonzero(self.is_unsure.take(rows))
            unsure_rows = rows[unsure]
            drawn = self._next_states(unsure_rows, draws.uniform(draws.mix(flat_seeds[unsure], t)))
            states[unsure] = drawn
            log_probs[unsure] += np.log(self.probabilities[unsure_rows, drawn])
            visited[t] = states
        texts = self.problem.states.write(visited.T, answered=True)
        return Rollouts(texts, cut_off=np.zeros(seeds.size, bool), log_probs=log_probs)

    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities[_transitions(self.problem, inputs, traces)]).sum(1)

    def _next_states(self, rows: Ints, uniform: Floats) -> Ints:
        """Invert each row's distribution at its draw. Only a draw that misses the likeliest state needs a search."""
        states = self.likeliest.take(rows)
        missed = np.flatnonzero(uniform > self.cumulative[rows, 0])
        ranks = (self.cumulative[rows[missed]] < uniform[missed, None]).sum(1)
        states[missed] = self.by_likelihood[rows[missed], ranks]
        return states


class TableStudent:
    shard_size = 16384
    first_quota = 32
    retries = 0

    def __init__(self, problem: Automaton) -> None:
        self.problem = problem
        self._shape = (len(problem.transitions), problem.states.count)
        self._tables = lru_cache(maxsize=256)(self._read)

    def load(self, folder: Path | None) -> Table:
        return self._tables(folder)

    def train(self, training_run: TrainingRun, folder: Path) -> TrainingResult:
        """Counts every example afresh, so `training_run.start` does not matter. A prompt's targets share its weight."""
        rows = [(e.input, target, e.weight / len(e.targets)) for e in training_run.examples for target in e.targets]
        inputs, traces, weights = zip(*rows, strict=True)
        cells = np.ravel_multi_index(_transitions(self.problem, inputs, traces), self._shape)
        counts = np.bincount(cells.ravel(), weights=np.repeat(weights, cells.shape[1]), minlength=np.prod(self._shape))
        save_file({"counts": counts.reshape(self._shape)}, folder / _COUNTS)
        return TrainingResult()

    def _read(self, folder: Path | None) -> Table:
        return Table(self.problem, load_file(folder / _COUNTS)["counts"] if folder else np.zeros(self._shape))
