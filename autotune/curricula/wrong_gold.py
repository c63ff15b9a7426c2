"""Whether the failures that the student is sure of should wait.

Once a student is good, prompts with a wrong gold answer are many of its failures. The teacher fails them too, so what
is paid for them teaches nothing. They show by the student's being sure of another answer.
"""

from autotune.method.history import History

MIN_ANSWERS = 24  # of the teacher's, to judge by
MOST_DISPUTED = 1 / 4  # the share of those that may differ from gold


def doubts_gold(history: History) -> bool:
    """Once begun, this lasts until the config or the prompts change: its success hides what called for it."""
    if history.config.source.role != "teacher" or not history.configured.has_confidence or history.edition.n_unlabelled:
        return False
    planned_since = history.rounds[history.changed_at + 1 :]  # the round before these may have been in hand
    if any(round.plan.doubts_gold for round in planned_since):
        return True
    n_disputed = n_answers = 0
    for round in reversed(history.rounds[history.replaced_at :]):
        n_disputed += round.queried.n_first_wrong
        n_answers += max(0, round.queried.n_first_answers - round.sampled.n_unsure)  # count failures only
        if n_answers >= MIN_ANSWERS:
            return n_disputed > MOST_DISPUTED * n_answers
    return False
