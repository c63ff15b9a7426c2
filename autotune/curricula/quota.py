"""How many prompts a boosted phase accepts.

The paper takes this from the base learner's sample complexity, which nobody knows for a real student. Here it follows
the measured err_j: up within a phase until the model is a weak learner, and down again for the next phase.
"""

import math
from dataclasses import dataclass

from autotune.curricula.growing import PLATEAU_FLOOR
from autotune.method.history import Round

Phase = list[Round]
MIN_ESS = 30  # below this, err_j is too noisy to change a quota by


def n_served(phase: Phase) -> int:
    return sum(round.queried.n_served for round in phase)


def _reliable_error(phase: Phase) -> float | None:
    measured = phase[-1].measured
    return measured.err_j if measured.ess >= MIN_ESS else None


@dataclass(frozen=True)
class Quota:
    err_star: float
    least: int  # the first phase begins with this many
    is_fixed: bool  # by `weak_size`
    carry_over: bool

    def at_start(self, done: list[Phase]) -> int:
        """For the phase that follows these."""
        quota = self.least
        for phase in done:
            if not self.has_stalled(phase):  # or each such phase would multiply the cost of the next, for no gain
                quota = self._lowered(self.grown(quota, phase), phase)
        return quota

    def grown(self, quota: int, phase: Phase) -> int:
        """What the quota that a phase began with has become in its rounds so far."""
        for end in range(1, len(phase) + 1):
            so_far = phase[:end]
            err_j = _reliable_error(so_far)
            if self.is_fixed or err_j is None or err_j <= self.err_star:
                continue
            if n_served(so_far) >= quota and not self.has_stalled(so_far):
                quota = math.ceil(n_served(so_far) * (2 if err_j > 2 * self.err_star else 3 / 2))
        return quota

    def has_stalled(self, phase: Phase) -> bool:
        """Two doublings of what the learner trains on have not lowered an err_j that is too high."""
        n_carried = phase[0].n_traces - phase[0].queried.n_kept if self.carry_over else 0
        curve = [
            (n_carried + n_served(phase[: i + 1]), round.measured.err_j or 0.0)
            for i, round in enumerate(phase)
            if not (round.queried.halt or round.sampled.aborted)
        ]
        if not curve or (size := curve[-1][0]) < PLATEAU_FLOOR:
            return False
        early, late = [err for n, err in curve if 4 * n <= size], [err for n, err in curve if 4 * n > size]
        return bool(early) and min(late) >= min(early) > self.err_star

    def _lowered(self, quota: int, phase: Phase) -> int:
        """A learner that carries over loses nothing by starting low. A fresh one starts again at each increase."""
        err_j = _reliable_error(phase)
        if err_j is None or err_j > self.err_star:
            return quota
        share = 1 / 2 if self.carry_over else max(1 / 2, err_j / self.err_star)
        return max(self.least, math.ceil(quota * share))
