"""The certificate's policy: which prompts, which level, what counts as certified, and which model is served.

Everything here is a function of the run's history. docs/method.md has the argument, which in short is:

- A look scores a frozen model on the whole certificate side, one prompt a group.
- The t-th candidate gets the share delta / (t (t + 1)), and the shares add up to delta.
- When the prompts change, a model is rechecked at the share that it has. It can then be falsely certified only by
  passing the first look at which it is worse than epsilon, because a share that has failed never certifies again.
"""

import math
from dataclasses import replace

from autotune.config import Config
from autotune.method.bounds import most_wrong, standard_error, upper_bound
from autotune.method.history import Certificate, History
from autotune.method.records import Edition, Look, Stop, StopReason

Members = tuple[int, ...]

HELD_OUT_SHARE = 1 / 5  # of a file, at most, for each held-out side by default
RESERVE_SHARE = 1 / 4  # of a file: the end of the pool, from which the certificate side can be enlarged
GROWTH = 1.25  # a certificate side that is this much larger is worth another share of delta


# Which prompts


def held_out_sizes(config: Config) -> tuple[int, int]:
    """Validation and certificate prompts wanted. Smaller sets would make a run overshoot epsilon."""
    return (
        config.split.validation or max(500, math.ceil(round(20 / config.epsilon, 6))),
        config.split.certificate or max(500, math.ceil(round(40 / config.epsilon, 6))),
    )


def enlarged_size(config: Config, edition: Edition, level: float, n_spare: int) -> int:
    """How many certificate prompts to have, if `n_spare` prompts of the pool have never been used."""
    size = edition.n_certificate
    if config.prompts is None or config.prompts.holdout or config.split.certificate:
        return size
    most = min(held_out_sizes(config)[1], size + n_spare)
    if upper_bound(0, size, level) > config.epsilon >= upper_bound(0, most, level):
        return most
    share = edition.thresholds[0] + 1 - edition.enlarged_from  # of the file, which the certificate side has now
    usual = min(most, round(size * HELD_OUT_SHARE / share))
    return usual if usual >= GROWTH * size else size


def population(config: Config, look: Look) -> str:
    """What a bound is the error on."""
    files = config.prompts
    if files is None:
        return "prompts drawn from the built-in problem"
    name = (files.holdout or files.path).name
    if look.renewed_delta:
        name = f"the newer rows of {name}"
    if files.group:
        weighting = f"each value of {files.group} counting once (groups that share a prompt are one)"
        return f"groups drawn like those of {name}, {weighting}"
    return f"distinct prompts drawn like those of {name}"


# Which level


def look_delta(delta: float, t: int) -> float:
    """The t-th candidate's share. Over t = 1, 2, ... the shares add up to delta."""
    return delta / (t * (t + 1))


def next_share(history: History) -> int:
    """Looks at whole models and at thresholds of confidence draw on the one series."""
    taken = [c.look.t for c in history.certificates if not c.look.renewed_delta]
    return 1 + max([*taken, *(test.look.t for test in history.threshold_tests)], default=0)


def tightest_bound(look: Look) -> float:
    """The bound of a model that fails none of the prompts that are scored."""
    return upper_bound(look.n_unscorable, look.n_holdout, look.look_delta)


def target(history: History) -> float:
    """Epsilon; or, with too few prompts for that, the tightest error that a new candidate could be certified at."""
    return max(history.config.epsilon, tightest_bound(_new_look(history, ())))


def max_passing_error(history: History) -> float:
    """The highest error on the certificate prompts with which a new candidate would meet the target."""
    look = _new_look(history, ())
    n_allowed = most_wrong(look.n_holdout, look.look_delta, target(history)) - look.n_unscorable
    return n_allowed / history.edition.n_certificate


def bound_of(look: Look, n_wrong: int) -> float:
    """A share that has failed keeps the bound that it failed with, rather than pass on a luckier day."""
    bound = upper_bound(n_wrong, look.n_holdout, look.look_delta)
    return max(bound, look.failed_with) if look.failed_with and bound <= look.epsilon else bound


# What counts as certified, and which model is served


def served(history: History) -> Certificate | None:
    """The look with the lowest valid bound. The result, `predict` and `export` all speak of its model."""
    candidates = _candidates(history)
    valid = [c for c in candidates if not _needs_new_share(history, c)]
    return min(reversed(valid or candidates), key=lambda c: c.bound, default=None)


def is_certified(history: History) -> bool:
    best = served(history)
    if best is None or not _is_current(history, best) or _needs_new_share(history, best):
        return False
    return best.bound <= history.config.epsilon and not is_spent(best)


def is_settled(history: History) -> bool:
    """The served model is certified, or no other could get a lower bound from so few prompts."""
    best = served(history)
    if best is None or not _is_current(history, best):
        return False
    return is_certified(history) or history.config.epsilon < best.bound <= target(history)


def is_spent(certificate: Certificate) -> bool:
    """Its share of delta has failed on changed prompts, or failed before they changed."""
    look = certificate.look
    return look.failed_with is not None or (look.is_recheck and not _meets(certificate, look.epsilon))


# When to look


def has_work(history: History) -> bool:
    """The run has not stopped, or it stopped with a bound that covers only some rows."""
    return not history.stop or history.certificates[history.stop.look].look.renewed_delta


def due_look(history: History) -> Look | None:
    """The look that comes before any other work, since it may show that none is needed."""
    if not (candidates := _candidates(history)):
        return None
    best = min(reversed(candidates), key=lambda c: c.bound)
    is_due = _meets(best, history.config.epsilon) or _needs_new_share(history, best)
    return _look_at(history, best.look.members) if is_due else None


def promising_look(history: History) -> Look | None:
    """A look at the latest model, if validation suggests that it would pass and something has changed since the last.

    Only validation and sizes decide this. A choice made by the certificate prompts would pick their lucky days.
    """
    last = history.rounds[-1]
    if last.measured.error > max_passing_error(history):
        return None
    first_looks = [c for c in history.certificates if not c.look.is_recheck]
    own = [c for c in first_looks if c.look.members == last.members]
    if not first_looks:
        return _new_look(history, last.members)
    previous = (own or first_looks)[-1]
    then = history.rounds[previous.after_round]
    gain = then.measured.error - last.measured.error
    if own:
        has_grown = history.edition.n_certificate >= GROWTH * previous.look.n_holdout
        is_better = gain > standard_error(then.measured.n_wrong, then.measured.n_scored)
        is_due = (has_grown or is_better) and not _is_current(history, previous) and not is_settled(history)
    else:
        is_due = gain > 0 or last.n_traces >= 1.1 * then.n_traces or not _is_current(history, previous)
    return _new_look(history, last.members) if is_due else None


def conclude(history: History, members: Members, reason: StopReason) -> Look | Stop:
    """End the run, once these models have a bound on today's prompts, and so has the one served until now."""
    if look := _look_at(history, members):
        return look
    best = served(history)
    assert best
    before = history.certificates[history.stops[-1].look] if history.stops else best
    if before.bound < best.bound and (look := _look_at(history, before.look.members)):
        return look
    return stop(history, reason)


def stop(history: History, reason: StopReason = "certificate_too_small") -> Stop:
    best = served(history)
    assert best
    if is_settled(history):
        reason = "certified" if is_certified(history) else "certificate_too_small"
    return Stop(reason, best.look.number)


def _look_at(history: History, members: Members) -> Look | None:
    """The look that gives these models a valid bound on today's prompts; None if they have one."""
    earlier = next((c for c in reversed(history.certificates) if c.look.members == members), None)
    if earlier is None or _needs_new_share(history, earlier):
        return _new_look(history, members)
    if _is_current(history, earlier):
        return None
    has_failed = _has_failed(earlier, history.config.epsilon)
    return replace(
        _new_look(history, members),
        t=earlier.look.t,
        look_delta=earlier.look.look_delta,
        is_recheck=True,
        failed_with=earlier.bound if has_failed else None,
    )


def _new_look(history: History, members: Members) -> Look:
    config, t = history.config, next_share(history)
    return Look(
        number=len(history.certificates),
        edition=history.edition.number,
        members=members,
        t=t,
        look_delta=look_delta(config.delta, t),
        n_holdout=history.edition.n_certificate + history.edition.n_unscorable,
        n_unscorable=history.edition.n_unscorable,
        epsilon=config.epsilon,
        phase=history.rounds[-1].plan.phase if history.rounds_on_edition else history.next_phase,
    )


def _candidates(history: History) -> list[Certificate]:
    """Each model's latest look, on the latest prompts that any has been scored on."""
    edition = history.certificates[-1].look.edition if history.certificates else None
    return list({c.look.members: c for c in history.certificates if c.look.edition == edition}.values())


def _is_current(history: History, certificate: Certificate) -> bool:
    return certificate.look.edition == history.edition.number


def _meets(certificate: Certificate, epsilon: float) -> bool:
    return certificate.bound <= max(epsilon, tightest_bound(certificate.look))


def _has_failed(certificate: Certificate, epsilon: float) -> bool:
    """Its share cannot be carried to changed prompts: it missed the epsilon of its day, or misses today's."""
    return is_spent(certificate) or not _meets(certificate, min(epsilon, certificate.look.epsilon))


def _needs_new_share(history: History, certificate: Certificate) -> bool:
    """Its bound covers only some rows; or epsilon has changed, and its share could not have certified the new one.

    Its own bound plays no part: taking a new share only when that looks good would pick its lucky days.
    """
    look, epsilon = certificate.look, history.config.epsilon
    if look.renewed_delta or look.epsilon == epsilon:
        return look.renewed_delta
    if epsilon > look.epsilon:
        return is_spent(certificate) if _is_current(history, certificate) else _has_failed(certificate, epsilon)
    earlier = (c for c in history.certificates[: look.number] if c.look.t == look.t and not c.look.renewed_delta)
    return not all(_meets(c, epsilon) for c in earlier)
