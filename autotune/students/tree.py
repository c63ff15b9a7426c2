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
    return output.logits.squeeze(0).float()


def prefers_products(query: Tensor) -> bool:
    """On short sequences, the processor's fused bfloat16 attention takes two to four times as long as two products."""
    return query.dtype == torch.bfloat16 and query.device.type == "cpu"


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """[rows, heads, queries, dim] states; `bias` broadcasts to [rows * heads, queries, keys]."""
    scores = torch.baddbmm(bias, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale or query.shape[3] ** -0.5)
    return (scores.softmax(2) @ value.flatten(0, 1)).unflatten(0, query.shape[:2])


def shared_length(one: Tokens, other: Tokens) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Tree:
    """`paths[i, t]` is the node that holds token t of sequence i. Sorted sequences share the most."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        width = max(map(len, sequences))
        paths = np.zeros((len(sequences), width), np.int64)  # padding comes last, so no real token attends to it
        tokens: Tokens = []
        cells: list[int] = []  # where each node first appears in the flattened paths
        for i, sequence in enumerate(sequences):
            shared = shared_length(sequence, sequences[i - 1]) if i else 0
            paths[i, :shared] = paths[i - 1, :shared]
            paths[i, shared : len(sequence)] = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            tokens += sequence[shared:]
            cells += range(i * width + shared, i * width + len(sequence))
        self.paths = torch.from_numpy(paths).to(device)
        self.tokens = torch.tensor(tokens, device=device)
        self.cells = torch.tensor(cells, device=device)
        self.positions = self.cells % width

    def along_paths(self, states: Tensor) -> Tensor:
        """[nodes, heads, dim] to [sequences, heads, width, dim]."""
        return states.index_select(0, self.paths.flatten()).unflatten(0, self.paths.shape).transpose(1, 2)

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        key, value = self.along_paths(key), self.along_paths(value)
        self.saw(layer, key, value)
        query = self.along_paths(query)
        if prefers_products(query) and (width := query.shape[2]) <= 512:
            future = query.new_full((width, width), -torch.inf).triu(1).repeat(query.shape[1] // key.shape[1], 1)
            grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
            mixed = attend_by_products(grouped, key, value, future, scale).view(*query.shape[:3], -1)
        else:
            mixed = sdpa(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)

    def saw(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        """Decoding keeps these; training has no use for them."""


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
