"""Send orders concurrently. Each is reserved on disk before it leaves, and its reply is on disk before it is used."""

import asyncio
import json
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import httpx2
import openai

from autotune import config
from autotune.sources.purchase import Purchase
from autotune.sources.wire import Order, Refusal, retry_after

BACKOFF = (0.5, 1, 2, 4, 8, 16, 32, 60, 60)  # seconds; together they outlast a limit by the minute
LONGEST_WAIT = 3600.0
_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "PoolTimeout")
_trust = cache(httpx2.create_ssl_context)  # loading the certificates takes longer than many requests


class Pace:
    """Spaces requests evenly, so that no minute holds more than its limits."""

    def __init__(self, settings: config.OpenAI) -> None:
        self.settings = settings
        self.free_at = self.paused_until = 0.0

    def wait(self, order: Order) -> float:
        """Book the next turn, and give the seconds until it."""
        tokens = order.most_input / 3 + order.most_output  # servers count max_tokens against their limit
        costs = ((1, self.settings.requests_per_minute), (tokens, self.settings.tokens_per_minute))
        turn = max(now := time.monotonic(), self.free_at, self.paused_until)
        self.free_at = turn + max((61 * cost / limit for cost, limit in costs if limit), default=0.0)
        return turn - now


class Sender:
    def __init__(self, purchase: Purchase, pace: Pace) -> None:
        self.purchase, self.pace, self.ledger, self.wire = purchase, pace, purchase.ledger, purchase.wire
        self.queue = deque(purchase.missing)
        self.n_in_flight, self.n_served = 0, 0
        self.unclear: list[str] = []  # refusals that may be the prompt's fault or the config's
        self._writes: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._over, self._landed = asyncio.Event(), asyncio.Event()

    def run(self) -> None:
        """On a thread of its own: no signal lands inside a transaction, and a notebook's loop is no obstacle."""
        loop, done = asyncio.new_event_loop(), threading.Event()
        task = loop.create_task(self._main())
        task.add_done_callback(lambda _: done.set())
        thread = threading.Thread(target=lambda: loop.run_until_complete(asyncio.wait([task])), daemon=True)
        thread.start()
        try:
            while not done.wait(0.2):
                self.purchase.progress(len(self.purchase.replies), len(self.purchase.orders))
            task.result()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
            loop.close()

    async def _main(self) -> None:
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.wire.settings.concurrency, len(self.queue))):
                    workers.create_task(self._connect_and_work())
        finally:
            self._flush()
        self.purchase.weigh(self.unclear)

    async def _connect_and_work(self) -> None:
        """Each worker has its own connection: a shared pool looks through all of its own for every request."""
        async with openai.AsyncOpenAI(
            api_key=self.wire.api_key or "none",
            base_url=self.wire.url,
            timeout=self.wire.settings.timeout,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(verify=_trust()),
        ) as client:
            await self._work(client)

    async def _work(self, client: openai.AsyncOpenAI) -> None:
        while self.queue and not self._over.is_set():
            order = self.queue.popleft()
            if not self.ledger.claim(order.key):  # another run is buying it: its reply will be in the store
                self.queue.append(order)
                await self._sleep(0.05)
                continue
            if not self.purchase.look_up(order.key):
                await self._buy(client, order)
            self._write(lambda: None).add_done_callback(lambda _, key=order.key: self.ledger.unclaim(key))  # type: ignore[misc]

    async def _buy(self, client: openai.AsyncOpenAI, order: Order) -> None:
        served_before, refusal = self.n_served, None
        for pause in (*BACKOFF, 0):
            await self._sleep(self.pace.wait(order))
            if (charge := await self._reserve(order)) is None:
                return
            refusal, asked_wait = await self._send(client, order, charge)
            if refusal is None or refusal.kind != "later" or asked_wait > LONGEST_WAIT:
                break
            self.pace.paused_until = max(self.pace.paused_until, time.monotonic() + asked_wait)
            await self._sleep(max(asked_wait, pause * random.uniform(1, 1.25)))
        if refusal is None:
            return
        others_work = self.n_served > served_before or (self.purchase.has_served and len(self.purchase.missing) <= 2)
        if refusal.kind == "fatal":
            self._halt(refusal.cause)
        elif refusal.kind == "later" and not (others_work and refusal.cause.startswith("HTTP 500")):
            self._halt(f"{self.wire.url} is still not serving. Resume the run when it is. {refusal.cause}")
        else:
            self.purchase.reject(order, refusal.cause)
            self.unclear += [refusal.cause] * (refusal.kind == "unclear")

    async def _reserve(self, order: Order) -> int | None:
        """When the budget is short, requests in flight may yet settle below their reservations."""

        def reserve() -> int | None:
            charge = (
                None if self._over.is_set() or self.purchase.fatal else self.ledger.reserve(order.key, order.most_usd)
            )
            self.n_in_flight += charge is not None
            if charge is None and (self.purchase.fatal or not self.n_in_flight):
                self._over.set()
            return charge

        while True:
            landed = self._landed
            if (charge := await self._write(reserve)) is not None or self._over.is_set():
                return charge
            await landed.wait()

    async def _send(self, client: openai.AsyncOpenAI, order: Order, charge: int) -> tuple[Refusal | None, float]:
        try:
            async with asyncio.timeout(self.wire.settings.timeout + 1):  # the client's own restarts at each byte
                text = await client.post("/chat/completions", cast_to=str, content=json.dumps(order.body).encode())
            reply, has_usage = self.wire.read(order, text)
            self.n_served += reply.finish != "failed"
        except openai.APIStatusError as error:
            self._land(partial(self.ledger.release, charge))
            return self.wire.refusal(error.status_code, error.response.text), retry_after(error.response.headers)
        except (openai.APIConnectionError, TimeoutError) as error:
            cause = type(error.__cause__ or error).__name__
            if cause in _NEVER_CONNECTED:
                self._land(partial(self.ledger.release, charge))
                return Refusal("later", f"No connection ({cause})."), 0.0
            reply, has_usage = self.wire.failure(order, f"the connection timed out or was dropped ({cause})"), False
        self._land(partial(self.purchase.book, order, charge, reply, has_usage))
        return None, 0.0

    def _land(self, write: Callable[[], None]) -> None:
        def land() -> None:
            write()
            self.n_in_flight -= 1
            self._landed.set()
            self._landed = asyncio.Event()

        self._write(land)

    def _halt(self, cause: str) -> None:
        """Requests in flight are paid for, so they are still awaited."""
        self.purchase.fatal = self.purchase.fatal or cause
        self._over.set()

    async def _sleep(self, seconds: float) -> None:
        if seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._over.wait(), seconds)

    def _write(self, write: Callable[[], Any]) -> asyncio.Future[Any]:
        """Writes that come up together share one transaction, and so one wait for the disk."""
        loop = asyncio.get_running_loop()
        if not self._writes:
            loop.call_soon(self._flush)
        self._writes.append((write, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        writes, self._writes = [(write, future) for write, future in self._writes if not future.cancelled()], []
        if not writes:
            return
        try:
            with self.ledger.transaction():
                results = [write() for write, _ in writes]
        except Exception as error:  # a full disk, say: nothing more may leave, and no worker may be left waiting
            self._halt(f"The trace store cannot be written: {error}. Make room, and resume.")
            self._landed.set()
            results = [None] * len(writes)
        for (_, future), result in zip(writes, results, strict=True):
            future.set_result(result)
