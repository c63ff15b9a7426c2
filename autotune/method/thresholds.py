"""The certified share: when the whole model misses epsilon, the prompts that it is sure enough of may still meet it.

Like certificate.py, this is a function of the run's history. docs/method.md has the argument, which in short is:

- Validation alone chooses a few thresholds of confidence, and whether they are worth a look.
- That look takes the next share of delta, as a new model would. So a run that certifies the whole model pays nothing.
- The share is split equally among the thresholds, and among the models that the certificate prompts might have picked
  to serve. Each threshold is then a candidate of its own: it is rechecked on changed prompts until it first fails.

Testing the thresholds in a fixed sequence would need no split. But it would not survive rechecks: each one that passed
could later be false, and have a chance of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from autotune.method import certificate
from autotune.method.bounds import most_wrong, upper_bound
from autotune.method.history import History, ThresholdTest
from autotune.method.records import Calibration, ThresholdLook
from autotune.types import Bools, Floats, Ints

MAX_THRESHOLDS = 8


class Share(NamedTuple):
    """The prompts on which the served model is certified: those whose confidence is at least `threshold`."""

    threshold: float
    share: float
    error: float
    error_bound: float


class Curve(NamedTuple):
    """For each way to cut prompts by confidence, from the narrowest: how many lie above, and how many of those fail."""

    thresholds: Floats
    n: Ints
    n_wrong: Ints


def curve(confidence: Floats, correct: Bools) -> Curve:
    """Each cut lies midway between two scores, so that rounding moves few prompts across it."""
    order = np.argsort(-confidence, kind="stable")
    scores = confidence[order]
    last = np.flatnonzero(scores[:-1] > scores[1:])
    cuts = np.maximum((scores[last] + scores[last + 1]) / 2, np.nextafter(scores[last + 1], 1))
    return Curve(cuts, last + 1, np.cumsum(~correct[order], dtype=np.int64)[last])


def choose(calibration: Calibration, confidence: Floats, correct: Bools) -> tuple[float, ...]:
    """From the threshold that is likeliest to pass to the widest that might, in even steps; none if none would pass."""
    cuts, n, n_wrong = curve(confidence, correct)
    epsilon, level, n_unscorable = calibration.epsilon, calibration.level / MAX_THRESHOLDS, calibration.n_unscorable
    scale = calibration.n_certificate / len(confidence)  # from validation's counts to the certificate side's
    expected_bounds = betaincinv(scale * n_wrong + n_unscorable + 1, scale * (n - n_wrong), 1 - level)
    promising = np.flatnonzero(expected_bounds <= epsilon)
    if not len(promising):
        return ()
    safest, widest = promising[expected_bounds[promising].argmin()], np.flatnonzero(n_wrong <= epsilon * n)[-1]
    chosen = np.searchsorted(n, np.linspace(n[safest], n[widest], MAX_THRESHOLDS))
    return tuple(cuts[np.unique(chosen)].tolist())


def tally(
    look: ThresholdLook, confidence: Floats, correct: Bools
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[float, ...]]:
    """For each threshold: the prompts that reach it, their failures, and the bound. Unscorable ones count as both."""
    above = confidence >= np.array(look.thresholds)[:, None]
    n, n_wrong = ((rows.sum(1) + look.n_unscorable).tolist() for rows in (above, above & ~correct))
    return tuple(n), tuple(n_wrong), tuple(upper_bound(k, m, look.level) for k, m in zip(n_wrong, n, strict=True))


def certified_share(history: History) -> Share | None:
    """The widest that holds today. A model that is certified as a whole has all prompts."""
    if not (best := certificate.served(history)):
        return None
    if certificate.is_certified(history):
        return Share(0.0, 1.0, best.scored.n_wrong / best.look.n_holdout, best.bound)
    test = latest_test(history, best.look.members)
    if not (test and test.look.edition == history.edition.number and test.passed):
        return None
    look, scored, i = test.look, test.scored, test.look.thresholds.index(min(test.passed))
    share = (scored.n_confident[i] - look.n_unscorable) / look.n_holdout
    return Share(look.thresholds[i], share, scored.n_wrong[i] / scored.n_confident[i], scored.error_bounds[i])


def latest_test(history: History, members: certificate.Members) -> ThresholdTest | None:
    """Of these models, unless epsilon has changed since."""
    test = next((test for test in reversed(history.threshold_tests) if test.look.members == members), None)
    return test if test and test.look.epsilon == history.config.epsilon else None


def due_move(history: History) -> Calibration | ThresholdLook | None:
    """What is left to do before a run stops."""
    best = certificate.served(history)
    if not best or certificate.is_certified(history):
        return None
    members, edition = best.look.members, history.edition
    if len(set(members)) == 1 and not history.configured.has_confidence:  # a vote always has its members' agreement
        return None
    if not (test := latest_test(history, members)):
        return _new_test(history, members)
    if test.look.edition == edition.number:
        return None
    first = next(own.look for own in history.threshold_tests if own.look.t == test.look.t)
    has_grown = edition.n_certificate >= certificate.GROWTH * first.n_holdout
    if has_grown and (move := _new_test(history, members)):
        return move
    if not test.passed:
        return None
    return replace(
        test.look,
        number=len(history.threshold_tests),
        edition=edition.number,
        thresholds=test.passed,
        n_holdout=edition.n_certificate + edition.n_unscorable,
        n_unscorable=edition.n_unscorable,
        is_recheck=True,
    )


def _new_test(history: History, members: certificate.Members) -> Calibration | ThresholdLook | None:
    """Choose thresholds, and then look at them. Only validation and sizes decide whether that is worth doing."""
    config, edition, t = history.config, history.edition, certificate.next_share(history)
    look_delta = certificate.look_delta(config.delta, t)
    due = Calibration(
        number=len(history.calibrations),
        edition=edition.number,
        members=members,
        epsilon=config.epsilon,
        level=look_delta / len({own.look.members for own in history.certificates}),
        n_certificate=edition.n_certificate,
        n_unscorable=edition.n_unscorable,
    )
    if not history.calibrations or replace(history.calibrations[-1][0], number=due.number) != due:
        error = next((round.measured.error for round in reversed(history.rounds) if round.members == members), 0.0)
        n_right = round((1 - error) * edition.n_certificate)
        is_possible = most_wrong(n_right, due.level / MAX_THRESHOLDS, config.epsilon) >= 0
        return due if is_possible else None
    if not (thresholds := history.calibrations[-1][1].thresholds):
        return None
    return ThresholdLook(
        number=len(history.threshold_tests),
        edition=edition.number,
        members=members,
        epsilon=config.epsilon,
        thresholds=thresholds,
        t=t,
        look_delta=look_delta,
        level=due.level / len(thresholds),
        n_holdout=edition.n_certificate + edition.n_unscorable,
        n_unscorable=edition.n_unscorable,
    )
