"""Sampling without replacement: replies that are known to be wrong get no probability, and the rest keep their odds.

A student that has learned from its own right answers is sure of its wrong ones too, and would repeat them at each try.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autotune.students.tokens import Tokens

LEAST_ESCAPE = 1e-7  # the precision of float32: a token that seems certain may still have rivals


class Branch(NamedTuple):
    """Where a token leads, in the prefix tree of the replies to avoid."""

    log_weight: float  # to add to its logit: the share of what follows it that is still allowed
    then: Fork


Fork = dict[int, Branch]  # by next token. A token that is not here leaves the tree.


def fork_of(replies: Sequence[tuple[Tokens, Sequence[float]]]) -> Fork:
    """The tree's root. Each reply is its tokens, up to its end-of-text token, with the log-probability of each."""
    forks: list[Fork] = [{} for _ in replies]  # each reply's, just after the place in hand
    allowed = [0.0] * len(replies)  # and the share of the probability from there that is not avoided
    for place in reversed(range(max((len(tokens) for tokens, _ in replies), default=0))):
        by_prefix = defaultdict(list)
        for i, (tokens, _) in enumerate(replies):
            if place < len(tokens):
                by_prefix[tuple(tokens[:place])].append(i)
        for members in by_prefix.values():
            by_token = {replies[i][0][place]: i for i in members}
            fork = {t: Branch(math.log(allowed[i]) if allowed[i] else -math.inf, forks[i]) for t, i in by_token.items()}
            odds = [(math.exp(replies[i][1][place]), allowed[i]) for i in by_token.values()]
            left = max(LEAST_ESCAPE, 1 - sum(p for p, _ in odds)) + sum(p * share for p, share in odds)
            for i in members:
                forks[i], allowed[i] = fork, left
    return forks[0] if forks else {}
