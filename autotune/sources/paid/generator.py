"""A seller as a generator of traces."""

from collections import Counter
from collections.abc import Sequence

from pydantic import TypeAdapter

from autotune.config.roles import SourceConfig
from autotune.config.run import Budget
from autotune.config.sources import OpenAI, OpenAIReference, OpenAITeacher, Paid
from autotune.errors import HiddenReasoningError
from autotune.protocols import RoundContext
from autotune.sources.paid.live import Sender
from autotune.sources.paid.purchase import Purchase
from autotune.sources.paid.seller import Seller
from autotune.sources.paid.throttle import Throttle
from autotune.types import Prompt, Reply, Request


class PaidGenerator(Seller):
    def __init__(self, settings: Paid, budget: Budget) -> None:
        super().__init__(settings, budget)
        self.throttle = Throttle(settings.concurrency)
        self.seen = Counter[bool]()

    def probe(self, strict: bool = False) -> list[str]:
        return []

    def worst_price(self, prompts: Sequence[Prompt]) -> float | None:
        return sum(self.order(Request(prompt, 0)).max_usd for prompt in prompts) / len(prompts) or None

    def generate(self, requests: Sequence[Request], context: RoundContext) -> list[Reply | None]:
        purchase = Purchase(self, [self.order(request) for request in requests], context, self.seen)
        if purchase.missing and not purchase.halted:
            self.buy(purchase)
        return purchase.close()

    def buy(self, purchase: Purchase) -> None:
        Sender(purchase, self.throttle).run()


def collect_batch(source: SourceConfig, budget: Budget, context: RoundContext) -> None:
    """A batch that an earlier process left out is paid for, whatever the config says now."""
    if not (state := context.ledger.note("batch")):
        return
    from autotune.sources.paid.batch import Batches
    from autotune.sources.paid.server import Server  # the openai client is slow to import

    settings: OpenAI = TypeAdapter(OpenAITeacher | OpenAIReference).validate_python(state["settings"])
    if isinstance(source, OpenAI) and source.writer(None) == settings.writer(None):
        settings = source  # with today's key and prices
    server = Server(settings, budget, default_template="{prompt}")
    purchase = Purchase(server, [], context, Counter())
    Batches(purchase, server.api, server.client).collect(state)
    if purchase.halted and not isinstance(purchase.halted, HiddenReasoningError):
        raise purchase.halted
