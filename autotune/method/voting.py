"""When a model counts as right on a prompt, and how an ensemble answers.

`GreedyRule` is Algorithm 1's rule and `SampledRule` is Algorithm 3's. A vote sees answers alone, never the
verifier's verdict or the gold answer.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Protocol

import numpy as np
from scipy.special import bdtr, comb

from autotune.method.batch import PromptBatch, Replies
from autotune.types import Bools, Floats, Ints, Prompt


class Rule(Protocol):
    def passes(self, batch: PromptBatch, model: int, rows: Ints) -> Bools:
        """Whether `model` counts toward the rank of each of these prompts."""

    def representatives(self, batch: PromptBatch) -> Ints:
        """For each row, the row whose rollouts serve to rank it."""

    def vote(self, batch: PromptBatch, members: Sequence[int]) -> Replies: ...

    def count_right_samples(self, batch: PromptBatch, members: Sequence[int]) -> Ints | None:
        """For a mixture: how many of `ACCURACY_SAMPLES` draws are right on each prompt."""


def plurality(batch: PromptBatch, n_voters: int, cast: Callable[[int, Ints], Replies]) -> Replies:
    """The most frequent normalised answer; the earliest wins a tie. Prompts leave as soon as they are decided."""
    if n_voters == 1:
        return cast(0, batch.all_rows)
    codes = np.full((len(batch.prompts), n_voters), -1)  # -1 abstains
    support = np.zeros(codes.shape, np.int64)
    answers, texts = np.full(codes.shape, None), np.full(codes.shape, "", object)
    forms: dict[str, int] = {}
    coded: dict[Any, int] = {None: -1}
    live = batch.all_rows
    for v in range(n_voters):
        ballots = cast(v, live)
        answers[live, v], texts[live, v] = ballots.answers, ballots.texts
        for answer in set(cast_answers := ballots.answers.tolist()) - coded.keys():
            coded[answer] = forms.setdefault(batch.verifier.normalise(answer), len(forms))
        codes[live, v] = list(map(coded.__getitem__, cast_answers))
        same = (codes[live] == codes[live, v, None]) & (codes[live] >= 0)
        support[live] += same
        support[live, v] = same.sum(1)
        if 2 * (v + 1) > n_voters:
            leader = codes[live, support[live].argmax(1)]
            runner_up = np.where(codes[live] == leader[:, None], 0, support[live]).max(1)
            live = live[support[live].max(1) <= runner_up + n_voters - v - 1]
            if not len(live):
                break
    winners = (batch.all_rows, support.argmax(1))
    return Replies(answers[winners], texts[winners])


def first_draws(prompts: Sequence[Prompt]) -> Ints:
    """For each row, the first that has the same prompt. A built-in problem may draw a prompt many times."""
    keys = np.array([prompt.key for prompt in prompts], np.uint64)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


class GreedyRule:
    def passes(self, batch: PromptBatch, model: int, rows: Ints) -> Bools:
        replies = batch.greedy(model, rows)
        if len(rows) == len(batch.prompts):
            batch.known[model] = replies
        return batch.correct(rows, replies.answers)

    def representatives(self, batch: PromptBatch) -> Ints:
        return first_draws(batch.prompts)

    def vote(self, batch: PromptBatch, members: Sequence[int]) -> Replies:
        earlier: dict[int, tuple[Ints, Replies]] = {}  # a model may vote several times, and is asked once

        def cast(v: int, rows: Ints) -> Replies:
            if members[v] not in earlier:
                earlier[members[v]] = rows, batch.greedy(members[v], rows)
            asked, replies = earlier[members[v]]
            places = np.searchsorted(asked, rows)  # prompts only ever leave a vote
            return Replies(replies.answers[places], replies.texts[places])

        return plurality(batch, len(members), cast)

    def count_right_samples(self, batch: PromptBatch, members: Sequence[int]) -> None:
        return None


ACCURACY_SAMPLES = 64


class SampledRule:
    M = 40  # the fewest rollouts that meet both conditions, in the paper's C.2.2 and C.2.4
    NEEDED = 36  # 9/10 of them: equation 17

    def __init__(self, epsilon: float) -> None:
        self.n_votes = next(n for n in count(1, 2) if bdtr(n // 2, n, 3 / 5) <= epsilon)  # Remark 3.7

    def passes(self, batch: PromptBatch, model: int, rows: Ints) -> Bools:
        right, drawn = np.zeros((2, len(rows)), np.int64)
        while True:
            # The most rollouts that cannot overshoot the decision; first just one, in case the model is certain.
            more = np.minimum(self.NEEDED - right, self.M - self.NEEDED + 1 - (drawn - right))
            more[drawn == 0] = 1
            if more.max() <= 0:
                return right >= self.NEEDED
            for size in np.unique(more[more > 0]):
                group = np.flatnonzero(more == size)
                seeds = batch.seeds(rows[group], drawn[group, None] + np.arange(size), "rank", model)
                rollouts = batch.sample(model, rows[group], seeds)
                correct = batch.correct(rows[group].repeat(size), rollouts.answers).reshape(-1, size).sum(1)
                certain = (
                    size == 1 and rollouts.log_probs is not None and (rollouts.log_probs == 0) & (drawn[group] == 0)
                )
                right[group] += correct * np.where(certain, self.M, 1)
                drawn[group] += np.where(certain, self.M, size)

    def representatives(self, batch: PromptBatch) -> Ints:
        """Each draw of a prompt has its own estimate, as in equation 17."""
        return batch.all_rows

    def vote(self, batch: PromptBatch, members: Sequence[int]) -> Replies:
        majority = self.n_votes // 2 + 1  # no prompt is decided by fewer, so these are drawn in one batch
        early = mixture(batch, members, batch.all_rows, np.arange(majority), "vote")

        def cast(v: int, rows: Ints) -> Replies:
            if v < majority:
                return Replies(early.answers[v::majority], early.texts[v::majority])
            return mixture(batch, members, rows, np.array([v]), "vote")

        return plurality(batch, self.n_votes, cast)

    def count_right_samples(self, batch: PromptBatch, members: Sequence[int]) -> Ints:
        replies = mixture(batch, members, batch.all_rows, np.arange(ACCURACY_SAMPLES), "spread")
        return (
            batch.correct(batch.all_rows.repeat(ACCURACY_SAMPLES), replies.answers).reshape(-1, ACCURACY_SAMPLES).sum(1)
        )


def mixture(batch: PromptBatch, members: Sequence[int], rows: Ints, samples: Ints, purpose: str) -> Replies:
    """Draws from the uniform mixture of `members`, flattened row by row."""
    chosen = np.array(members)[batch.seeds(rows, samples, purpose, "member").ravel() % len(members)]
    seeds, rows = batch.seeds(rows, samples, purpose).reshape(-1, 1), rows.repeat(len(samples))
    answers, texts = np.full((2, len(rows)), None)
    for model in np.unique(chosen).tolist():
        own = np.flatnonzero(chosen == model)
        rollouts = batch.sample(model, rows[own], seeds[own])
        answers[own], texts[own] = rollouts.answers, rollouts.texts
    return Replies(answers, texts)


def pass_at_k(right: Ints) -> Floats:
    """The unbiased estimate, for k = 1, 2, 4, ... up to half of `ACCURACY_SAMPLES`."""
    k = 2 ** np.arange(int(np.log2(ACCURACY_SAMPLES)))
    return 1 - (comb(ACCURACY_SAMPLES - right[:, None], k) / comb(ACCURACY_SAMPLES, k)).mean(0)
