"""A prefix tree of token sequences, so that the tokens which they share are computed once.

A chat template, a common opening and a prompt with several targets are all shared prefixes. The model
sees one flat row of the tree's nodes. For the sequences [7, 8, 9] and [7, 8, 5, 6]:

    tokens      [7, 8, 9, 5, 6]
    positions   [0, 1, 2, 2, 3]
    paths       [[0, 1, 2], [0, 1, 3, 4]], padded with zeros
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune.students.fast.attention import aligned, causal_fused_attention, causal_matmul_attention, prefers_matmul
from autotune.students.tokens import Tokens
from autotune.types import Ints

MIN_LENGTH_RATIO = 0.6  # of a group's shortest sequence to its longest
MAX_MATMUL_WIDTH = 512  # tokens; longer sequences always take the fused kernel


def gather_paths(states: Tensor, paths: Tensor) -> Tensor:
    """[nodes, heads, dim] to a contiguous [sequences, heads, width, dim], with one copy."""
    n_heads = states.shape[1]
    index = paths[:, None] * n_heads + torch.arange(n_heads, device=states.device)[:, None]
    return states.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def common_prefix_length(one: Tokens, other: Tokens) -> int:
    for i, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return i
    return min(len(one), len(other))


class _Span(NamedTuple):
    """Positions `start` to `end` of some sequences."""

    rows: Ints
    start: int
    end: int


class _Group(NamedTuple):
    """One padded call of attention."""

    query_nodes: Tensor
    key_nodes: Tensor
    start: int  # the position of the first query


class Tree:
    """`paths[i, t]` is the node that holds token t of sequence i.

    A sequence shares nodes only with the one before it, so sorted sequences share the most.
    """

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        self.lengths = np.array([len(sequence) for sequence in sequences])
        self.shared_lengths = np.array([0] + [common_prefix_length(a, b) for a, b in pairwise(sequences)])
        self.width = int(self.lengths.max())

        # Padding comes last, so no real token attends to it.
        paths = np.zeros((len(sequences), aligned(self.width)), np.int64)
        tokens: Tokens = []
        positions: list[int] = []
        for i, (sequence, shared) in enumerate(zip(sequences, self.shared_lengths, strict=True)):
            first_new_node = len(tokens)
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            paths[i, :shared] = paths[i - 1, :shared]
            paths[i, shared : len(sequence)] = np.arange(first_new_node, len(tokens))
        self._paths = paths
        self.paths = torch.from_numpy(paths).to(device)
        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.tensor(positions, device=device)
        self._groups: list[_Group] = []  # made at the first layer, whose states decide the kernel

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Spread the nodes into padded sequences, attend within those, and take one output for each node."""
        use_matmul = prefers_matmul(query) and self.width <= MAX_MATMUL_WIDTH
        if not self._groups:
            spans = self._spans(use_matmul)
            self._groups = [self._group(span, use_matmul) for span in spans]
            self._output_of_node = self._first_outputs(spans)
        outputs = []
        for group in self._groups:
            queries = gather_paths(query, group.query_nodes)
            keys = gather_paths(key, group.key_nodes)
            values = gather_paths(value, group.key_nodes)
            if use_matmul:
                output = causal_matmul_attention(queries, keys, values, group.start, scale)
            else:
                output = causal_fused_attention(queries, keys, values, scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_of_node)

    def _spans(self, use_matmul: bool) -> list[_Span]:
        """The prefix that all sequences share, once; then the rest, in groups of like length to spare padding."""
        # The fused kernel's causal mask cannot start in mid-sequence, so it repeats that prefix in each row.
        trunk = int(min(self.shared_lengths[1:], default=0)) if use_matmul else 0
        spans = [_Span(np.array([0]), start=0, end=trunk)]
        remaining = np.flatnonzero(self.shared_lengths < self.lengths)  # the others add no node
        while len(remaining):
            longest = int(self.lengths[remaining].max())
            is_alike = self.lengths[remaining] >= MIN_LENGTH_RATIO * longest
            spans.append(_Span(remaining[is_alike], start=trunk, end=longest))
            remaining = remaining[~is_alike]
        return [span for span in spans if span.start < span.end]

    def _group(self, span: _Span, use_matmul: bool) -> _Group:
        n_keys = aligned(span.end) if use_matmul else span.end
        paths = self.paths[span.rows, :n_keys]
        return _Group(query_nodes=paths[:, span.start : span.end], key_nodes=paths, start=span.start)

    def _first_outputs(self, spans: list[_Span]) -> Tensor:
        """A shared node is computed in several rows. For each node, its first place among all the groups' outputs."""
        n_nodes = len(self.tokens)
        nodes = []
        for span in spans:
            is_padding = np.arange(span.start, span.end) >= self.lengths[span.rows, None]
            nodes.append(np.where(is_padding, n_nodes, self._paths[span.rows, span.start : span.end]).ravel())
        _, first_places = np.unique(np.concatenate(nodes), return_index=True)
        return torch.from_numpy(first_places[:n_nodes]).to(self.paths.device)
