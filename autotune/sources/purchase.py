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
        # Two facts outlive the process, as replies to no request.
        self._served = store_key("served", wire.url, wire.fields, wire.limit)
        self._overran = store_key("overran", self.ledger.run_id, wire.url, wire.fields, wire.limit)
        facts = self.ledger.find([self._served, self._overran], 0)
        self.has_served = self._served in facts  # these settings, so that a refusal is about its prompt
        self.fatal = facts[self._overran].cause if self._overran in facts else ""  # why no more may be sent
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
        if reply.finish != "failed" and not self.has_served:
            self.ledger.keep(self._served, 0, Reply(""))
            self.has_served = True
        if has_usage:
            self.ledger.settle(charge, usd := self.wire.price(reply.input_tokens, reply.output_tokens))
            if usd > order.most_usd:
                self.fatal = (
                    f"{self.wire.url} reports {reply.input_tokens} input and {reply.output_tokens} output tokens for a "
                    f"request that allowed {order.most_input} and {order.most_output}. No budget can be "
                    "kept with such a server, so the run has halted. Raise max_tokens to cover what it writes."
                )
                self.ledger.keep(self._overran, 0, Reply("", "failed", self.fatal))

    def reject(self, order: Order, cause: str) -> None:
        self.replies[order.key] = Reply("", "rejected", cause)

    def weigh(self, unclear: Sequence[str]) -> None:
        """Refusals that name no cause that we know are about the settings, unless those are known to work."""
        nothing_else = all(reply.finish == "rejected" for reply in self.replies.values())
        if unclear and not self.fatal and (not self.has_served or (nothing_else and len(unclear) >= 8)):
            self.fatal = f"{self.wire.url} refuses these requests. Check the settings that it names. {unclear[0]}"

    def _private(self, key: str) -> str:
        """A failure is one of this run's tries, and must not keep another run from trying."""
        return store_key(self.ledger.run_id, key)
