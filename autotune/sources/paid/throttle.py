"""How many requests may be in flight, and when. It lasts from wave to wave."""

import random
import time
from dataclasses import dataclass

from autotune.sources.paid.seller import Fault

BACKOFF = (0.5, 1, 2, 4, 8, 16, 32, 60, 60)  # seconds; together they outlast a limit by the minute
LONGEST_WAIT = 3600.0  # that a server may ask for


@dataclass
class Throttle:
    """It starts with one request, and allows one more for each reply that its reservation covered.

    Faults in a row are an outage: one request at a time then probes the seller, after longer and longer pauses.
    """

    concurrency: int
    window: int = 1
    paused_until: float = 0.0
    next_turn: float = 0.0  # under the rate limits
    n_faults: int = 0  # since the last reply, as are the next two
    n_charged: int = 0
    n_probes: int = 0

    @property
    def most_charged(self) -> int:
        """What an outage may cost, in requests."""
        return max(2, 2 * self.concurrency - 1)

    @property
    def is_exhausted(self) -> bool:
        return self.n_charged >= self.most_charged or self.n_probes > len(BACKOFF)

    def seconds_to_wait(self) -> float:
        return max(self.paused_until, self.next_turn) - time.monotonic()

    def admits(self, n_in_flight: int) -> bool:
        has_room = n_in_flight < self.window and self.n_charged + n_in_flight < self.most_charged
        return has_room and self.seconds_to_wait() <= 0

    def sent(self, seconds_between: float) -> None:
        self.next_turn = time.monotonic() + seconds_between

    def served(self, is_covered: bool) -> None:
        self.reset()
        self.window = min(self.concurrency, self.window + 1) if is_covered else 1

    def reset(self) -> None:
        self.n_faults = self.n_charged = self.n_probes = 0

    def faulted(self, fault: Fault, is_repeat: bool, n_in_flight: int) -> None:
        """`is_repeat`: the same request has failed before, and no reply has come since."""
        self.n_faults += 1
        self.n_charged += fault.may_be_billed
        if fault.kind != "passing":
            return
        pause = fault.retry_after
        if is_repeat or self.n_faults >= min(self.window, max(3, self.window // 2)):
            self.window = 1
            if not n_in_flight:
                self.n_probes += 1
                pause = max(pause, BACKOFF[min(self.n_probes, len(BACKOFF)) - 1] * random.uniform(1, 1.25))
        self.paused_until = max(self.paused_until, time.monotonic() + pause)
