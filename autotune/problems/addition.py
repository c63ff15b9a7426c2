"""Long addition. The trace is the scratchpad: each column, right to left, with its sum and carry."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from autotune import draws
from autotune.problems.base import Problem
from autotune.types import Floats, Input, Seeds, with_answer

_DIGITS = np.arange(2, 9)
_MASS = np.cumsum(0.5**_DIGITS)  # each further digit is half as likely


def _columns(prompt: Input) -> list[tuple[str, str]]:
    left, right = str(prompt).split("+")
    return list(zip_longest(reversed(left), reversed(right), fillvalue="0"))


def _scratchpad(columns: list[tuple[str, str]], sums: Iterable[int]) -> str:
    """`48+37` gives `8+7=15 4+3=08`: a sum includes the carry, and its first digit is the next carry."""
    written = [f"{total:02}" for total in sums]
    answer = written[-1][0] + "".join(total[1] for total in reversed(written))
    steps = " ".join(f"{a}+{b}={total}" for (a, b), total in zip(columns, written, strict=True))
    return with_answer(steps, str(int(answer)))


class Addition(Problem):
    def draw(self, seeds: Seeds) -> tuple[list[str], list[str], Seeds]:
        digits = _DIGITS[np.searchsorted(_MASS / _MASS[-1], draws.uniform(draws.mix(seeds, 0)))]
        smallest = (10 ** (digits - 1)).astype(np.uint64)
        left, right = (smallest + draws.mix(seeds, i) % (9 * smallest) for i in (1, 2))
        texts = [f"{a}+{b}" for a, b in zip(left.tolist(), right.tolist(), strict=True)]
        return texts, (left + right).astype(str).tolist(), draws.mix(left * 10**8 + right, 0)

    def solve(self, inputs: Sequence[Input], seeds: Seeds | None = None) -> list[str]:
        traces = []
        for columns in map(_columns, inputs):
            sums = [0]
            for a, b in columns:
                sums.append(int(a) + int(b) + sums[-1] // 10)
            traces.append(_scratchpad(columns, sums[1:]))
        return traces

    def guess(self, inputs: Sequence[Input], seeds: Seeds) -> tuple[list[str], Floats]:
        columns = [_columns(prompt) for prompt in inputs]
        sums = (draws.mix(seeds[:, None], np.arange(_DIGITS[-1])) % 20).tolist()
        traces = [_scratchpad(own, drawn[: len(own)]) for own, drawn in zip(columns, sums, strict=True)]
        return traces, -np.log(20) * np.array([len(own) for own in columns])
