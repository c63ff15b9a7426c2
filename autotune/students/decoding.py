"""Batched decoding. One loop drives either of two decoders: the fast one, or stock transformers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from autotune import draws
from autotune.students.tree import (
    Tokens,
    Tree,
    aligned,
    along,
    attend_by_products,
    by_tokens,
    logits_at,
    prefers_products,
    tree_attention,
)
from autotune.types import Bools, Ints, Seeds


class Decoder(Protocol):
    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        """Read the prompts; give the first logits of each row."""

    def keep(self, going: Bools) -> Ints:
        """Drop the rows that are not going on; give the others, in their new order."""

    def step(self, tokens: Tensor) -> Tensor:
        """Extend each row by its token."""


class _Block:
    """Rows of like length. They are read together and have a cache of their own, so that little of it is padding."""

    def __init__(self, prompts: Sequence[Tokens], device: torch.device) -> None:
        distinct = {prompt: i for i, prompt in enumerate(sorted(set(map(tuple, prompts))))}
        self.tree = Tree(list(map(list, distinct)), device)
        self.owners = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.cache: dict[torch.nn.Module, list[Tensor]] = {}

    def read(self, network: Any) -> Tensor:
        tree = self.tree
        self.paths = pad(tree.paths[self.owners, : tree.width], (0, _room(tree.width) - tree.width))
        ends, owners = self.paths.gather(1, self.lengths[:, None] - 1)[:, 0].unique(return_inverse=True)
        return logits_at(network, self, tree.tokens, tree.positions, ends)[owners]

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attention while the prompts are read."""
        self.cache[layer] = [along(self.paths, key), along(self.paths, value)]
        return self.tree.attend(layer, query, key, value, scale)

    def keep(self, going: Bools) -> Ints:
        """Ready the cache for a step. The last rows fill the places of finished ones, so that little of it moves."""
        rows = np.arange(going.sum())
        gaps = np.flatnonzero(~going[: len(rows)])
        rows[gaps] = np.flatnonzero(going[len(rows) :]) + len(rows)
        self.lengths = self.lengths[rows]
        self.index = torch.arange(len(rows), device=self.lengths.device)
        self.width = int(self.lengths.max()) + 1 if len(rows) else 0
        self.biases: dict[int, Tensor] = {}
        targets, sources = self.index[gaps], torch.from_numpy(rows[gaps]).to(self.index.device)
        for states in self.cache.values():
            for i, kept in enumerate(states):
                if len(gaps):
                    kept[targets] = kept[sources]
                if kept.shape[2] < self.width:
                    states[i] = pad(kept[: len(rows)], (0, 0, 0, _room(self.width) - kept.shape[2]))
        return rows

    def extend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attention for one new token on each row."""
        by_products = prefers_products(query)  # which would copy a slice of the cache, so they read all of it
        keys, values = (kept[: len(query), :, : None if by_products else self.width] for kept in self.cache[layer])
        keys[self.index, :, self.lengths] = key
        values[self.index, :, self.lengths] = value
        # Query heads that share a key head pose as one head's several queries, so no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))
        if (heads := key.shape[1]) not in self.biases:
            unwritten = torch.arange(keys.shape[2], device=key.device) > self.lengths[:, None, None, None]
            self.biases[heads] = torch.where(unwritten, -torch.inf, 0).to(key.dtype).repeat(1, heads, 1, 1)
        if by_products:
            return attend_by_products(grouped, keys, values, self.biases[heads].flatten(0, 1), scale).flatten(1, 2)
        return sdpa(grouped, keys, values, attn_mask=self.biases[heads], scale=scale).flatten(1, 2)


def _room(width: int) -> int:
    """The cache grows in small steps: most replies end long before the limit."""
    return aligned(width + max(8, width // 8))


class FastDecoder:
    """Reads each shared prefix once, writes its cache in place, and spends nothing on finished rows."""

    def __init__(self, network: Any, block_tokens: int) -> None:
        self.network, self.block_tokens = network, block_tokens

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        firsts = [i for i in range(len(prompts)) if i == 0 or prompts[i] != prompts[i - 1]]
        cuts = [firsts[run.start] for run in by_tokens([len(prompts[i]) for i in firsts], self.block_tokens)]
        self.blocks = [_Block(prompts[a:b], self.network.device) for a, b in pairwise([*cuts, len(prompts)])]
        with tree_attention(self.network):
            return torch.cat([block.read(self.network) for block in self.blocks])

    def keep(self, going: Bools) -> Ints:
        cuts = pairwise(np.cumsum([0, *(len(block.lengths) for block in self.blocks)]))
        rows = [a + block.keep(going[a:b]) for block, (a, b) in zip(self.blocks, cuts, strict=True)]
        self.blocks = [block for block in self.blocks if len(block.lengths)]
        return np.concatenate(rows)

    def step(self, tokens: Tensor) -> Tensor:
        with tree_attention(self.network):
            logits = logits_at(self.network, self, tokens, torch.cat([block.lengths for block in self.blocks]))
        for block in self.blocks:
            block.lengths = block.lengths + 1
        return logits

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        sizes = [len(block.lengths) for block in self.blocks]
        parts = zip(self.blocks, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        return torch.cat([block.extend(layer, q, k, v, scale) for block, q, k, v in parts])


class StockDecoder:
    """For architectures that the fast path does not fit: the calls that transformers' `generate` makes."""

    def __init__(self, network: Any) -> None:
        self.network = network

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        width, device = max(map(len, prompts)), self.network.device
        self.mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        self.rows = torch.arange(len(prompts), device=device)
        self.cache: Any = None
        return self._forward(torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device))

    def keep(self, going: Bools) -> Ints:
        self.rows = self.rows[going]  # finished rows stay in the batch: not every kind of cache can drop them
        return np.flatnonzero(going)

    def step(self, tokens: Tensor) -> Tensor:
        column = tokens.new_zeros(len(self.mask), 1)
        column[self.rows, 0] = tokens
        self.mask = pad(self.mask, (0, 1), value=1)
        return self._forward(column)[self.rows]

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        limit = getattr(self.network.config, "max_position_embeddings", None)
        output = self.network(
            input_ids=tokens,
            attention_mask=self.mask,
            position_ids=positions.clamp(max=limit - 1) if limit else positions,
            use_cache=True,
            logits_to_keep=1,
            cache=self.cache,
        )
        self.cache = output.cache
        return output.logits[:, -1]


class Decoded(NamedTuple):
    tokens: Tokens  # without the end-of-text token
    ended: bool
    log_prob: float  # under the sampling distribution; 0 for greedy decoding


def decode(
    decoder: Decoder, prompts: Sequence[Tokens], limits: Ints, stops: Tokens, seeds: Seeds | None, temperature: float
) -> list[Decoded]:
    """Continue each prompt, greedily or by its own seed, for at most its limit of tokens."""
    written = np.zeros((len(prompts), limits.max()), np.int64)
    lengths, log_probs = np.zeros(len(prompts), np.int64), np.zeros(len(prompts))
    ended = np.zeros(len(prompts), bool)
    live = np.arange(len(prompts))
    logits = decoder.start(prompts)
    for t in range(limits.max()):
        if seeds is None:
            tokens = logits.max(1).indices
        else:
            tokens, log_prob = _draw(logits.float() / temperature, draws.mix(seeds[live], t))
            log_probs[live] += log_prob.cpu().numpy()
        written[live, t] = tokens.cpu().numpy()
        ended[live] = np.isin(written[live, t], stops)
        lengths[live] += ~ended[live]
        going = ~ended[live] & (t + 1 < limits[live])
        if not going.any():
            break
        rows = decoder.keep(going)
        live, logits = live[rows], decoder.step(tokens[rows])
    return [Decoded(written[i, : lengths[i]].tolist(), bool(ended[i]), log_probs[i]) for i in range(len(prompts))]


def _draw(logits: Tensor, seeds: Seeds) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution at its keyed draw."""
    probabilities = logits.softmax(1)
    cumulative = probabilities.cumsum(1)
    targets = torch.from_numpy(draws.uniform(seeds)).float().to(logits.device)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
