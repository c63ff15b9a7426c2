"""How many more replies a run needs, from its own curve of validation error against replies bought.

The curve of a run that chooses its prompts tends to fall exponentially, and that of one that does not as a power law.
The range runs from a steep reading of the first to a shallow reading of the second. See docs/benchmarks.md.
"""

import math
from dataclasses import dataclass

import numpy as np

from autotune.method import certificate
from autotune.method.bounds import standard_error
from autotune.method.history import History, Round
from autotune.types import Floats

WINDOW = 3  # the fit takes the rounds since the run had this many times fewer replies
MIN_POINTS = 3
SPREAD = 0.5  # standard errors of the slope, to either side
MARGIN = 1.2  # and a factor on what is still needed, for a curve that bends
LATE_LEARNER = 1000  # replies, before which a flat curve may still fall


@dataclass
class Forecast:
    """Of teacher traces, or of a reference's rollouts. A `most` of None is no limit that the curve shows."""

    is_in_reach: bool
    traces_least: int | None = None
    traces_most: int | None = None
    usd_least: float | None = None
    usd_most: float | None = None


def forecast(history: History) -> Forecast | None:
    """None where the curve is too short to say, or the error is low enough already."""
    spent, error, n_wrong = _curve(history)
    if len(spent) < MIN_POINTS:
        return None
    goal = max(certificate.max_passing_error(history), 0.5 / history.edition.n_certificate)
    now, weights = spent[-1], n_wrong / np.maximum(1 - error, 0.05)  # one over the variance of a log error
    if history.rounds[-1].measured.error <= goal:
        return None
    least = _reached_at(spent, np.log(error), weights, math.log(goal), steeper_by=SPREAD)
    most = _reached_at(np.log(spent), np.log(error), weights, math.log(goal), steeper_by=-SPREAD)
    most = math.exp(most) if most < 100 else math.inf
    source = history.config.source
    capacity = history.edition.n_pool * source.max_tries(history.edition.n_pool, history.config.delta)
    if (least - now) / MARGIN + now > capacity:
        return Forecast(is_in_reach=False) if now >= min(LATE_LEARNER, history.edition.n_pool / 2) else None
    next_round = history.configured.first_quota + (spent[-1] - spent[-2])  # the run buys in rounds, and may overshoot
    n_least = max(1, round((least - now) / MARGIN))
    n_most = round(max(most - now, n_least) * MARGIN + next_round) if most <= capacity else None
    price = history.total("usd_standalone") / history.total(source.count)
    usd_most = price * n_most if price and n_most else None
    return Forecast(True, n_least, n_most, price * n_least or None, usd_most)


def _curve(history: History) -> tuple[Floats, Floats, Floats]:
    """Replies so far, the error and the failures behind it: of the last round at each number of replies."""
    points, spent = {}, 0
    for round in _since_the_prompts_changed(history.rounds):
        spent += round.queried.n_cot + round.queried.n_reference
        n_wrong = round.measured.n_wrong + 0.5
        points[spent] = (spent, min(1.0, n_wrong / round.measured.n_scored), n_wrong)
    rows = [point for own, point in points.items() if own]
    recent = [point for point in rows if point[0] * WINDOW >= spent]
    columns = np.array(max(recent, rows[-MIN_POINTS:], key=len), float).reshape(-1, 3).T
    return columns[0], columns[1], columns[2]


def _since_the_prompts_changed(rounds: list[Round]) -> list[Round]:
    """New prompts begin a new curve if they move the error by more than its noise."""
    for i in reversed(range(1, len(rounds))):
        before, after = rounds[i - 1].measured, rounds[i].measured
        noise = math.hypot(*(standard_error(own.n_wrong, own.n_scored) for own in (before, after)))
        if rounds[i].plan.edition != rounds[i - 1].plan.edition and abs(after.error - before.error) > 2 * noise:
            return rounds[i:]
    return rounds


def _reached_at(x: Floats, y: Floats, weights: Floats, goal: float, steeper_by: float) -> float:
    """Where a weighted straight line, tilted by this many standard errors, comes down to `goal`; infinite if never."""
    centre_x, centre_y = np.average(x, weights=weights), np.average(y, weights=weights)
    moment = (weights * (x - centre_x) ** 2).sum()
    slope = (weights * (x - centre_x) * (y - centre_y)).sum() / moment
    misfit = (weights * (y - centre_y - slope * (x - centre_x)) ** 2).sum() / (len(x) - 2)
    level = centre_y + slope * (x[-1] - centre_x)
    slope -= steeper_by * math.sqrt(max(1.0, misfit) / moment)
    # From the lower or the higher of the last point and the line there, since either may be off.
    start = min(level, y[-1]) if steeper_by > 0 else max(level, y[-1])
    return float(x[-1] + max(0.0, start - goal) / -slope) if slope < 0 else math.inf
