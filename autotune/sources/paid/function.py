"""The user's function as the teacher or the reference. It may call something that costs money."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from autotune.config.run import Budget
from autotune.config.sources import Function
from autotune.config.user_code import load_object
from autotune.sources.keys import store_key
from autotune.sources.paid.generator import PaidGenerator
from autotune.sources.paid.seller import Fault, Order, Receipt, Send
from autotune.types import Reply, Request


class UserFunction(PaidGenerator):
    settings: Function

    def __init__(self, settings: Function, budget: Budget, folder: Path, code: str) -> None:
        super().__init__(settings, budget)
        self.name, self.folder, self.code = settings.function, folder, code
        self.writer = settings.writer(code)
        self._overdue: dict[str, Future] = {}  # a thread cannot be stopped, so it is waited for again and not repeated
        self.has_cost = False  # it has reported one
        self.request_terms = store_key("requests", self.name, code)
        self.price_terms = store_key("prices", self.name, settings.max_usd_per_call)

    @property
    def is_free(self) -> bool:
        return self.settings.max_usd_per_call == 0

    def order(self, request: Request) -> Order:
        key = store_key("python", self.name, self.code, request.prompt.input, request.sample)
        return Order((key,), request.id, (request.prompt.input, request.sample), self.settings.max_usd_per_call or 0.0)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        yield partial(self._send, load_object(self.name, self.folder))

    async def _send(self, function: Callable[..., Any], order: Order) -> Receipt | Fault:
        may_cost = bool(order.max_usd or self.has_cost)
        call = self._overdue.pop(order.key, None) or _on_a_thread(partial(function, *order.body))
        try:
            async with asyncio.timeout(self.settings.timeout):
                result, error = await asyncio.wrap_future(call)
        except TimeoutError:
            self._overdue[order.key] = call
            return Fault("passing", f"It gave no reply in {self.settings.timeout:g} s (timeout).", may_be_billed=True)
        if error:
            cause = f"{self.name} raised {type(error).__name__}: {error}. Mend it and run again: its replies are kept."
            return Fault("fatal", cause, may_be_billed=may_cost, error=error)
        if (reply := _reply_of(result)) is None:
            forms = 'a trace, (trace, log_prob) or {"trace": ..., "usd": ...}'
            return Fault("fatal", f"{self.name} must return {forms}, and returned {result!r:.200}.", may_cost)
        self.has_cost |= bool(reply.stated_usd)
        return Receipt(reply, reply.stated_usd, is_billed=reply.stated_usd is not None or bool(order.max_usd))


def _on_a_thread(call: Callable[[], Any]) -> Future[tuple[Any, BaseException | None]]:
    """A daemon, unlike an executor's threads: a call that never returns must not keep the process alive."""
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result((call(), None))
        except BaseException as error:  # sys.exit too
            future.set_result((None, error))

    threading.Thread(target=work, daemon=True).start()
    return future


def _reply_of(result: Any) -> Reply | None:
    match result:
        case str(text):
            return Reply(text)
        case (str(text), float() | int() as log_prob):
            return Reply(text, log_prob=float(log_prob))
        case {"trace": str(text)} if result.keys() <= {"trace", "usd", "log_prob"}:
            usd, log_prob = result.get("usd"), result.get("log_prob")
            is_price = usd is None or (isinstance(usd, float | int) and 0 <= usd < math.inf)
            if is_price and isinstance(log_prob, float | int | None):
                return Reply(text, log_prob=log_prob, stated_usd=usd)
    return None
