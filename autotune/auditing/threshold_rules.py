"""The rules of a certified share that hold whichever version wrote it. Like `Invariants`, they rest on the format."""

import math

import numpy as np

from autotune.auditing.checks import COSTS, StepCheck, require
from autotune.method.history import History
from autotune.method.records import Calibration, ThresholdLook
from autotune.method.thresholds import tally


def delta_left(history: History, series: int = 0) -> float:
    """What neither kind of look has taken."""
    looks = [own.look for own in history.certificates if own.look.series == series]
    tests = [] if series else [own.look for own in history.threshold_tests]
    spent = math.fsum(look.look_delta for kind in (looks, tests) for look in kind if not look.is_recheck)
    return history.config.delta - spent + 1e-12


class ThresholdRules(StepCheck):
    def check(self) -> None:
        history = self.run.history
        match record := self.step.record:
            case Calibration():
                self._move(record, number=len(history.calibrations), n_certificate=history.edition.n_certificate)
            case ThresholdLook():
                n_holdout = history.edition.n_certificate + history.edition.n_unscorable
                self._move(record, number=len(history.threshold_tests), n_holdout=n_holdout)
                self._level(record)
            case _:
                self._confidences()

    def _move(self, move: Calibration | ThresholdLook, **expected: int) -> None:
        history = self.run.history
        self.require_fields(
            "thresholds must be for today's prompts",
            edition=history.edition.number,
            n_unscorable=history.edition.n_unscorable,
            epsilon=history.config.epsilon,
            **expected,
        )
        has_bound = any(own.look.members == move.members for own in history.certificates)
        require(has_bound, "record", "thresholds must be for a model that has had a look")

    def _level(self, look: ThresholdLook) -> None:
        history = self.run.history
        same_share = [test for test in history.threshold_tests if test.look.t == look.t]
        self.require_fields("a share of delta is new once", is_recheck=bool(same_share))
        if same_share:
            last = same_share[-1]
            kept = {name: getattr(last.look, name) for name in ("members", "epsilon", "look_delta", "level")}
            self.require_fields("a recheck must keep its models and its level", **kept)
            is_alive = set(look.thresholds) <= set(last.passed)
            require(is_alive, "record", "a threshold that has failed must not certify again")
            return
        calibration, calibrated = history.calibrations[-1]
        rule = "validation must have chosen the thresholds"
        self.require_fields(rule, members=calibration.members, thresholds=calibrated.thresholds)
        require(0 < look.look_delta <= delta_left(history), "record", "the looks' shares must add up to delta at most")
        is_split = 0 < look.level * len(look.thresholds) <= look.look_delta * (1 + 1e-9)
        require(is_split, "record", "the thresholds' levels must add up to their share at most")

    def _confidences(self) -> None:
        move, rows = self.run.history.open_thresholds, self.step.table("confidences")
        assert move
        due = self.run.ids_at(move.side, np.arange(len(self.run.prompts(move.side))))
        require(rows["id"].equals(due), "confidences", f"each {move.side} prompt must be scored, once")
        require(rows["confidence"].is_between(0, 1).all(), "confidences", "a confidence lies between 0 and 1")
        self.require_totals(rows, n_eval="n_rollouts", **COSTS)
        if isinstance(move, ThresholdLook):
            n, n_wrong, bounds = tally(move, rows["confidence"].to_numpy(), rows["correct"].to_numpy())
            rule = "each threshold's bound must follow from the confidences and verdicts"
            self.require_fields(rule, n_confident=n, n_wrong=n_wrong, error_bounds=bounds)
