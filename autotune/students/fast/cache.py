"""The key-value cache of a block of rows, and the attention of one new token on each row."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from autotune.types import Bools, Ints


@cache
def prefers_bags(device: torch.device) -> bool:
    """With one query a row, attention is two weighted sums of a table's rows, which is what `embedding_bag` does.

    On x86, its kernel takes a quarter of the time of the fused attention kernel, and half that of matrix products.
    """
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx2"))


class _Bags(NamedTuple):
    """For each query head of each row, the rows of a table to add up."""

    indices: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, n_key_heads: int, group_size: int, size: int, stride: int) -> _Bags:
        """Each key head has `stride` rows of the table, of which its `group_size` query heads use the first `size`."""
        starts = torch.arange(n_key_heads).repeat_interleave(group_size) * stride
        return cls((starts[:, None] + torch.arange(size)).flatten(), torch.arange(len(starts)) * size)

    def weighted_sums(self, table: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(
            self.indices, table.flatten(0, -2), self.offsets, mode="sum", per_sample_weights=weights.flatten()
        )


class CacheBlock:
    """Rows of like length, so that little of the cache is padding. It is written in place, and grows in steps."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.capacity = capacity_for(self.width)
        # For each layer: keys and values, each of shape [rows, heads, capacity, dim].
        self.layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}
        self._n_allocated = len(lengths)  # rows

    @property
    def n_rows(self) -> int:
        return len(self.lengths)

    @property
    def width(self) -> int:
        """Of the longest row, with the token that the next step adds."""
        return int(self.lengths.max()) + 1

    def store(self, layer: torch.nn.Module, keys: Tensor, values: Tensor) -> None:
        if prefers_bags(self.device):  # a score is a sum over `dim`, so the table has a row for each
            keys = keys.mT.contiguous().mT
        self.layers[layer] = keys, values

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        """Their rows in one new block, with room to grow. It empties them, a layer at a time, to spare memory."""
        new = cls(np.concatenate([block.lengths for block in blocks]), blocks[0].device)
        for layer in list(blocks[0].layers):
            keys, values = (new.zeros(like, i == 0) for i, like in enumerate(blocks[0].layers[layer]))
            start = 0
            for block in blocks:
                end, used = start + block.n_rows, block.width - 1
                for target, source in zip((keys, values), block.layers.pop(layer), strict=True):
                    target[start:end, :, :used] = source[: block.n_rows, :, :used]
                start = end
            new.layers[layer] = keys, values
        return new

    def zeros(self, like: Tensor, is_keys: bool) -> Tensor:
        _, n_heads, _, dim = like.shape
        if is_keys and prefers_bags(self.device):
            return like.new_zeros(self.n_rows, n_heads, dim, self.capacity).mT
        return like.new_zeros(self.n_rows, n_heads, self.capacity, dim)

    @property
    def is_ill_fitting(self) -> bool:
        """It is too short for the next step, or half of its rows have left."""
        return self.width > self.capacity or 2 * self.n_rows <= self._n_allocated

    def keep_rows(self, wanted: Bools) -> Ints:
        """The last rows take the places of those that leave, so that little of the cache moves."""
        n_kept = wanted.sum()
        gaps = np.flatnonzero(~wanted[:n_kept])
        fillers = np.flatnonzero(wanted[n_kept:]) + n_kept
        rows = np.arange(n_kept)
        rows[gaps] = fillers
        self.lengths = self.lengths[rows]
        if len(gaps):
            sources, targets = (torch.from_numpy(index).to(self.device) for index in (fillers, gaps))
            for pair in self.layers.values():
                for cached in pair:
                    cached[targets] = cached[sources]
        return rows

    def begin_step(self) -> None:
        """Work out what all layers share in this step."""
        self.positions = torch.from_numpy(self.lengths).to(self.device)
        self._row_index = torch.arange(self.n_rows, device=self.device)
        self._n_keys = self.capacity if prefers_bags(self.device) else self.width
        is_unwritten = torch.arange(self._n_keys, device=self.device) > self.positions[:, None, None, None]
        self._mask = torch.where(is_unwritten, -torch.inf, 0)
        self._bags: dict[torch.Size, tuple[_Bags, _Bags]] = {}
        self.lengths = self.lengths + 1

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The states are [rows, heads, dim]."""
        keys, values = (cached[: len(query), :, : self._n_keys] for cached in self.layers[layer])
        keys[self._row_index, :, self.positions] = key
        values[self._row_index, :, self.positions] = value
        # Query heads that share a key head are treated as several queries of one head, so that no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))
        self._mask = self._mask.to(query.dtype)
        if prefers_bags(self.device):
            return self._attend_by_bags(grouped, keys, values, scale).view(*query.shape[:2], -1)
        return scaled_dot_product_attention(grouped, keys, values, attn_mask=self._mask, scale=scale).flatten(1, 2)

    def _attend_by_bags(self, grouped: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        n_rows, n_heads, group_size, dim = grouped.shape
        if grouped.shape not in self._bags:
            self._bags[grouped.shape] = (
                _Bags.of(n_rows * n_heads, group_size, size=dim, stride=dim),
                _Bags.of(n_rows * n_heads, group_size, size=self.capacity, stride=self.capacity),
            )
        over_dim, over_tokens = self._bags[grouped.shape]
        scores = over_dim.weighted_sums(keys.mT, grouped).view(n_rows, n_heads, group_size, -1)
        weights = torch.add(self._mask, scores, alpha=scale or dim**-0.5).softmax(3)
        return over_tokens.weighted_sums(values, weights)


def capacity_for(width: int) -> int:
    """A little more, since most replies end long before their limit, and enough to fill whole vector registers."""
    return (width + max(8, width // 8) + 15) // 16 * 16
