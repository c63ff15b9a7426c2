"""Batched decoding. One loop drives either of two decoders: the fast one, or stock transformers."""

from collections.abc import Sequence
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
    attend_by_products,
    by_tokens,
    logits_at,
    prefers_products,
    tree_attention,
)
from autotune.types import Ints, Seeds

_HEADROOM = 16  # tokens by which the cache grows: most replies end long before the limit


class Decoder(Protocol):
    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        """Read the prompts; give the first logits of each row."""

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Go on with `rows` alone, in that order, each extended by its token."""


class _Prefill(Tree):
    """A run of distinct prompts that leaves its keys and values in the rows that begin with them."""

    def __init__(self, prompts: Sequence[Tokens], decoder: "FastDecoder", first_row: int, owners: Tensor) -> None:
        super().__init__(prompts, owners.device)
        self.decoder, self.rows, self.owners = decoder, slice(first_row, first_row + len(owners)), owners

    def saw(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        lengths = self.decoder.lengths
        if layer not in self.decoder.cache:
            room = int(lengths.max()) + _HEADROOM
            self.decoder.cache[layer] = [s.new_zeros(len(lengths), s.shape[1], room, s.shape[3]) for s in (key, value)]
        for kept, state in zip(self.decoder.cache[layer], (key, value), strict=True):
            kept[self.rows, :, : state.shape[2]] = state if len(state) == len(self.owners) else state[self.owners]


class FastDecoder:
    """Reads each shared prefix once, writes its cache in place, and spends nothing on finished rows."""

    def __init__(self, network: Any, chunk_tokens: int) -> None:
        self.network, self.chunk_tokens = network, chunk_tokens
        self.cache: dict[torch.nn.Module, list[Tensor]] = {}

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        device = self.network.device
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        firsts = [i for i in range(len(prompts)) if i == 0 or prompts[i] != prompts[i - 1]]
        copies = torch.tensor(np.diff([*firsts, len(prompts)]), device=device)
        logits = []
        for chunk in by_tokens([len(prompts[i]) for i in firsts], self.chunk_tokens):
            owners = torch.repeat_interleave(copies[chunk])
            tree = _Prefill([prompts[i] for i in firsts[chunk]], self, firsts[chunk.start], owners)
            ends = tree.paths.gather(1, self.lengths[firsts[chunk], None] - 1)[:, 0]
            with tree_attention(self.network):
                logits.append(logits_at(self.network, tree, tree.tokens, tree.positions, ends)[owners])
        return torch.cat(logits)

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        self.index = torch.arange(len(rows), device=rows.device)
        moved = self.index[rows != self.index]
        self.lengths = self.lengths[rows]
        width = int(self.lengths.max()) + 1
        for states in self.cache.values():
            for i, kept in enumerate(states):
                if len(moved):
                    kept[moved] = kept[rows[moved]]
                if kept.shape[2] < width:
                    states[i] = pad(kept[: len(rows)], (0, 0, 0, max(_HEADROOM, width // 4)))
        self.width, self.biases = width, dict[int, Tensor]()
        with tree_attention(self.network):
            logits = logits_at(self.network, self, tokens, self.lengths)
        self.lengths = self.lengths + 1
        return logits

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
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

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        self.rows = self.rows[rows]  # finished rows stay in the batch: not every kind of cache can drop them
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
        return output.logits[:, -1].float()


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
            tokens, log_prob = _draw(logits / temperature, draws.mix(seeds[live], t))
            log_probs[live] += log_prob.cpu().numpy()
        written[live, t] = tokens.cpu().numpy()
        ended[live] = np.isin(written[live, t], stops)
        lengths[live] += ~ended[live]
        going = ~ended[live] & (t + 1 < limits[live])
        if not going.any():
            break
        # The last rows fill the places of finished ones, so that little of the cache moves.
        rows = np.arange(going.sum())
        rows[~going[: len(rows)]] = np.flatnonzero(going[len(rows) :]) + len(rows)
        live, kept = live[rows], torch.from_numpy(rows).to(tokens.device)
        logits = decoder.step(tokens[kept], kept)
    return [Decoded(written[i, : lengths[i]].tolist(), bool(ended[i]), log_probs[i]) for i in range(len(prompts))]


def _draw(logits: Tensor, seeds: Seeds) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution at its keyed draw."""
    probabilities = logits.softmax(1)
    cumulative = probabilities.cumsum(1)
    targets = torch.from_numpy(draws.uniform(seeds)).float().to(logits.device)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
