"""How many prompts a boosted phase accepts, and when it trains more instead.

The paper takes the quota from the base learner's sample complexity, which nobody knows for a real student. Here it
follows the measured err_j: up within a phase until the model is good enough, and down again for the next phase.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from autotune.curricula.growing import PLATEAU_FLOOR
from autotune.method.bounds import standard_error
from autotune.method.history import Round

Phase = list[Round]
MIN_ESS = 30  # below this, err_j is too noisy to change a quota by


def n_served(phase: Phase) -> int:
    return sum(round.queried.n_served for round in phase)


def last_purchase(phase: Phase) -> Round:
    """The latest round that did more than train. A phase begins with one."""
    return next(round for round in reversed(phase) if not round.plan.train_more)


def _reliable_err_j(round: Round) -> float | None:
    return round.measured.err_j if round.measured.ess >= MIN_ESS else None


def _has_improved(before: Round, after: Round) -> bool:
    """The later model's own error is lower by more than its sampling noise."""
    errors, n = (before.measured.model_error, after.measured.model_error), after.measured.n_scored
    return errors[0] - errors[1] > math.hypot(*(standard_error(round(error * n), n) for error in errors))


@dataclass(frozen=True)
class Quota:
    err_star: float
    excused: Collection[int]  # rounds whose model is good enough, whatever its err_j
    least: int  # the first phase begins with this many
    is_fixed: bool  # by `weak_size`
    carry_over: bool

    def at_start(self, done: list[Phase]) -> int:
        """For the phase that follows these."""
        quota = self.least
        for phase in done:
            if not self.has_stalled(phase):  # or each such phase would multiply the cost of the next, for no gain
                quota = self._lowered(self.grown(quota, phase), phase[-1])
        return quota

    def grown(self, quota: int, phase: Phase) -> int:
        """What the quota that a phase began with has become in its rounds so far."""
        for end, round in enumerate(phase, start=1):
            so_far, err_j = phase[:end], _reliable_err_j(round)
            if self.is_fixed or err_j is None or not self.falls_short(round) or self.is_undertrained(so_far):
                continue
            if n_served(so_far) >= quota and not self.has_stalled(so_far):
                quota = math.ceil(n_served(so_far) * (2 if err_j > 2 * self.err_star else 3 / 2))
        return quota

    def falls_short(self, round: Round) -> bool:
        """Its model is not yet good enough to end a phase."""
        return (round.measured.err_j or 0.0) > self.err_star and round.plan.round not in self.excused

    def is_undertrained(self, phase: Phase) -> bool:
        """Training is cheaper than traces. Once it stops helping, try it again when the phase's traces have doubled."""
        if phase[-1].trained.fitted or not self.falls_short(phase[-1]):
            return False
        extra = [i for i, round in enumerate(phase) if round.plan.train_more]
        if not extra:
            return True
        i = extra[-1]
        return _has_improved(phase[i - 1], phase[i]) or n_served(phase) >= max(1, 2 * n_served(phase[:i]))

    def has_stalled(self, phase: Phase) -> bool:
        """Two doublings of what the learner trains on have not lowered an err_j that is too high."""
        n_carried = phase[0].n_traces - phase[0].queried.n_kept if self.carry_over else 0
        curve = [
            (n_carried + n_served(phase[:end]), round.measured.err_j or 0.0)
            for end, round in enumerate(phase, start=1)
            if not (round.queried.halt or round.sampled.aborted)
        ]
        if not curve or (size := curve[-1][0]) < PLATEAU_FLOOR:
            return False
        early, late = [err for n, err in curve if 4 * n <= size], [err for n, err in curve if 4 * n > size]
        return bool(early) and min(late) >= min(early) > self.err_star

    def _lowered(self, quota: int, last: Round) -> int:
        """A learner that carries over loses nothing by starting low. A fresh one needs most of its quota again."""
        err_j = _reliable_err_j(last)
        if err_j is None or err_j > self.err_star:
            return quota
        share = 1 / 2 if self.carry_over else max(1 / 2, err_j / self.err_star)
        return max(self.least, math.ceil(quota * share))
