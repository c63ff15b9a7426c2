"""How sure a student is of each answer, from 0 to 1. It sees neither gold nor a verdict, so any prompt can have one.

- A model with probabilities: that of its whole greedy reply, which decoding gives anyway.
- A model that can only sample: the share of its samples that give its greedy answer.
- A vote of greedy members: the mean of their scores, with 0 for a member that answers otherwise.
- A vote of samples (Algorithm 3): the share of further samples that give the vote's answer.

A reply that states no answer has 0. Scores rank one model's answers, and are not its chances of being right.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.method.batch import PromptBatch, Replies
from autotune.method.voting import GreedyRule, Rule, mixture
from autotune.types import Bools, Floats, Ints, Texts

N_SAMPLES = 16


class Answered(NamedTuple):
    replies: Replies
    confidence: Floats


def answer_with_confidence(batch: PromptBatch, rule: Rule, members: Sequence[int]) -> Answered:
    """The members' vote on each prompt, and its score. Greedy replies are taken from `batch.known`, or put there."""
    if not isinstance(rule, GreedyRule):
        vote = rule.vote(batch, members)
        return Answered(vote, _agreement_of_samples(batch, members, batch.all_rows, vote.answers))
    scores = {}
    for model in dict.fromkeys(members):  # which take turns in memory
        batch.known[model] = batch.greedy(model, batch.all_rows)
        scores[model] = greedy_confidence(batch, model, batch.all_rows)
    vote, total = rule.vote(batch, members), np.zeros(len(batch.prompts))
    for model, n_votes in Counter(members).items():
        total += n_votes * scores[model] * _agree(batch, batch.known[model].answers, vote.answers)
    return Answered(vote, total / len(members))


def greedy_confidence(batch: PromptBatch, model: int, rows: Ints) -> Floats:
    """One model's score for its greedy reply to each of these prompts."""
    replies = batch.greedy(model, rows)
    match batch.models(model).evidence:
        case "probability" if replies.log_probs is not None:
            return np.exp(replies.log_probs).clip(max=1)
        case "probability":
            inputs = [batch.prompts[row].input for row in rows]
            return np.exp(batch.models(model).log_probs(inputs, replies.texts.tolist()))
        case "samples":
            return _agreement_of_samples(batch, [model], rows, replies.answers)
    return np.ones(len(rows))


def _agreement_of_samples(batch: PromptBatch, members: Sequence[int], rows: Ints, answers: Texts) -> Floats:
    samples = mixture(batch, members, rows, np.arange(N_SAMPLES), "confidence")
    return _agree(batch, samples.answers, answers.repeat(N_SAMPLES)).reshape(-1, N_SAMPLES).mean(1)


def _agree(batch: PromptBatch, some: Texts, others: Texts) -> Bools:
    """As votes are pooled. No answer agrees with nothing."""
    forms = {answer: batch.verifier.normalise(answer) for answer in {*some, *others} - {None}}
    pairs = zip(some, others, strict=True)
    return np.array([None not in (one, other) and forms[one] == forms[other] for one, other in pairs], bool)
