"""Confidence bounds on an error rate."""

import math
from bisect import bisect_right

from scipy.special import betaincinv


def upper_bound(wrong: float, n: float, level: float) -> float:
    """Clopper-Pearson: the true error is above this with probability at most `level`."""
    return 1.0 if wrong >= n else float(betaincinv(wrong + 1, n - wrong, 1 - level))


def lower_bound(wrong: float, n: float, level: float) -> float:
    return 1 - upper_bound(n - wrong, n, level)


def most_wrong(n: int, level: float, epsilon: float) -> int:
    """The most failures among n prompts that still certify epsilon; -1 if even none would not."""
    return bisect_right(range(n + 1), epsilon, key=lambda wrong: upper_bound(wrong, n, level)) - 1


def standard_error(wrong: int, n: int) -> float:
    """Of an error rate, kept above zero at 0 and 1."""
    rate = (wrong + 1) / (n + 2)
    return math.sqrt(rate * (1 - rate) / n)
