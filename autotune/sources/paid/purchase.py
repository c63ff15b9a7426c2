"""The books of one wave of orders, whether they are sent one by one or as a batch."""

from collections import Counter
from collections.abc import Iterable, Sequence

from autotune.errors import HiddenReasoningError, SourceError
from autotune.protocols import RoundContext
from autotune.sources.judging import hides_reasoning
from autotune.sources.paid.seller import Fault, Order, Receipt, Seller
from autotune.types import Reply

MOST_REFUSALS = 8  # in a row, before the settings are blamed and not the prompts
MOST_BARE_ANSWERS = 3


class Purchase:
    """`seen` counts the seller's replies in all waves so far, by whether their reasoning was hidden."""

    def __init__(self, seller: Seller, orders: Sequence[Order], context: RoundContext, seen: Counter[bool]) -> None:
        self.seller, self.context, self.ledger, self.seen = seller, context, context.ledger, seen
        self.orders = orders
        self.replies: dict[str, Reply] = {}
        self.refused: dict[str, tuple[Order, Fault]] = {}  # and not yet known to be the prompt's doing
        self.refusals_in_a_row = 0
        self.failed_before = set(self.ledger.note("failing") or ())  # the keys of orders that have halted the run
        self.halted: BaseException | None = None  # why no more may be sent
        for order in orders:
            self.look_up(order)

    @property
    def missing(self) -> list[Order]:
        distinct = {order.key: order for order in self.orders}
        return [order for key, order in distinct.items() if key not in self.replies and key not in self.refused]

    @property
    def has_served(self) -> bool:
        """These settings are known to work."""
        return bool(self.ledger.fact(self.seller.request_terms))

    def halt(self, cause: str, error: BaseException | None = None) -> None:
        if self.halted is None:
            self.halted = error if isinstance(error, KeyboardInterrupt) else SourceError(cause)
            self.halted.__cause__ = None if self.halted is error else error

    def look_up(self, order: Order) -> bool:
        if found := self.ledger.find(order.keys, order.max_tokens):
            self._accept(order, self._priced(next(iter(found.values()))))
        return bool(found)

    def reservation(self, order: Order) -> float:
        """The order's worst case: at the config's prices, or at those that the seller has turned out to charge."""
        learned = self.ledger.fact(self.seller.price_terms)
        return max(order.max_usd * learned.get("markup", 1.0), learned.get("least_usd", 0.0))

    def reserve(self, order: Order) -> str | None:
        """Inside a transaction. None if the budget does not allow the order, or the purchase has halted."""
        seller, usd = self.seller, self.reservation(order)
        if overrun := self.ledger.fact(seller.request_terms).get("overrun"):
            self.halt(f"{overrun} No budget can be kept with that, so the run has halted.")
        elif usd and not seller.has_budget:
            self.halt(f"{seller.name} reports a cost, {seller.budget_advice}, and run again.")
        return None if self.halted else self.ledger.reserve(order.key, usd, is_free=seller.is_free)

    def explain_shortfall(self, order: Order) -> None:
        """The budget does not cover this order."""
        if (usd := self.reservation(order)) > order.max_usd:
            self.context.warn(
                f"{self.seller.name} charges more than the config's prices, so a request may cost up to ${usd:.2g}, "
                "which is more than is left of the budget. Raise that, or lower the most that a reply may cost."
            )

    def book(self, order: Order, charge: str, receipt: Receipt) -> bool:
        """Inside a transaction: store the reply and settle its charge. Whether the reservation covered it."""
        learned = self.ledger.fact(self.seller.price_terms)
        if receipt.is_estimate and receipt.usd and learned.get("states_costs"):  # it has left this one's out
            usd = receipt.usd * learned.get("markup", 1.0)
            receipt = receipt._replace(reply=receipt.reply._replace(stated_usd=usd), usd=usd)
        reserved, reply = self.reservation(order), self._priced(receipt.reply)
        self.ledger.keep(order.key, order.max_tokens, reply, order.request_id, self.seller.writer)
        if not receipt.is_billed:
            self.ledger.release(charge)
        else:
            self.ledger.settle(charge, receipt.usd)
        self.refusals_in_a_row = 0
        if receipt.overrun:
            self.ledger.learn(self.seller.request_terms, overrun=receipt.overrun)
            self.halt(f"{receipt.overrun} No budget can be kept with that, so the run has halted.")
        elif not self.has_served:
            self.ledger.learn(self.seller.request_terms, served=True)
        if reply.stated_usd:
            self._learn_price(order, reply, reply.stated_usd)
            if not receipt.is_estimate and not learned.get("states_costs"):
                self.ledger.learn(self.seller.price_terms, states_costs=True)
        self._accept(order, reply)
        return (receipt.usd or 0.0) <= reserved

    def book_fault(self, order: Order, charge: str, fault: Fault) -> None:
        """Inside a transaction. A passing fault leaves the order missing."""
        if fault.usd and fault.usd > self.reservation(order):
            self.ledger.learn(self.seller.price_terms, least_usd=fault.usd)
        if fault.may_be_billed:
            self.ledger.settle(charge, fault.usd)
        else:
            self.ledger.release(charge)
        if fault.kind == "fatal":
            self.halt(fault.cause, fault.error)
        elif fault.kind != "passing" and self.has_served and order.key in self.failed_before:
            self.defer(order, fault.cause)  # the user has seen this refusal, and has chosen to go on
        elif fault.kind != "passing":
            self.refused[order.key] = (order, fault)
            self.refusals_in_a_row += 1
            if self.refusals_in_a_row >= MOST_REFUSALS:
                self.blame_settings(fault)

    def blame_settings(self, fault: Fault) -> None:
        self.remember_failing(self.refused)
        advice = "Check the settings that it names. If the fault is these prompts', run again to go on without them."
        self.halt(f"{self.seller.name} refuses these requests. {advice} {fault.cause}")

    def remember_failing(self, keys: Iterable[str]) -> None:
        self.ledger.write_note("failing", sorted({*self.failed_before, *keys}))

    def defer(self, order: Order, cause: str) -> None:
        """The run goes on without it. It has used no try, and is asked for again at the next start."""
        self.replies[order.key] = Reply("", "deferred", cause)

    def outage(self, cause: str, others_work: bool) -> None:
        """What is missing cannot be had. The run halts, unless these few prompts are all that the seller fails on."""
        missing = self.missing
        are_few = len(missing) <= max(MOST_REFUSALS, len(self.orders) / 4)
        are_known = self.has_served and are_few and all(order.key in self.failed_before for order in missing)
        if others_work or are_known:
            for order in missing:
                self.defer(order, cause)
        else:
            self.halt(f"{self.seller.name} is still not serving. Run again when it is, to go on. {cause}")

    def close(self) -> list[Reply | None]:
        """One reply for each order, with its price; None where the budget did not allow it."""
        for order, fault in self.refused.values():
            if not self.has_served:
                self.blame_settings(fault)
            else:
                self.defer(order, fault.cause)
        replies = [self.replies.get(order.key) for order in self.orders]
        if isinstance(self.halted, HiddenReasoningError):
            self.halted.replies = replies
        if self.halted:
            raise self.halted
        return replies

    def _priced(self, reply: Reply) -> Reply:
        listed = self.seller.settings.price(reply.input_tokens, reply.output_tokens)
        return reply._replace(usd=listed if reply.stated_usd is None else reply.stated_usd)

    def blame_prompts(self, keys: Iterable[str]) -> None:
        """Inside a transaction. The seller has served a later request, so these refusals were about their prompts."""
        for order, fault in [self.refused.pop(key) for key in keys if key in self.refused]:
            if fault.kind == "this_prompt":  # stored, since asking again might be billed again
                self.replies[order.key] = reply = Reply("", "rejected", fault.cause)
                self.ledger.keep(order.key, order.max_tokens, reply, order.request_id, self.seller.writer)
            else:
                self.defer(order, fault.cause)

    def _accept(self, order: Order, reply: Reply) -> None:
        self.replies[order.key] = reply
        self.seen[hides_reasoning(reply) and not self.seller.settings.keeps_bare_answers] += 1
        if self.seen[True] >= MOST_BARE_ANSWERS and self.seen[True] > self.seen[False] and not self.halted:
            self.halted = HiddenReasoningError(
                f"{self.seller.name} bills for reasoning and hides it: {self.seen[True]} replies are little more than "
                "their answer. Choose a model that shows its reasoning, or turn the hidden kind off, as with extra = "
                '{ reasoning_effort = "none" }. To train on bare answers, set allow_hidden_reasoning = true.'
            )

    def _learn_price(self, order: Order, reply: Reply, usd: float) -> None:
        learned = self.ledger.fact(self.seller.price_terms)
        if listed := self.seller.settings.price(reply.input_tokens, reply.output_tokens):
            if usd > listed * learned.get("markup", 1.0) * (1 + 1e-6):
                self.ledger.learn(self.seller.price_terms, markup=usd / listed)
        elif reply.output_tokens:  # with no prices to go by, take all of the cost to be for output
            longest = usd * max(1.0, order.max_tokens / reply.output_tokens)
            if longest > self.reservation(order):
                self.ledger.learn(self.seller.price_terms, least_usd=longest)
        elif usd > order.max_usd and 2 * usd > learned.get("least_usd", 0.0):
            self.ledger.learn(self.seller.price_terms, least_usd=2 * usd)
