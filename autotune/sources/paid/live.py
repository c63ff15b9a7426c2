"""Send orders concurrently. Each is reserved on disk before it leaves, and its reply is on disk before it is used."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from autotune.errors import AutoTuneError
from autotune.sources.paid import throttle as limits
from autotune.sources.paid.purchase import Purchase
from autotune.sources.paid.seller import Fault, Order, Receipt, Send
from autotune.sources.paid.throttle import Throttle

GRACE = 10.0  # seconds that an interrupted run waits for the replies in flight


class Sender:
    def __init__(self, purchase: Purchase, throttle: Throttle) -> None:
        self.purchase, self.throttle = purchase, throttle
        self.ledger, self.seller = purchase.ledger, purchase.seller
        self.failed_before = purchase.failed_before  # these go last
        self.queue = deque(sorted(purchase.missing, key=lambda order: order.key in self.failed_before))
        self.n_in_flight, self.n_served = 0, 0
        self.first_fault: dict[str, int] = {}  # `n_served` at each order's first fault
        self.last_fault: dict[str, int] = {}
        self.last_cause = ""
        self._writes: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._closed = asyncio.Event()  # nothing more may leave
        self._landed = asyncio.Event()  # set, and replaced, whenever a request ends

    def run(self) -> None:
        """On a thread of its own: no signal lands inside a transaction, and a notebook's loop is no obstacle."""
        loop, done = asyncio.new_event_loop(), threading.Event()
        task = loop.create_task(self._main())
        task.add_done_callback(lambda _: done.set())
        thread = threading.Thread(target=lambda: loop.run_until_complete(asyncio.wait([task])), daemon=True)
        context = self.purchase.context
        try:
            thread.start()
            while not done.wait(0.2):
                context.progress(len(self.purchase.replies), len(self.purchase.orders))
        except BaseException:
            loop.call_soon_threadsafe(self._closed.set)
            if not done.wait(0.2):
                context.warn(f"Waiting up to {GRACE:.0f} s for the replies in flight. Interrupt again to abandon them.")
                done.wait(GRACE)
            raise
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
            loop.close()
        try:
            task.result()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _main(self) -> None:
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.throttle.concurrency, len(self.queue))):
                    workers.create_task(self._work())
        finally:
            self._flush()

    async def _work(self) -> None:
        async with self.seller.connect() as send:
            while self.queue and not self._closed.is_set():
                order = self.queue.popleft()
                if not self.ledger.claim(min(order.keys)):  # another run is buying it: its reply will be in the store
                    self.queue.append(order)
                    await self._sleep(0.05)
                    continue
                is_settled = self.purchase.look_up(order) or await self._buy(send, order)
                stored = self._write(lambda: None)
                stored.add_done_callback(partial(self._unclaim, order))
                if not is_settled:
                    await stored
                    await self._sleep(limits.BACKOFF[0])
                    if order.key not in self.purchase.replies:
                        self.queue.append(order)

    def _unclaim(self, order: Order, _: object) -> None:
        self.ledger.unclaim(min(order.keys))

    async def _buy(self, send: Send, order: Order) -> bool:
        """False if the order should be sent again."""
        if (charge := await self._reserve(order)) is None:
            return True
        refused_before = list(self.purchase.refused)
        result = await send(order)
        self._write(partial(self._land, order, charge, result, refused_before))
        return not (isinstance(result, Fault) and result.kind == "passing")

    async def _reserve(self, order: Order) -> str | None:
        """Waits for the throttle; and when the budget is short, for requests in flight to settle below their worst."""
        while not self._closed.is_set():
            await self._sleep(self.throttle.seconds_to_wait())
            landed = self._landed
            charge = await self._write(partial(self._try_to_reserve, order))
            if charge is not None or order.key in self.purchase.replies:
                return charge
            if self.n_in_flight and self.throttle.seconds_to_wait() <= 0:
                await landed.wait()
        return None

    def _try_to_reserve(self, order: Order) -> str | None:
        if self._closed.is_set() or order.key in self.purchase.replies or not self.throttle.admits(self.n_in_flight):
            return None
        if (charge := self.purchase.reserve(order)) is not None:
            self.n_in_flight += 1
            self.throttle.sent(self.seller.seconds_between(order))
        elif self.purchase.halted:
            self._closed.set()
        elif not self.n_in_flight:
            self._out_of_budget(order)
        return charge

    def _out_of_budget(self, order: Order) -> None:
        self._closed.set()
        self.purchase.explain_shortfall(order)
        if self.throttle.n_probes >= 3 or self.throttle.n_charged >= 6:
            self.purchase.halt(
                f"{self.seller.name} is still not serving, and the rest of the budget is set aside for the requests "
                f"that it may have billed. Raise the budget, and run again when it is back. {self.last_cause}"
            )

    def _land(self, order: Order, charge: str, result: Receipt | Fault, refused_before: list[str]) -> None:
        self.n_in_flight -= 1
        if isinstance(result, Receipt):
            self.n_served += 1
            self.throttle.served(is_covered=self.purchase.book(order, charge, result))
            self.purchase.blame_prompts(refused_before)
        else:
            self.purchase.book_fault(order, charge, result)
            self._back_off(order, result)
        if self.purchase.halted:  # requests in flight are paid for, so they are still awaited
            self._closed.set()
        self._landed.set()
        self._landed = asyncio.Event()

    def _back_off(self, order: Order, fault: Fault) -> None:
        purchase, throttle = self.purchase, self.throttle
        self.last_cause = fault.cause
        if order.key in purchase.replies:  # it is known to be refused, and has been deferred
            return
        if fault.retry_after > limits.LONGEST_WAIT:
            purchase.halt(f"{self.seller.name} asks for a wait of {fault.retry_after / 3600:.1f} hours. {fault.cause}")
            return
        throttle.faulted(fault, self.last_fault.get(order.key) == self.n_served, self.n_in_flight)
        self.first_fault.setdefault(order.key, self.n_served)
        self.last_fault[order.key] = self.n_served
        if purchase.halted or not throttle.is_exhausted:
            return
        if fault.kind == "passing":
            purchase.outage(fault.cause, others_work=all(map(self._fails_alone, purchase.missing)))
            purchase.remember_failing(self.first_fault)
        else:
            purchase.blame_settings(fault)
        throttle.reset()

    def _fails_alone(self, order: Order) -> bool:
        """Other requests have been served since this one began to fail."""
        since = 0 if order.key in self.failed_before else self.first_fault.get(order.key, self.n_served)
        return order.key in self.first_fault and since < self.n_served

    async def _sleep(self, seconds: float) -> None:
        if seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), seconds)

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
            advice = "" if isinstance(error, AutoTuneError) else " Make room, and run again."
            self.purchase.halt(f"Purchases cannot be recorded: {error}{advice}", error)
            self._closed.set()
            self._landed.set()
            results = [None] * len(writes)
        for (_, future), result in zip(writes, results, strict=True):
            future.set_result(result)
