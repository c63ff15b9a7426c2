"""What every source's section answers, and the two roles: how often a prompt is asked, and how that is counted."""

import json
import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from autotune import draws
from autotune.config.base import (
    Count,
    Section,
)
from autotune.types import Input, Messages

if TYPE_CHECKING:
    from autotune.components import Components
    from autotune.protocols import TraceWriter

FLOOR_TOLERANCE = 1e-6  # in logs: a trace of probability exactly 1/coverage must pass

# Keys that say how replies are fetched, and so do not make another teacher.
OPERATING_KEYS = {
    "api_key_env",
    "usd_per_mtok",
    "max_usd_per_call",
    "batch",
    "device",
    "timeout",
    "concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "max_tokens_field",
}
MORE_TRIES_KEYS = {"attempts", "rollouts"}  # a change of one reopens every prompt that was given up on
LIMIT_KEYS = {"max_tokens", "allow_hidden_reasoning"}  # and of one of these, the prompts that it had turned away


class SourceConfig(Section):
    role: ClassVar[str] = "teacher"
    count: ClassVar[str] = "n_cot"  # the result's field for its replies
    budget_key: ClassVar[str] = "traces"  # the budget that bounds them
    least_yield: ClassVar[float] = 0.1  # it is failing if clearly fewer prompts than this get a trace
    allows_retries: ClassVar[bool] = True  # the student may try a failure again first
    is_replaceable: ClassVar[bool] = True  # within a run
    is_the_student: ClassVar[bool] = False
    may_cost_money: ClassVar[bool] = False
    needs_recorded_trace: ClassVar[bool] = False

    @abstractmethod
    def build(self, components: Components) -> TraceWriter: ...

    @property
    def label(self) -> str:
        """Who writes the traces, in a few words."""
        return self.model_dump()["kind"]

    def writer(self, identity: str | None) -> str:
        """The label, with a hash of all that decides the replies. Another writer is another teacher."""
        decisive = self.model_dump(exclude=OPERATING_KEYS | MORE_TRIES_KEYS | LIMIT_KEYS, exclude_defaults=True)
        return f"{self.label} ({draws.key(json.dumps(decisive, sort_keys=True), identity or '') >> 40:06x})"

    def asked(self, prompt: Input, components: Components) -> Messages | None:
        """What it is sent for this prompt; None if its traces are there already."""
        return None

    def max_tries(self, n_prompts: int, delta: float) -> int:
        return 1

    @property
    def is_deterministic(self) -> bool:
        return False

    @property
    def stops_at_first_keeper(self) -> bool:
        return True

    @property
    def log_floor(self) -> float | None:
        """The least log-probability of a trace that is kept."""
        return None

    @property
    def keeps_bare_answers(self) -> bool:
        """Even when the reasoning behind them was hidden."""
        return False

    @property
    def is_batched(self) -> bool:
        """Each wave of requests may take a day, so a run should need few."""
        return False

    def price(self, input_tokens: Any, output_tokens: Any) -> Any:
        """Dollars at the config's prices, for numbers or for columns of them."""
        return 0.0

    @property
    def lacks_prices(self) -> bool:
        return False


class Teacher(SourceConfig):
    attempts: Count = 2
    """Paid tries for one prompt, over the whole run; one at `temperature = 0`."""

    def max_tries(self, n_prompts: int, delta: float) -> int:
        return 1 if self.is_deterministic else self.attempts


class Reference(SourceConfig):
    role = "reference"
    count = "n_reference"
    budget_key = "rollouts"
    least_yield = 0.02  # a weak reference is still of use: the student builds on it
    allows_retries = False

    coverage: Annotated[float, Field(ge=1)] | None = None
    """C_seq. When given, a trace is kept only if its probability is at least 1/coverage."""
    early_stop: bool = True
    """Stop at a prompt's first verified trace. False is Algorithm 4 as written."""
    rollouts: Count | None = None
    """The most rollouts for one prompt. Default: Algorithm 4's m with `coverage`, otherwise 16."""

    def max_tries(self, n_prompts: int, delta: float) -> int:
        if self.is_deterministic:
            return 1
        if self.coverage and not self.rollouts:
            return math.ceil(self.coverage * math.log(4 * n_prompts * self.coverage / delta))  # Algorithm 4's m
        return self.rollouts or 16

    @property
    def stops_at_first_keeper(self) -> bool:
        return self.early_stop

    @property
    def log_floor(self) -> float | None:
        return -math.log(self.coverage) - FLOOR_TOLERANCE if self.coverage else None
