"""An OpenAI-compatible server as the teacher or the reference."""

import asyncio
import ipaddress
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import date, timedelta
from functools import cache, cached_property, partial
from typing import Any

import httpx2
import openai

from autotune.config.run import Budget
from autotune.config.sources import OpenAI
from autotune.errors import InputError
from autotune.sources.keys import store_key
from autotune.sources.paid.batch import Batches
from autotune.sources.paid.chat_api import ChatApi
from autotune.sources.paid.generator import PaidGenerator
from autotune.sources.paid.purchase import Purchase
from autotune.sources.paid.seller import Fault, Order, Receipt, Send
from autotune.types import Request

_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NOTICE = timedelta(days=90)  # of a model's retirement
_trust = cache(httpx2.create_ssl_context)  # loading the certificates takes longer than many requests


class Server(PaidGenerator):
    settings: OpenAI

    def __init__(self, settings: OpenAI, budget: Budget, default_template: str) -> None:
        super().__init__(settings, budget)
        self.api = api = ChatApi(settings, default_template)
        self.name, self.writer = api.url, settings.writer(None)
        self.request_terms = store_key("requests", api.url, api.fields, api.limit_name, settings.max_tokens)
        self.price_terms = store_key("prices", api.url, settings.model, settings.price(1, 0), settings.price(0, 1))
        self._refuse_unbounded_spending()

    def _refuse_unbounded_spending(self) -> None:
        settings, is_local = self.settings, _is_loopback(self.api.host)
        if self.budget.usd is not None and settings.lacks_prices:
            prices = "usd_per_mtok = { input = ..., output = ... }"
            raise InputError(f"budget.usd needs prices. Add {prices} under [{settings.role}].")
        if self.is_free or (is_local and settings.lacks_prices):
            return
        if not self.has_budget:
            advice = f"{self.budget_advice}; or, if it is free, set both its prices to 0"
            raise InputError(f"{settings.base_url} is taken to be a paid server, {advice}.")
        if not is_local and not self.api.api_key:
            raise InputError(f"${settings.api_key_env} is not set. Put the key for {settings.base_url} in it.")

    @property
    def is_free(self) -> bool:
        return not self.settings.lacks_prices and not self.settings.price(1, 1)

    @cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(api_key=self.api.api_key or "none", base_url=self.name, max_retries=0, timeout=120)

    def probe(self, strict: bool = False) -> list[str]:
        name, listed = self.settings.model, self._models()
        wanted = name.casefold()
        if strict and listed and not any(wanted in other.casefold() or other.casefold() in wanted for other in listed):
            raise InputError(f"{self.name} does not list the model {name!r}. It has: {', '.join([*listed][:20])}.")
        entry = listed.get(name, {})
        if isinstance(context := entry.get("max_model_len"), int) and (cause := self.api.leaves_no_room(context)):
            raise InputError(cause)
        with suppress(ValueError):
            last_day = date.fromisoformat(str(entry.get("shutdown_date"))[:10])
            if last_day < date.today():
                raise InputError(f"{self.name} retired {name!r} on {last_day}. Choose another model.")
            if last_day < date.today() + _NOTICE:
                return [f"{self.name} retires {name!r} on {last_day}. The run can then go on with another model."]
        return []

    def _models(self) -> dict[str, dict[str, Any]]:
        """What the server lists, by name; nothing if it does not say."""
        try:
            listing = self.client.get("/models", cast_to=object, options={"timeout": 15})
        except openai.APIStatusError as error:
            if error.status_code == 401:
                raise InputError(self.api.fault(401, error.response.text).cause) from None
            return {}
        except openai.APIConnectionError:
            raise InputError(f"Cannot reach {self.name}. Start the server, or correct base_url.") from None
        entries = listing.get("data") if isinstance(listing, dict) else listing
        named = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
        # llama.cpp takes any name.
        return {self.api.clean(str(entry.get("id"))): entry for entry in named if entry.get("owned_by") != "llamacpp"}

    def order(self, request: Request) -> Order:
        return self.api.order(request)

    def seconds_between(self, order: Order) -> float:
        tokens = order.max_input_tokens / 3 + order.max_tokens  # servers count max_tokens against their limit
        limit = self.settings.tokens_per_minute
        return max(super().seconds_between(order), 61 * tokens / limit if limit else 0.0)

    def buy(self, purchase: Purchase) -> None:
        if self.settings.batch:
            Batches(purchase, self.api, self.client).buy()
        else:
            super().buy(purchase)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        """A connection of its own: a shared pool looks through all of its connections for every request.

        It has the openai client's headers. That client's own way of building a request costs more than our books.
        """
        given = self.client.default_headers | self.client.auth_headers
        headers = {name: value for name, value in given.items() if isinstance(value, str)}
        timeout = httpx2.Timeout(self.settings.timeout, connect=min(self.settings.timeout, 30))
        async with openai.DefaultAsyncHttpxClient(verify=_trust(), headers=headers, timeout=timeout) as connection:
            yield partial(self._send, connection, httpx2.URL(f"{self.name}/chat/completions"))

    async def _send(self, connection: httpx2.AsyncClient, url: httpx2.URL, order: Order) -> Receipt | Fault:
        try:
            async with asyncio.timeout(self.settings.timeout + 1):  # the client's own restarts at each byte
                response = await connection.post(url, content=json.dumps(order.body).encode())
        except _NEVER_CONNECTED as error:
            return Fault("passing", f"No connection ({type(error).__name__}).")
        except (httpx2.HTTPError, OSError) as error:
            cause = f"The connection timed out or was dropped ({type(error).__name__})."
            return Fault("passing", cause, may_be_billed=True)
        if response.is_success:
            return self.api.read(order, response.text)
        return self.api.fault(response.status_code, response.text, response.headers)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
