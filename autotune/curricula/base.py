"""What every curriculum is asked, and what they share."""

import math
from abc import ABC, abstractmethod

from autotune.config import Config
from autotune.method.history import History
from autotune.method.records import Look, Plan, Stop, StopReason
from autotune.method.voting import GreedyRule, Rule

Move = Plan | Look | Stop


class Curriculum(ABC):
    """Says which prompts to accept and how models combine. It keeps no state: the history is its state."""

    rule: Rule = GreedyRule()
    err_star: float | None = None
    can_tighten = False  # whether a run may go on with a smaller epsilon than it began with

    def __init__(self, config: Config, first_epsilon: float) -> None:
        self.config, self.first_epsilon = config, first_epsilon

    @property
    def starts_greedy(self) -> bool:
        """With `self`, whether the untrained student's first try at a prompt is its greedy reply."""
        return False

    @property
    def learns_gold(self) -> bool:
        """Whether the student also learns the pool's gold answers, as a second task."""
        return False

    @abstractmethod
    def next(self, history: History) -> Move:
        """Another round. To end the run, return `certificate.conclude`, which looks first and then stops."""

    def pool_size(self) -> int:
        """How many prompts a built-in problem should offer."""
        return max(math.ceil(1000 / self.config.epsilon), 2 * (self.config.weak_size or 0))

    def notes(self, history: History) -> list[str]:
        """What the user should know about this run's course."""
        return []


def source_stop(history: History) -> StopReason | None:
    """Why nothing more can be bought. After a change of config or prompts, the source is tried again."""
    halts = [round.queried.halt for round in history.rounds[history.changed_at :] if round.queried.halt]
    if halts:
        return halts[-1]
    return "budget" if history.allowance() == 0 else None


def affordable(history: History, quota: int) -> int:
    allowance = history.allowance()
    return quota if allowance is None else min(quota, allowance)


def shard_size(history: History, quota: int, acceptance: float, screened: bool) -> int:
    """About a quarter of the prompts that the quota needs, so that little is ranked past it."""
    if not screened:
        return min(quota, 1 << 16)
    return min(max(64, math.ceil(quota / max(acceptance, 1e-6) / 4)), history.configured.shard_size)
