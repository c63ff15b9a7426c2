"""Batched decoding. One loop drives either of two decoders: stock transformers, or the one in `fast`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from autotune import draws
from autotune.students.tokens import Tokens
from autotune.types import Bools, Ints, Seeds


class Decoder(Protocol):
    """A model and its key-value cache, for one batch."""

    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        """Read the prompts, and return each row's first logits."""

    def keep_rows(self, unfinished: Bools) -> Ints:
        """Drop the finished rows. Return the indices of the others, in the order that they now have."""

    def step(self, tokens: Tensor) -> Tensor:
        """Extend each row by its token, and return the next logits."""


class Decoded(NamedTuple):
    tokens: Tokens  # without the end-of-text token
    ended: bool  # False: it ran into its limit
    log_prob: float  # under the sampling distribution; 0 for greedy decoding

    @classmethod
    def empty(cls) -> "Decoded":
        """For a prompt that leaves no room for a reply."""
        return cls(tokens=[], ended=False, log_prob=0.0)


def decode(
    decoder: Decoder, prompts: Sequence[Tokens], limits: Ints, stops: Tokens, seeds: Seeds | None, temperature: float
) -> list[Decoded]:
    """Continue each prompt, greedily or by its own seed, until a token in `stops` or its limit of new tokens."""
    n_rows = len(prompts)
    written = np.zeros((n_rows, limits.max()), np.int64)
    lengths = np.zeros(n_rows, np.int64)
    log_probs = np.zeros(n_rows)
    ended = np.zeros(n_rows, bool)
    active = np.arange(n_rows)  # for each of the decoder's rows, the index of its prompt

    logits = decoder.prefill(prompts)
    for t in range(limits.max()):
        if seeds is None:
            tokens = logits.max(1).indices
        else:
            tokens, token_log_probs = _sample(logits.float() / temperature, draws.mix(seeds[active], t))
            log_probs[active] += token_log_probs.cpu().numpy()
        written[active, t] = tokens.cpu().numpy()
        ended[active] = np.isin(written[active, t], stops)
        lengths[active[~ended[active]]] += 1

        unfinished = ~ended[active] & (t + 1 < limits[active])
        if not unfinished.any():
            break
        rows = decoder.keep_rows(unfinished)
        active = active[rows]
        logits = decoder.step(tokens[rows])
    return [
        Decoded(tokens=written[i, : lengths[i]].tolist(), ended=bool(ended[i]), log_prob=log_probs[i])
        for i in range(n_rows)
    ]


def _sample(logits: Tensor, seeds: Seeds) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability. Unlike `torch.multinomial`, each row has a seed of its own."""
    probabilities = logits.softmax(1)
    cumulative = probabilities.cumsum(1)
    uniform = torch.from_numpy(draws.uniform(seeds)).float().to(logits.device)
    thresholds = uniform[:, None] * cumulative[:, -1:]  # rounding leaves the total a little off 1
    tokens = torch.searchsorted(cumulative, thresholds).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


class StockDecoder:
    """The calls that transformers' `generate` makes, on left-padded prompts. It suits any architecture."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        width = max(len(prompt) for prompt in prompts)

        def left_padded(rows: Sequence[Tokens]) -> Tensor:
            return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=self.module.device)

        self.attention_mask = left_padded([[1] * len(prompt) for prompt in prompts])
        self.active = torch.arange(len(prompts), device=self.module.device)
        self.cache: Any = None
        return self._forward(left_padded(prompts))

    def keep_rows(self, unfinished: Bools) -> Ints:
        # Finished rows stay in the batch, unread: not every kind of cache can drop them.
        self.active = self.active[unfinished]
        return np.flatnonzero(unfinished)

    def step(self, tokens: Tensor) -> Tensor:
        column = tokens.new_zeros(len(self.attention_mask), 1)
        column[self.active, 0] = tokens
        self.attention_mask = pad(self.attention_mask, (0, 1), value=1)
        return self._forward(column)[self.active]

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self.attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        max_positions = getattr(self.module.config, "max_position_embeddings", None)
        if max_positions:  # a finished row may run past the model's last position
            positions = positions.clamp(max=max_positions - 1)
        output = self.module(
            input_ids=tokens,
            attention_mask=self.attention_mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            cache=self.cache,
        )
        self.cache = output.cache
        return output.logits[:, -1]
