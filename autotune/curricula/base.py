"""What every curriculum is asked, and how they all end."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from autotune.config import Config
from autotune.history import History, Plan, Stop, StopReason
from autotune.rules import Greedy, Rule


class Certify(NamedTuple):
    """Take a look at the vote of these models."""

    members: tuple[int, ...]


Move = Plan | Certify | Stop


class Curriculum(ABC):
    """Says which prompts to accept and how models combine. It keeps no state: the history is its state."""

    rule: Rule = Greedy()
    err_star: float | None = None
    can_tighten = False  # whether a run may go on with a smaller epsilon

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def next(self, history: History, bar: float) -> Move:
        """`bar` is the highest error with which the next look would certify epsilon."""

    @abstractmethod
    def pool_size(self) -> int:
        """How many prompts a built-in problem should offer."""

    def notes(self, history: History) -> list[str]:
        """What the user should know about this run's course."""
        return []

    def finish(self, history: History, members: tuple[int, ...], reason: StopReason) -> Certify | Stop:
        """Every run ends with a look."""
        certificate = history.certificate_of(members)
        if certificate is None:
            return Certify(members)
        certified = certificate.scored.error_bound <= self.config.epsilon
        return Stop("certified" if certified else reason, certificate.look.number)


def source_stop(history: History) -> StopReason | None:
    """Why nothing more can be bought. After a change of config or prompts, the source is tried again."""
    halts = [round.queried.halt for round in history.rounds[history.changed_at :] if round.queried.halt]
    return halts[-1] if halts else "budget" if history.allowance() == 0 else None


def affordable(history: History, quota: int) -> int:
    allowance = history.allowance()
    return quota if allowance is None else min(quota, allowance)


def shard_size(history: History, quota: int, acceptance: float, screened: bool) -> int:
    """About a quarter of the prompts that the quota needs, so that little is ranked past it."""
    if not screened:
        return min(quota, 1 << 16)
    return min(max(64, math.ceil(quota / max(acceptance, 1e-6) / 4)), history.configured.shard_size)
