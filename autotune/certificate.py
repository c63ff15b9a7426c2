"""Clopper-Pearson bounds, and how looks at the certificate prompts share delta."""

import math
from bisect import bisect_right

from scipy.special import betaincinv

from autotune.config import Config


def upper_bound(wrong: float, n: float, level: float) -> float:
    """The true error is above this with probability at most `level`."""
    return 1.0 if wrong >= n else float(betaincinv(wrong + 1, n - wrong, 1 - level))


def lower_bound(wrong: float, n: float, level: float) -> float:
    return 1 - upper_bound(n - wrong, n, level)


def look_delta(delta: float, t: int) -> float:
    """Look t's share. Over t = 1, 2, ... the shares add up to delta."""
    return delta / (t * (t + 1))


def most_wrong(n: int, level: float, epsilon: float) -> int:
    """The most failures among n prompts that still certify epsilon; -1 if even none would not."""
    return bisect_right(range(n + 1), epsilon, key=lambda wrong: upper_bound(wrong, n, level)) - 1


def held_out_sizes(config: Config) -> tuple[int, int]:
    """Validation and certificate prompts wanted. Smaller sets would make a run overshoot epsilon."""
    return (
        config.split.validation or max(500, math.ceil(round(20 / config.epsilon, 6))),
        config.split.certificate or max(500, math.ceil(round(40 / config.epsilon, 6))),
    )


def noise(wrong: int, n: int) -> float:
    """The standard error of an error rate, kept above zero at 0 and 1."""
    rate = (wrong + 1) / (n + 2)
    return math.sqrt(rate * (1 - rate) / n)
