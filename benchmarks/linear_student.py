"""A student that learns to classify short texts in a second, so that a benchmark can have many seeds."""

import json
import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy import linalg, sparse, special

from autotune.types import Example

N_FEATURES = 2**15
PENALTY, SHARPNESS = 0.3, 12.0


def features(texts: Sequence[str]) -> sparse.csr_array:
    """Hashed words, pairs of words and first letters of words, scaled to length 1."""
    rows, columns, values = [], [], []
    for row, text in enumerate(texts):
        words = re.findall(r"\w+", text.lower())
        found = {*words, *(f"{word[:4]}-" for word in words), *map(" ".join, pairwise(words))}
        columns += [zlib.crc32(part.encode()) % N_FEATURES for part in found]
        rows += [row] * len(found)
        values += [len(found) ** -0.5 for _ in found]
    return sparse.csr_array((np.array(values, np.float32), (rows, columns)), shape=(len(texts), N_FEATURES))


class Linear:
    """Ridge regression on every example so far. It samples from a softmax of its scores."""

    first_quota, shard_size = 128, 4096

    def __init__(self) -> None:
        self.traces: dict[str, str] = {}

    def generate(self, prompts: Sequence[str]) -> list[str]:
        replies, scores = self._scores(prompts)
        return [replies[i] for i in scores.argmax(1)]

    def sample(self, prompts: Sequence[str], seeds: Sequence[int]) -> list[str]:
        distinct, rows = np.unique(prompts, return_inverse=True)
        replies, scores = self._scores(distinct.tolist())
        cumulative, draws = special.softmax(SHARPNESS * scores, axis=1).cumsum(1), np.array(seeds) / 2.0**64
        return [replies[i] for i in (cumulative[rows, :-1] < draws[:, None]).sum(1)]

    def train(self, examples: Sequence[Example], seed: int) -> None:
        self.traces = {str(example.input): example.targets[0] for example in examples}

    def save(self, folder: Path) -> None:
        (folder / "traces.json").write_text(json.dumps(self.traces))

    def load(self, folder: Path) -> None:
        self.traces = json.loads((folder / "traces.json").read_text())

    def _scores(self, prompts: Sequence[str]) -> tuple[list[str], np.ndarray]:
        if not self.traces:
            return [""], np.zeros((len(prompts), 1))
        replies, weights = self._fitted
        return replies, features(prompts) @ weights

    @cached_property
    def _fitted(self) -> tuple[list[str], np.ndarray]:
        replies, labels = np.unique(list(self.traces.values()), return_inverse=True)
        inputs = features(list(self.traces))
        kernel = (inputs @ inputs.T).toarray() + PENALTY * np.eye(len(labels), dtype=np.float32)
        targets = np.eye(len(replies), dtype=np.float32)[labels]
        return replies.tolist(), inputs.T @ linalg.cho_solve(linalg.cho_factor(kernel), targets)
