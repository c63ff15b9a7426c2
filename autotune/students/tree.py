"""Run a transformers model over a prefix tree, so that tokens which sequences share are computed once.

A chat template, a common opening and a prompt with several targets are all shared prefixes. The
model sees one flat row of tree nodes, with no padding; only attention, which is plugged in through
transformers' `AttentionInterface`, knows which nodes form a sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface

Tokens = list[int]
LIKE_LENGTH = 0.6  # of the longest in a group


class Layout(Protocol):
    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attention for flat [nodes, heads, dim] states."""


def _attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    states = (state.squeeze(0).transpose(0, 1) for state in (query, key, value))
    return options["layout"].attend(layer, *states, options.get("scaling")).unsqueeze(0), None


AttentionInterface.register("autotune", _attention)


@contextmanager
def tree_attention(network: Any) -> Iterator[None]:
    stock = network.config._attn_implementation
    network.config._attn_implementation = "autotune"
    try:
        yield
    finally:
        network.config._attn_implementation = stock


def logits_at(network: Any, layout: Layout, tokens: Tensor, positions: Tensor, nodes: Tensor | int = 0) -> Tensor:
    """Next-token logits after `nodes` (0: after all). The others never reach the vocabulary."""
    output = network(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=nodes, layout=layout
    )
    return output.logits.squeeze(0)


def is_cpu_bfloat16(tensors: Any) -> bool:
    return tensors.dtype == torch.bfloat16 and tensors.device.type == "cpu"


def prefers_products(query: Tensor) -> bool:
    """On short sequences, the processor's fused bfloat16 attention takes two to four times as long as two products."""
    return is_cpu_bfloat16(query)


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """[rows, heads, queries, dim] states; `bias` broadcasts to [rows * heads, queries, keys]."""
    scores = torch.baddbmm(bias, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale or query.shape[3] ** -0.5)
    return (scores.softmax(2) @ value.flatten(0, 1)).unflatten(0, query.shape[:2])


def aligned(width: int) -> int:
    """Softmax is twice as fast on rows that fill whole vector registers."""
    return width + -width % 32


def along(paths: Tensor, states: Tensor) -> Tensor:
    """[nodes, heads, dim] to [sequences, heads, width, dim], contiguous after one pass."""
    heads = torch.arange(states.shape[1], device=states.device)
    index = paths[:, None] * len(heads) + heads[:, None]
    return states.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def _causal(query: Tensor, key: Tensor, value: Tensor, start: int, scale: float | None) -> Tensor:
    """Attention by products, for queries whose positions count from `start`."""
    rows, heads, width, dim = query.shape
    future = query.new_full((width, key.shape[2]), -torch.inf).triu(start + 1).repeat(heads // key.shape[1], 1)
    grouped = query.reshape(rows, key.shape[1], len(future), dim)
    return attend_by_products(grouped, key, value, future, scale).view(rows, heads, width, value.shape[3])


def shared_length(one: Tokens, other: Tokens) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Tree:
    """`paths[i, t]` is the node that holds token t of sequence i. Sorted sequences share the most."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        self.lengths = np.array(list(map(len, sequences)))
        self.width = int(self.lengths.max())
        # Padding comes last, so no real token attends to it.
        paths = np.zeros((len(sequences), aligned(self.width)), np.int64)
        self.shares = np.array([0, *map(shared_length, sequences[1:], sequences)])
        tokens: Tokens = []
        for i, (sequence, shared) in enumerate(zip(sequences, self.shares, strict=True)):
            paths[i, :shared] = paths[i - 1, :shared]
            paths[i, shared : len(sequence)] = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            tokens += sequence[shared:]
        self.paths, self.tokens = torch.from_numpy(paths).to(device), torch.tensor(tokens, device=device)
        self.positions = torch.cat(list(map(torch.arange, self.shares, self.lengths))).to(device)
        self.groups: list[tuple[Tensor, Tensor, int]] = []

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        by_products = prefers_products(query) and self.width <= 512
        if not self.groups:
            self._group(by_products)
        parts = []
        for asking, seen, start in self.groups:
            states = along(asking, query), along(seen, key), along(seen, value)
            if by_products:
                mixed = _causal(*states, start, scale)
            else:
                mixed = sdpa(*states, is_causal=True, scale=scale, enable_gqa=True)
            parts.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(parts).index_select(0, self.cells)

    def _group(self, by_products: bool) -> None:
        """Attention pads, so it takes sequences of like length together, and the trunk that all share only once."""
        trunk = int(min(self.shares[1:], default=0)) if by_products else 0
        spans, left = [(np.array([0]), 0, trunk)], np.flatnonzero(self.shares < self.lengths)
        while len(left):
            width = int(self.lengths[left].max())
            is_like = self.lengths[left] >= LIKE_LENGTH * width
            spans.append((left[is_like], trunk, width))
            left = left[~is_like]
        nodes = []
        for rows, start, end in spans:
            if start < end:
                paths = self.paths[rows, : aligned(end) if by_products else end]
                self.groups.append((paths[:, start:end], paths, start))
                is_real = np.arange(start, end) < self.lengths[rows, None]
                nodes.append(np.where(is_real, paths[:, start:end].cpu().numpy(), len(self.tokens)).ravel())
        firsts = np.unique(np.concatenate(nodes), return_index=True)[1]
        self.cells = torch.from_numpy(firsts[: len(self.tokens)]).to(self.paths.device)  # each node's first place


def by_tokens(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Cut a list into runs that hold at most `limit` tokens when padded, or a single item."""
    start = widest = 0
    for i, size in enumerate(sizes):
        widest = max(widest, size)
        if i > start and widest * (i - start + 1) > limit:
            yield slice(start, i)
            start, widest = i, size
    if sizes:
        yield slice(start, len(sizes))
