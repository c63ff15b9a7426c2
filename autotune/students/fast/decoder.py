"""A `Decoder` that prefills each shared prefix once, writes its cache in place, and drops finished rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from autotune.students.fast.attention import aligned, flat_logits, matmul_attention, prefers_matmul, tree_attention
from autotune.students.fast.tree import Tree, gather_paths
from autotune.students.tokens import Tokens, batches_by_tokens
from autotune.types import Bools, Ints


class FastDecoder:
    """It prefills new rows a block at a time, and steps all blocks together."""

    can_refill = True

    def __init__(self, module: Any, block_tokens: int = 1024) -> None:
        self.module = module
        self.block_tokens = block_tokens
        self.blocks: list[_Block] = []

    @property
    def cached_tokens(self) -> int:
        return sum(block.cached_tokens for block in self.blocks)

    @property
    def token_bytes(self) -> int:
        """0 if the model has never called our attention."""
        return sum(cached[0, :, 0].nbytes for pair in self.blocks[0].cache.values() for cached in pair)

    def add_rows(self, prompts: Sequence[Tokens]) -> Tensor:
        # Copies of a prompt are prefilled once, so they count once and stay in one block.
        first_copies = [i for i in range(len(prompts)) if i == 0 or prompts[i] != prompts[i - 1]]
        batches = batches_by_tokens([len(prompts[i]) for i in first_copies], self.block_tokens)
        bounds = [first_copies[batch.start] for batch in batches] + [len(prompts)]
        new = [_Block(prompts[start:end], self.module.device) for start, end in pairwise(bounds)]
        self.blocks += new
        with tree_attention(self.module):
            return torch.cat([block.prefill(self.module) for block in new])

    def keep_rows(self, wanted: Bools) -> Ints:
        kept, start = [], 0
        for block in self.blocks:
            end = start + block.n_rows
            kept.append(start + block.keep_rows(wanted[start:end]))
            start = end
        self.blocks = [block for block in self.blocks if block.n_rows]
        return np.concatenate(kept)

    def step(self, tokens: Tensor) -> Tensor:
        positions = torch.cat([block.lengths for block in self.blocks])
        with tree_attention(self.module):
            logits = flat_logits(self.module, layout=self, tokens=tokens, positions=positions)
        for block in self.blocks:
            block.lengths = block.lengths + 1
        return logits

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The `Layout` of a step: each block attends to its own cache."""
        sizes = [block.n_rows for block in self.blocks]
        parts = zip(self.blocks, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        return torch.cat([block.attend_to_cache(layer, q, k, v, scale) for block, q, k, v in parts])


class _Block:
    """Rows of like length. They are prefilled together and have a cache of their own, so little of it is padding."""

    def __init__(self, prompts: Sequence[Tokens], device: torch.device) -> None:
        distinct = sorted({tuple(prompt) for prompt in prompts})
        index_of = {prompt: i for i, prompt in enumerate(distinct)}
        self.device = device
        self.tree = Tree([list(prompt) for prompt in distinct], device)
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        # For each layer: keys and values, each of shape [rows, heads, capacity, dim].
        self.cache: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

        width = self.tree.width
        sequence_of_row = torch.tensor([index_of[tuple(prompt)] for prompt in prompts], device=device)
        self._paths = pad(self.tree.paths[sequence_of_row, :width], (0, _capacity(width) - width))

    @property
    def n_rows(self) -> int:
        return len(self.lengths)

    @property
    def cached_tokens(self) -> int:
        keys, _ = next(iter(self.cache.values()))
        return self.n_rows * keys.shape[2]

    def prefill(self, module: Any) -> Tensor:
        """Fill the cache, and return each row's first logits."""
        last_nodes = self._paths.gather(1, self.lengths[:, None] - 1)[:, 0]
        distinct_nodes, index_of_row = last_nodes.unique(return_inverse=True)
        tree = self.tree
        logits = flat_logits(module, layout=self, tokens=tree.tokens, positions=tree.positions, at=distinct_nodes)
        return logits[index_of_row]

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The `Layout` of the prefill: the tree's attention, with the keys and values cached on the way."""
        self.cache[layer] = gather_paths(key, self._paths), gather_paths(value, self._paths)
        return self.tree.attend(layer, query, key, value, scale)

    def keep_rows(self, wanted: Bools) -> Ints:
        """Ready the cache for a step. The last rows take the places of finished ones, so that little of it moves."""
        n_kept = wanted.sum()
        gaps = np.flatnonzero(~wanted[:n_kept])
        fillers = np.flatnonzero(wanted[n_kept:]) + n_kept
        rows = np.arange(n_kept)
        rows[gaps] = fillers

        self.lengths = self.lengths[rows]
        self._row_index = torch.arange(self.n_rows, device=self.device)
        self._width = int(self.lengths.max()) + 1 if self.n_rows else 0  # with the token that the step adds
        self._masks: dict[int, Tensor] = {}
        if len(gaps):
            self._move_rows(sources=fillers, targets=gaps)
        for layer, (keys, values) in self.cache.items():
            if self.n_rows and (keys.shape[2] < self._width or self.n_rows < 0.75 * len(keys)):
                self.cache[layer] = self._resized(keys), self._resized(values)
        return rows

    def attend_to_cache(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Attention for one new token on each row. The states are [rows, heads, dim]."""
        use_matmul = prefers_matmul(query)
        width = None if use_matmul else self._width  # matmul would copy a slice of the cache, so it reads all of it
        keys, values = (cached[: len(query), :, :width] for cached in self.cache[layer])
        keys[self._row_index, :, self.lengths] = key
        values[self._row_index, :, self.lengths] = value

        # Query heads that share a key head are treated as several queries of one head, so that no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))
        mask = self._mask(keys)
        if use_matmul:
            output = matmul_attention(grouped, keys, values, mask.flatten(0, 1), scale)
        else:
            output = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        return output.flatten(1, 2)

    def _mask(self, keys: Tensor) -> Tensor:
        """-inf where a row's cache is unwritten. Within a step, layers with equally many heads share it."""
        _, n_heads, width, _ = keys.shape
        if n_heads not in self._masks:
            is_unwritten = torch.arange(width, device=self.device) > self.lengths[:, None, None, None]
            self._masks[n_heads] = torch.where(is_unwritten, -torch.inf, 0).to(keys.dtype).repeat(1, n_heads, 1, 1)
        return self._masks[n_heads]

    def _move_rows(self, sources: Ints, targets: Ints) -> None:
        source_index = torch.from_numpy(sources).to(self.device)
        target_index = torch.from_numpy(targets).to(self.device)
        for keys, values in self.cache.values():
            keys[target_index] = keys[source_index]
            values[target_index] = values[source_index]

    def _resized(self, cached: Tensor) -> Tensor:
        """A copy with room to grow, and without the rows that have left."""
        return pad(cached[: self.n_rows, :, : self._width - 1], (0, 0, 0, _capacity(self._width) - self._width + 1))


def _capacity(width: int) -> int:
    """The cache grows in small steps: most replies end long before the limit."""
    return aligned(width + max(8, width // 8))
