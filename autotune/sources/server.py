"""An OpenAI-compatible server as the teacher or the reference."""

from collections.abc import Sequence
from functools import cached_property

import openai

from autotune import config
from autotune.errors import InputError, SourceError
from autotune.protocols import Errand
from autotune.sources.batch import Batches
from autotune.sources.live import Pace, Sender
from autotune.sources.purchase import Purchase
from autotune.sources.wire import Wire, is_loopback
from autotune.types import Reply, Request


def build_server(settings: config.OpenAI, run: config.Config) -> "Server":
    """Refuses a config under which spending would have no bound."""
    role, prices, budget = "reference" if run.reference else "teacher", settings.usd_per_mtok, run.budget
    if budget.usd is not None and prices is None:
        raise InputError(f"budget.usd needs prices. Add usd_per_mtok = {{ input = ..., output = ... }} under [{role}].")
    server = Server(Wire(settings, log_probs=bool(run.reference and run.reference.coverage)))
    is_free = is_loopback(settings.base_url) or (prices is not None and not prices.input and not prices.output)
    if not is_free and budget == config.Budget():
        raise InputError(
            f"{settings.base_url} is taken to be a paid server, and the run has no budget. Set budget.usd or "
            f"budget.{'rollouts' if run.reference else 'traces'}; or, if it is free, set both its prices to 0."
        )
    if not is_free and not server.wire.api_key:
        raise InputError(f"${settings.api_key_env} is not set. Put the key for {settings.base_url} in it.")
    return server


class Server:
    def __init__(self, wire: Wire) -> None:
        self.wire, self.pace = wire, Pace(wire.settings)

    @cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(api_key=self.wire.api_key or "none", base_url=self.wire.url, max_retries=0, timeout=120)

    def probe(self) -> None:
        self.models()

    def models(self) -> list[str]:
        """The names that the server lists; none if it does not say."""
        try:
            listing = self.client.get("/models", cast_to=object, options={"timeout": 15})
        except openai.APIStatusError as error:
            if error.status_code == 401:
                raise InputError(self.wire.refusal(401, error.response.text).cause) from None
            return []
        except openai.APIConnectionError:
            raise InputError(f"Cannot reach {self.wire.url}. Start the server, or correct base_url.") from None
        entries = listing.get("data") if isinstance(listing, dict) else listing
        named = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
        return [
            self.wire.clean(str(e.get("id"))) for e in named if e.get("owned_by") != "llamacpp"
        ]  # it takes any name

    def generate(self, requests: Sequence[Request], errand: Errand) -> list[Reply | None]:
        orders = [self.wire.order(request) for request in requests]
        purchase = Purchase(self.wire, orders, errand)
        if self.wire.settings.batch or errand.ledger.recall():
            Batches(purchase, self.client).run(submit=self.wire.settings.batch)
        if purchase.missing and not purchase.fatal and not self.wire.settings.batch:
            Sender(purchase, self.pace).run()
        if purchase.fatal:
            raise SourceError(purchase.fatal)
        replies = (purchase.replies.get(order.key) for order in orders)
        return [r and r._replace(usd=self.wire.price(r.input_tokens, r.output_tokens)) for r in replies]
