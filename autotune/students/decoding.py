"""Batched decoding. Rows join the batch as others finish, and leave it for a while if memory runs short.

One loop drives either of two decoders: stock transformers, or the one in `fast`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from autotune import draws
from autotune.errors import AutoTuneError
from autotune.students.avoiding import Fork
from autotune.students.hardware import is_out_of_memory, release_memory
from autotune.students.tokens import Tokens
from autotune.types import Bools, Ints, Seeds

ROOM_TO_GROW = 256  # tokens that a new row is expected to write; most replies end long before their limit


class Decoder(Protocol):
    """A model and its cache, for a batch of rows."""

    can_refill: bool  # False: rows can be added only at the start

    @property
    def cached_tokens(self) -> int:
        """With padding."""

    def add_rows(self, prompts: Sequence[Tokens]) -> Tensor:
        """Read prompts that are sorted by length into new rows at the end, and return their first logits."""

    def keep_rows(self, wanted: Bools) -> Ints:
        """Drop the other rows. Return the indices of these, in the order that they now have."""

    def step(self, tokens: Tensor) -> Tensor:
        """Extend each row by its token, and return the next logits."""


class Decoded(NamedTuple):
    tokens: Tokens  # without the end-of-text token
    ended: bool  # False: it ran into its limit, or the prompt left no room
    log_prob: float  # under the sampling distribution, or for greedy decoding the model's own


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int
    max_bytes: int
    row_bytes: int  # a row's logits, and any recurrent state
    token_bytes: int  # a token's keys and values

    def n_bytes(self, n_rows: int | Ints, n_tokens: int | Ints) -> int | Ints:
        return n_rows * self.row_bytes + n_tokens * self.token_bytes


class Replies:
    """What each prompt's reply is so far. A token's draw follows from its seed and place, whatever the batch."""

    def __init__(
        self,
        prompts: Sequence[Tokens],
        limits: Ints,
        stops: Tokens,
        seeds: Seeds | None,
        temperature: float,
        forks: Sequence[Fork],
    ) -> None:
        self.prompts, self.limits, self.stops = prompts, limits, stops
        self.seeds, self.temperature = seeds, temperature
        self.forks = {row: fork for row, fork in enumerate(forks) if fork}  # rows that may yet write an avoided reply
        self.prompt_lengths = np.array([len(prompt) for prompt in prompts], np.int64)
        self.written = np.zeros((len(prompts), limits.max(initial=0)), np.int32)
        self.lengths = np.zeros(len(prompts), np.int64)
        self.log_probs = np.zeros(len(prompts))
        self.ended = np.zeros(len(prompts), bool)

    def sequence(self, row: int) -> Tokens:
        return self.prompts[row] + self.written[row, : self.lengths[row]].tolist()

    def can_go_on(self, rows: Ints, max_length: float) -> Bools:
        """Which of these are unfinished, and have at most `max_length` tokens with their prompts."""
        lengths = self.lengths[rows]
        return ~self.ended[rows] & (lengths < self.limits[rows]) & (self.prompt_lengths[rows] + lengths <= max_length)

    def waiting(self, max_length: float) -> Ints:
        """The rows that can go on. Sorted, like lengths share a batch and like prefixes lie side by side."""
        rows = np.flatnonzero(self.can_go_on(np.arange(len(self.prompts)), max_length)).tolist()
        sequences = {row: self.sequence(row) for row in rows}
        return np.array(sorted(rows, key=lambda row: (len(sequences[row]), sequences[row])), np.int64)

    def extend(self, rows: Ints, logits: Tensor) -> Tensor:
        """Choose each row's next token."""
        if self.seeds is None:
            tokens, log_probs = _likeliest(logits)
        else:
            seeds = draws.mix(self.seeds[rows], self.lengths[rows])
            forks = [self.forks.get(row, {}) for row in rows] if self.forks else []
            tokens, log_probs = _sample(logits.float() / self.temperature, seeds, forks)
        self.log_probs[rows] += log_probs.cpu().numpy()
        chosen = tokens.cpu().numpy()
        for row, token in zip(rows.tolist(), chosen.tolist(), strict=True) if self.forks else ():
            if branch := self.forks.pop(row, {}).get(token):
                self.forks[row] = branch.then
        self.written[rows, self.lengths[rows]] = chosen
        self.ended[rows] = np.isin(chosen, self.stops)
        self.lengths[rows] += ~self.ended[rows]
        return tokens

    def results(self) -> list[Decoded]:
        return [
            Decoded(tokens=self.written[i, :length].tolist(), ended=bool(self.ended[i]), log_prob=self.log_probs[i])
            for i, length in enumerate(self.lengths)
        ]


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's likeliest token, and its log-probability."""
    tokens = logits.max(1).indices
    return tokens, logits.log_softmax(1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]


def _sample(logits: Tensor, seeds: Seeds, forks: Sequence[Fork]) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability. Unlike `torch.multinomial`, each row has a seed of its own."""
    probabilities = logits.softmax(1)
    cumulative = (_steered(logits, forks).softmax(1) if any(forks) else probabilities).cumsum(1)
    uniform = torch.from_numpy(draws.uniform(seeds)).float().to(logits.device)
    thresholds = uniform[:, None] * cumulative[:, -1:]  # rounding leaves the total a little off 1
    tokens = torch.searchsorted(cumulative, thresholds).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _steered(logits: Tensor, forks: Sequence[Fork]) -> Tensor:
    changes = [(row, token, branch.log_weight) for row, fork in enumerate(forks) for token, branch in fork.items()]
    rows, tokens, log_weights = (torch.tensor(part, device=logits.device) for part in zip(*changes, strict=True))
    return logits.index_put((rows, tokens), log_weights, accumulate=True)


def decode(
    new_decoder: Callable[[], Decoder], replies: Replies, max_length: float, limits: BatchLimits, device: torch.device
) -> None:
    """Write each reply until it is finished or longer than `max_length`. Running out of memory loses no token."""
    while len(waiting := replies.waiting(max_length)):
        batch = _Batch(new_decoder(), replies, max_length, limits)
        try:
            batch.run(waiting)
            continue
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if limits.max_rows == 1:
                n_tokens = len(replies.sequence(batch.rows.item(0)))
                raise AutoTuneError(
                    f"The device ran out of memory on one sequence of {n_tokens:,} tokens. "
                    "Free some of its memory or use a larger device, and resume."
                ) from error
        limits = replace(limits, max_rows=max(1, len(batch.rows) // 2))
        del batch
        release_memory(device)


class _Batch:
    """The rows that one decoder holds."""

    def __init__(self, decoder: Decoder, replies: Replies, max_length: float, limits: BatchLimits) -> None:
        self.decoder, self.replies, self.max_length, self.limits = decoder, replies, max_length, limits
        self.rows = np.zeros(0, np.int64)  # for each of the decoder's rows, the index of its reply

    def run(self, waiting: Ints) -> None:
        """Until the batch is empty. Rows that were set aside, or never joined, are left for the next."""
        logits: list[Tensor] = []
        while True:
            if n_new := self._n_joining(waiting):
                new, waiting = waiting[:n_new], waiting[n_new:]
                self.rows = np.concatenate([self.rows, new])
                logits.append(self.decoder.add_rows([self.replies.sequence(row) for row in new]))
            tokens = self.replies.extend(self.rows, logits[0] if len(logits) == 1 else torch.cat(logits))
            wanted = self._staying()
            if not wanted.any():
                return
            kept = self.decoder.keep_rows(wanted)
            self.rows = self.rows[kept]
            logits = [self.decoder.step(tokens[kept])]

    def _n_joining(self, waiting: Ints) -> int:
        """As many as leave the others room to grow, provided that they are enough to be worth a pass of their own."""
        replies, limits, n_rows = self.replies, self.limits, len(self.rows)
        worthwhile = min(len(waiting), max(1, n_rows // 3))
        rows = waiting[: limits.max_rows - n_rows]
        if n_rows and not (self.decoder.can_refill and 0 < worthwhile <= len(rows)):
            return 0
        written = replies.lengths[rows]
        lengths = replies.prompt_lengths[rows] + np.minimum(replies.limits[rows], written + ROOM_TO_GROW)
        counts = np.arange(1, len(rows) + 1)
        n_tokens = self.decoder.cached_tokens + counts * np.maximum.accumulate(lengths)
        n_fitting = int(np.sum(limits.n_bytes(n_rows + counts, n_tokens) <= limits.max_bytes * 3 // 4))
        if not n_rows:
            return max(1, n_fitting)
        return n_fitting if n_fitting >= worthwhile else 0

    def _staying(self) -> Bools:
        """The unfinished rows. If the cache has outgrown its limit, the shortest are set aside, to be read again."""
        wanted = self.replies.can_go_on(self.rows, self.max_length)
        if self.limits.n_bytes(len(self.rows), self.decoder.cached_tokens) > self.limits.max_bytes:
            by_length = np.argsort(self.replies.lengths[self.rows], kind="stable")
            n_leaving = min(len(self.rows) // 4 + 1, int(wanted.sum()) - 1)
            wanted[by_length[wanted[by_length]][: max(0, n_leaving)]] = False
        return wanted
