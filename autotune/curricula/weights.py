"""The boosting weights of equations 5 and 18, in closed form.

The recursion's beta is a binomial tail and alpha a binomial mass. Alpha is taken in logs, since a
difference of two betas loses all precision for large k.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import numpy as np
from scipy.special import bdtr, gammaln

from autotune.types import Floats


@dataclass(frozen=True)
class Weights:
    err_star: float
    theta: Fraction  # an ensemble fails on a prompt when at most this share of its models is right
    slack: int  # k is the least for which beta(0, 0) <= epsilon / slack

    def beta(self, k: int, j: int, rank: int) -> float:
        """The chance of failing in the end, if each model still to come errs with probability err_star."""
        needed = math.floor(self.theta * k) - rank
        return 0.0 if needed < 0 else 1.0 if needed >= k - j else float(bdtr(needed, k - j, 1 - self.err_star))

    def log_alpha(self, k: int, j: int) -> Floats:
        """For ranks 0..j: the chance that model j is the one that decides."""
        n, right = k - j - 1, math.floor(self.theta * k) - np.arange(j + 1)
        possible = (right >= 0) & (right <= n)
        right = right.clip(0, n)
        ways = gammaln(n + 1) - gammaln(right + 1) - gammaln(n - right + 1)
        return np.where(
            possible, ways + right * math.log1p(-self.err_star) + (n - right) * math.log(self.err_star), -np.inf
        )

    def acceptance(self, k: int, j: int) -> tuple[float, ...]:
        """Algorithm 2's w_j / max w_j, by rank."""
        log_alpha = self.log_alpha(k, j)
        return tuple(np.exp(log_alpha - log_alpha.max()).tolist())

    def potential_change(self, k: int, j: int, p_j: float, err_j: float) -> float:
        """Phase j's term in Lemma B.1. The potential is the mean of beta over the prompts, and starts at beta(0, 0)."""
        return math.exp(self.log_alpha(k, j).max()) * p_j * (err_j - self.err_star)

    def phases(self, epsilon: float) -> int:
        return next(k for k in count(1) if self.beta(k, 0, 0) <= epsilon / self.slack)


DETERMINISTIC = Weights(err_star=1 / 4, theta=Fraction(1, 2), slack=2)  # Algorithms 1 and 5
STOCHASTIC = Weights(err_star=1 / 10, theta=Fraction(4, 5), slack=4)  # Algorithm 3
