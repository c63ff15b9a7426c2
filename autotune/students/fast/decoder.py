"""A `Decoder` that prefills each shared prefix once, takes new rows at any time, and drops finished ones."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from autotune.students.fast.attention import flat_logits, tree_attention
from autotune.students.fast.cache import CacheBlock
from autotune.students.fast.tree import Tree, gather_paths
from autotune.students.tokens import Tokens, batches_by_tokens
from autotune.types import Bools, Ints


class FastDecoder:
    """It prefills `block_tokens` at a time, each time into a block of cache, and steps all blocks together."""

    can_refill = True

    def __init__(self, module: Any, block_tokens: int = 1024) -> None:
        self.module, self.device = module, module.device
        self.block_tokens = block_tokens
        self.blocks: list[CacheBlock] = []

    @property
    def cached_tokens(self) -> int:
        return sum(block.n_rows * block.capacity for block in self.blocks)

    @property
    def token_bytes(self) -> int:
        """0 if the model has never called our attention."""
        return sum(cached[0, :, 0].nbytes for pair in self.blocks[0].layers.values() for cached in pair)

    def add_rows(self, prompts: Sequence[Tokens]) -> Tensor:
        # Copies of a prompt are prefilled once, so they count once and stay in one block.
        first_copies = [i for i in range(len(prompts)) if i == 0 or prompts[i] != prompts[i - 1]]
        batches = batches_by_tokens([len(prompts[i]) for i in first_copies], self.block_tokens)
        bounds = [first_copies[batch.start] for batch in batches] + [len(prompts)]
        prefills = [_Prefill(prompts[start:end], self.device) for start, end in pairwise(bounds)]
        self.blocks += [prefill.block for prefill in prefills]
        with tree_attention(self.module):
            return torch.cat([prefill.run(self.module) for prefill in prefills])

    def keep_rows(self, wanted: Bools) -> Ints:
        kept, start = [], 0
        for block in self.blocks:
            end = start + block.n_rows
            kept.append(start + block.keep_rows(wanted[start:end]))
            start = end
        self.blocks = [
            CacheBlock.joined(group) if len(group) > 1 or group[0].is_ill_fitting else group[0]
            for group in self._groups_to_join()
        ]
        return np.concatenate(kept)

    def _groups_to_join(self) -> list[list[CacheBlock]]:
        """Each block costs every layer a dozen calls, so neighbours are joined where that adds little padding."""
        groups: list[list[CacheBlock]] = []
        for block in self.blocks:
            if block.n_rows and groups and _padding([*groups[-1], block]) <= self.block_tokens // 4:
                groups[-1].append(block)
            elif block.n_rows:
                groups.append([block])
        return groups

    def step(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            block.begin_step()
        positions = torch.cat([block.positions for block in self.blocks])
        with tree_attention(self.module):
            return flat_logits(self.module, layout=self, tokens=tokens, positions=positions)

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The `Layout` of a step: each block attends to its own cache."""
        if len(self.blocks) == 1:
            return self.blocks[0].attend(layer, query, key, value, scale)
        sizes = [block.n_rows for block in self.blocks]
        parts = zip(self.blocks, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        return torch.cat([block.attend(layer, q, k, v, scale) for block, q, k, v in parts])


def _padding(blocks: Sequence[CacheBlock]) -> int:
    width = max(block.width for block in blocks)
    return sum(block.n_rows * (width - block.width) for block in blocks)


class _Prefill:
    """Reads some prompts into a new block."""

    def __init__(self, prompts: Sequence[Tokens], device: torch.device) -> None:
        distinct = sorted({tuple(prompt) for prompt in prompts})
        index_of = {prompt: i for i, prompt in enumerate(distinct)}
        self.tree = Tree([list(prompt) for prompt in distinct], device)
        self.block = CacheBlock(np.array([len(prompt) for prompt in prompts]), device)
        width = self.tree.width
        sequence_of_row = torch.tensor([index_of[tuple(prompt)] for prompt in prompts], device=device)
        self.paths = pad(self.tree.paths[sequence_of_row, :width], (0, self.block.capacity - width))

    def run(self, module: Any) -> Tensor:
        """Fill the cache, and return each row's first logits."""
        lengths = torch.from_numpy(self.block.lengths).to(self.paths.device)
        last_nodes = self.paths.gather(1, lengths[:, None] - 1)[:, 0]
        distinct_nodes, index_of_row = last_nodes.unique(return_inverse=True)
        tree = self.tree
        logits = flat_logits(module, layout=self, tokens=tree.tokens, positions=tree.positions, at=distinct_nodes)
        return logits[index_of_row]

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The `Layout` of the prefill: the tree's attention, with the keys and values cached on the way."""
        self.block.store(layer, gather_paths(key, self.paths), gather_paths(value, self.paths))
        return self.tree.attend(layer, query, key, value, scale)
