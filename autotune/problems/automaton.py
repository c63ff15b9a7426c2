"""A random automaton: the paper's realizable, deterministic setting.

A prompt is a row of symbols, the trace is the states visited from state 0, and the answer is the
last. Numbers have a fixed width, so whole batches turn into arrays and back without a Python loop.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from autotune import draws
from autotune.config import run as config
from autotune.errors import InputError
from autotune.problems.base import Problem
from autotune.types import Floats, Input, Ints, Seeds, with_answer


class Numerals:
    """Rows of `length` numbers below `count`, written with leading zeros and single spaces."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length, self.width = count, length, len(str(count - 1))
        self.words = np.array([f"{number:0{self.width}} " for number in range(count)], "S")

    def write(self, numbers: Ints, answered: bool = False) -> list[str]:
        """One text a row; `answered` closes it by stating the last number."""
        size = self.length * (self.width + 1)
        cells = self.words.take(numbers).view(np.uint8).reshape(len(numbers), size)
        if answered:
            label = np.frombuffer(with_answer(".", "")[1:].encode(), np.uint8)
            cells = np.hstack([cells[:, :-1], np.tile(label, (len(cells), 1)), cells[:, -self.width - 1 :]])
        cells[:, -1] = ord("|")
        return cells.tobytes().decode().split("|")[:-1]

    def read(self, texts: Sequence[Input]) -> Ints:
        """Raises ValueError unless every text is such a row."""
        try:
            joined = " ".join([*cast(Sequence[str], texts), ""]).encode()
        except TypeError:
            raise ValueError("not plain text") from None
        cells = np.frombuffer(joined, np.uint8).reshape(len(texts), self.length, self.width + 1)
        digits = cells - np.uint8(ord("0"))
        numbers: np.ndarray = digits[..., 0].astype(np.int16)
        for place in range(1, self.width):
            numbers = numbers * 10 + digits[..., place]
        if self.words.take(numbers, mode="clip").tobytes() != joined:
            raise ValueError("not a row of numbers")
        return numbers


class Automaton(Problem):
    def __init__(self, settings: config.AutomatonConfig, seed: int) -> None:
        super().__init__(seed, settings.mislabelled)
        self.slip, self.steps = settings.slip, np.arange(settings.length)
        self.states = Numerals(settings.states, settings.length)
        self.symbols = Numerals(settings.symbols, settings.length)
        cells = draws.mix(draws.key(seed, "transitions"), np.arange(settings.states * settings.symbols))
        self.transitions = (cells % settings.states).astype(np.int64)
        mass = np.cumsum(np.arange(1.0, settings.symbols + 1) ** -settings.zipf)
        self.cumulative = mass / mass[-1]

    def read(self, inputs: Sequence[Input]) -> Ints:
        try:
            return self.symbols.read(inputs)
        except ValueError:
            raise InputError(
                f"An automaton prompt is {self.symbols.length} symbols below {self.symbols.count}, "
                f"written like {self.draw(draws.mix(0, 0))[0][0]!r}."
            ) from None

    def walk(self, transitions: Ints, symbols: Ints, forced: Ints | None = None) -> Ints:
        """The states visited. `transitions` is flat, by state and then symbol; `forced` overrides it where >= 0."""
        visited = np.empty(symbols.shape[::-1], np.int64)
        state = np.zeros(len(symbols), np.int64)
        for t, column in enumerate(np.ascontiguousarray(symbols.T)):
            state = transitions.take(state * self.symbols.count + column)
            visited[t] = state = state if forced is None else np.where(forced[:, t] >= 0, forced[:, t], state)
        return visited.T

    def draw(self, seeds: Seeds) -> tuple[list[str], list[str], Seeds]:
        symbols = np.searchsorted(self.cumulative, draws.uniform(draws.mix(seeds[:, None], self.steps)))
        names = np.char.strip(self.states.words.astype(str))
        keys = draws.mix(symbols.astype(np.uint64) @ draws.mix(draws.key("content"), self.steps), 0)
        return self.symbols.write(symbols), names[self.walk(self.transitions, symbols)[:, -1]].tolist(), keys

    def solve(self, inputs: Sequence[Input], seeds: Seeds | None = None) -> list[str]:
        forced = None
        if seeds is not None and self.slip:
            noise = draws.mix(seeds[:, None], self.steps)
            forced = np.where(draws.uniform(noise) <= self.slip, (noise % self.states.count).astype(np.int64), -1)
        return self.states.write(self.walk(self.transitions, self.read(inputs), forced), answered=True)

    def guess(self, inputs: Sequence[Input], seeds: Seeds) -> tuple[list[str], Floats]:
        visited = (draws.mix(seeds[:, None], self.steps) % self.states.count).astype(np.int64)
        log_prob = -len(self.steps) * np.log(self.states.count)
        return self.states.write(visited, answered=True), np.full(len(inputs), log_prob)
