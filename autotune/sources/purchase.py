"""The books of one wave of orders, whether they are sent one by one or as a batch."""

from collections.abc import Sequence

from autotune.protocols import Errand
from autotune.sources.local import store_key
from autotune.sources.wire import Order, Wire
from autotune.types import Reply


class Purchase:
    def __init__(self, wire: Wire, orders: Sequence[Order], errand: Errand) -> None:
        self.wire, self.ledger, self.progress = wire, errand.ledger, errand.progress
        self.orders = {order.key: order for order in orders}
        self.replies: dict[str, Reply] = {}
        self.fatal = ""  # why no more may be sent
        for key in self.orders:
            self.look_up(key)

    @property
    def missing(self) -> list[Order]:
        return [order for key, order in self.orders.items() if key not in self.replies]

    def look_up(self, key: str) -> bool:
        for reply in self.ledger.find([self._private(key), key], self.wire.settings.max_tokens).values():
            self.replies.setdefault(key, reply)
        return key in self.replies

    def book(self, order: Order, charge: int, reply: Reply, has_usage: bool) -> None:
        """Store a reply and settle its charge. Without usage, the charge stays at its reservation."""
        key = self._private(order.key) if reply.finish == "failed" else order.key
        self.ledger.keep(key, order.most_output, reply)
        self.replies[order.key] = reply
        if has_usage:
            self.ledger.settle(charge, usd := self.wire.price(reply.input_tokens, reply.output_tokens))
            if usd > order.most_usd:
                self.fatal = (
                    f"{self.wire.url} reports {reply.input_tokens} input and {reply.output_tokens} output tokens for a "
                    f"request that allowed {order.most_input} and {order.most_output}. No budget can be "
                    "kept with such a server, so the run has halted. Raise max_tokens to cover what it writes."
                )

    def reject(self, order: Order, cause: str) -> None:
        self.replies[order.key] = Reply("", "rejected", cause)

    def refuse_settings(self, cause: str) -> None:
        """The server has served none of the wave, so its refusals are not about the prompts."""
        self.fatal = self.fatal or f"{self.wire.url} refuses these requests. Check the settings that it names. {cause}"

    def _private(self, key: str) -> str:
        """A failure is one of this run's tries, and must not keep another run from trying."""
        return store_key(self.ledger.run_id, key)
