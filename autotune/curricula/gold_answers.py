"""How many of the pool's gold answers a round learns, beside its traces.

They cost nothing, and what a pretrained student learns by answering directly carries over to its reasoning.
"""

import math

from autotune.method.certificate import RESERVE_SHARE, can_enlarge
from autotune.method.history import History

ANSWERS_A_TRACE = 16


def next_positions(history: History, quota: int) -> range:
    """In the pool, which is gone through once, and again when its prompts change: new ones come first."""
    edition = history.edition
    start, end = sum(round.plan.n_gold for round in history.rounds_on_edition), edition.n_labelled
    if can_enlarge(history.config):  # which takes prompts from the pool's end, if they were never used
        end -= math.ceil(RESERVE_SHARE * (edition.n_labelled + edition.n_validation + edition.n_certificate))
    return range(start, min(start + ANSWERS_A_TRACE * quota, end))
