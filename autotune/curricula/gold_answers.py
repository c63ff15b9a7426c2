"""How many of the pool's gold answers a round learns beside its traces, and what it buys because of them.

They cost nothing, and what a pretrained student learns by answering directly carries over to its reasoning.
"""

from autotune.method.history import History

ANSWERS_A_TRACE = 16


def next_positions(history: History, quota: int) -> range:
    """In the pool, which is gone through once, and again when its prompts change: new ones come first.

    The pool's end is spared, since the certificate side can be enlarged only with prompts that were never used.
    """
    edition = history.edition
    if not edition.ignores_spelling:  # such a pool may hold other spellings of held-out prompts
        return range(0)
    start = sum(
        round.n_gold for round in history.rounds if history.editions[round.plan.edition].digest == edition.digest
    )
    return range(start, min(start + ANSWERS_A_TRACE * quota, edition.n_unreserved))


def doubts_reasoning(history: History, retries: int) -> bool:
    """A student that has learned bare answers is often right after wrong reasoning, and failures do not show where.

    Retries would solve such a prompt with the reasoning in doubt, and unlabelled prompts are already chosen by doubt.
    """
    return any(round.n_gold for round in history.rounds) and not retries and not history.edition.n_unlabelled
