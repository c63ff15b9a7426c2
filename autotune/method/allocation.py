"""How many rollouts a prompt is worth in one round, when they are what the budget counts."""

import math
from itertools import count

WORTH_AVOIDING = -15.0  # a wrong reply with a lower log-probability, as any long one has, will not come again anyway
LEAST_TRIES = 4  # a first try that is right was mostly likely already: it is the later ones that teach
PRIOR_ROLLOUTS = 2  # the weight of the student's accuracy, against a prompt's own rollouts


def tries_for_student(accuracy: float) -> int:
    """For a student that learns from its own rollouts: until one more is worth less than the first on a new prompt.

    A rollout is worth p(1 - p), for a pass rate p: it has to be right, and then teaches what was unlikely. The prior on
    p is a beta distribution about the student's accuracy, and each failure moves it down. So a weak student gets few
    tries, and a strong one, whose failures are the only prompts left to learn from, gets many.
    """
    passes = PRIOR_ROLLOUTS * min(max(accuracy, 0.01), 0.99)

    def worth(n_failed: int) -> float:
        total = PRIOR_ROLLOUTS + n_failed
        return passes * (total - passes) / (total * (total + 1))

    return next(n_failed for n_failed in count(LEAST_TRIES) if worth(n_failed) < worth(0))


def tries_for_reference(coverage: float) -> int:
    """A prompt that the reference covers gets a trace within so many, 19 times in 20. The rest may never."""
    return math.ceil(coverage * math.log(20))
