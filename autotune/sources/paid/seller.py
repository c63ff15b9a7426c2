"""What a paid source provides. Budgets, retries and the trace store are the same for all, and are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple

from autotune.config.run import Budget
from autotune.config.sources import Paid
from autotune.types import Reply, Request, RequestId


class Order(NamedTuple):
    """A request, ready to be sent."""

    keys: tuple[str, ...]  # in the trace store: its own, then those of requests whose replies would do as well
    request_id: RequestId | None
    body: Any
    max_usd: float  # at the config's prices
    max_tokens: int = 0
    max_input_tokens: int = 0

    @property
    def key(self) -> str:
        return self.keys[0]


class Receipt(NamedTuple):
    """A reply, and what it cost."""

    reply: Reply
    usd: float | None  # None: the source did not say, so the reservation stands
    is_billed: bool = True  # False: a function that reports no cost
    is_estimate: bool = False  # `usd` was worked out from tokens, and the seller stated no cost
    overrun: str = ""  # how the reply broke a limit that its reservation rested on


class Fault(NamedTuple):
    """No reply."""

    kind: Literal[
        "fatal",  # nothing will work until the user acts
        "passing",  # the same request may work later
        "this_prompt",  # the server will never take this prompt
        "unclear",  # a refusal that may be about the prompt, the settings or the server
    ]
    cause: str
    may_be_billed: bool = False
    retry_after: float = 0.0  # seconds
    usd: float | None = None  # what the seller says that it cost all the same
    error: BaseException | None = None


Send = Callable[[Order], Awaitable[Receipt | Fault]]


class Seller(ABC):
    name: str  # for messages
    writer: str  # for the record
    request_terms: str  # changes when its requests do: what has been learned of whether they work is kept under this
    price_terms: str  # the same for its prices

    def __init__(self, settings: Paid, budget: Budget) -> None:
        self.settings, self.budget = settings, budget

    @abstractmethod
    def order(self, request: Request) -> Order: ...

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Send]:
        """A way to send one order at a time."""

    def seconds_between(self, order: Order) -> float:
        """How long after this order the next may leave, so that no minute holds more than the rate limits."""
        limit = self.settings.requests_per_minute
        return 61 / limit if limit else 0.0

    @property
    def is_free(self) -> bool:
        """The config says that it costs nothing."""
        return False

    @property
    def has_budget(self) -> bool:
        return self.budget.usd is not None or getattr(self.budget, self.settings.budget_key) is not None

    @property
    def budget_advice(self) -> str:
        return f"and the run has no budget. Set budget.usd or budget.{self.settings.budget_key}"
