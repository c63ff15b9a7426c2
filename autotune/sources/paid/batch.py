"""OpenAI's Batch API. Each stage is stored before the next, so a resumed run collects a batch and never repeats it."""

import json
import re
import time
from itertools import count
from typing import Any

import openai
import tenacity

from autotune.sources.paid import throttle
from autotune.sources.paid.chat_api import ChatApi
from autotune.sources.paid.purchase import Purchase
from autotune.sources.paid.seller import Fault, Order, Receipt

MOST_REQUESTS, MOST_BYTES = 50_000, 190 << 20  # in one batch
TRIAL_SIZE = 32  # of the first batch with these settings, which shows whether the reservations hold
_ENDED = ("completed", "failed", "expired", "cancelled")
_QUEUE_IS_FULL = re.compile(r"token_limit_exceeded|enqueued", re.IGNORECASE)

State = dict[str, Any]  # the orders with their charges, then the uploaded file, then the batch


def _is_passing(attempt: tenacity.RetryCallState) -> bool:
    error = attempt.outcome and attempt.outcome.exception()
    if isinstance(error, openai.NotFoundError):  # what was made a moment ago may not be everywhere yet
        return attempt.attempt_number < 3
    if isinstance(error, openai.RateLimitError):
        return error.code != "insufficient_quota" and not _QUEUE_IS_FULL.search(error.response.text)
    return isinstance(error, openai.APIConnectionError | openai.InternalServerError)


_patiently = tenacity.retry(
    retry=_is_passing,
    wait=lambda attempt: throttle.BACKOFF[min(attempt.attempt_number, len(throttle.BACKOFF)) - 1],
    stop=tenacity.stop_after_attempt(len(throttle.BACKOFF) + 1),
    reraise=True,
)


class Batches:
    def __init__(self, purchase: Purchase, api: ChatApi, client: openai.OpenAI) -> None:
        self.purchase, self.api, self.client, self.ledger = purchase, api, client, purchase.ledger
        self.max_size = MOST_REQUESTS
        self.n_sent = 0
        self.last_fault = ""

    def buy(self) -> None:
        """Send what is missing and affordable, in as few batches as the account takes."""
        purchase, n_fruitless = self.purchase, 0
        while not purchase.halted and (state := self._reserve()):
            n_missing, max_size = len(purchase.missing), self.max_size
            self.collect(state)
            is_fruitless = len(purchase.missing) == n_missing and self.max_size == max_size
            n_fruitless = n_fruitless + 1 if is_fruitless else 0
            if is_fruitless:
                self.max_size = min(self.max_size, TRIAL_SIZE)
            if n_fruitless == 2 and not purchase.halted:
                purchase.outage(f"Two batches brought no reply. {self.last_fault}", others_work=False)
                purchase.remember_failing(order.key for order in purchase.missing)

    def collect(self, state: State) -> None:
        """Take a batch from wherever it has got to, to its end."""
        try:
            self._finish(state)
        except openai.APIStatusError as error:
            cause = self.api.fault(error.status_code, error.response.text).cause
            if "batch" in state or state.get("in_doubt"):
                advice = (
                    "Run again to go on; or, to give it up and pay again, delete purchases/*/batch.json in the run."
                )
                self.purchase.halt(f"The batch cannot be collected. {advice} {cause}")
            else:
                self._refused(state, cause)
        except openai.APIConnectionError:
            self.purchase.halt(f"{self.api.url} cannot be reached. Run again to collect its batch.")
        except (AttributeError, json.JSONDecodeError) as error:  # the client passes on a maintenance page as text
            self.purchase.halt(f"{self.api.url} does not answer as the Batch API does. Run again when it does.", error)

    def _finish(self, state: State) -> None:
        batch = self._wait(self._submit(state))
        files = [file for file in (batch.output_file_id, batch.error_file_id) if file]
        try:
            texts = [_patiently(self.client.files.content)(file).text for file in files]
        except openai.APIStatusError as error:
            if error.status_code not in (404, 410) or not isinstance(error.body, dict):  # not a proxy's page
                raise
            self._lost(state, batch)
            return
        if batch.status == "failed":
            self._refused(state, self.api.clean(str(batch.errors))[:400])
            return
        lines = [json.loads(line) for text in texts for line in text.split("\n") if line.strip()]
        responses = {line["custom_id"]: line.get("response") or {} for line in lines}
        self.last_fault = f"The last ended as {batch.status}."
        has_replies = False
        with self.ledger.transaction():
            for charge, order in _orders(state):
                result = self._result(order, responses.get(order.key), all_ran=batch.status == "completed")
                if isinstance(result, Receipt):
                    has_replies = True
                    self.purchase.book(order, charge, result)
                else:
                    self.purchase.book_fault(order, charge, result)
            if has_replies:
                self.purchase.blame_prompts(list(self.purchase.refused))
        self._close(state)

    def _result(self, order: Order, response: dict[str, Any] | None, all_ran: bool) -> Receipt | Fault:
        if not response:  # an expired or cancelled batch never ran it
            return Fault("passing", "The batch's results lack it.", may_be_billed=response is None and all_ran)
        if response["status_code"] == 200:
            return self.api.read(order, response["body"])
        return self.api.fault(response["status_code"], json.dumps(response["body"]))

    def _refused(self, state: State, cause: str) -> None:
        """Nothing ran. A batch that is over the account's limit on enqueued tokens is sent again in halves."""
        with self.ledger.transaction():
            for charge, _ in _orders(state):
                self.ledger.release(charge)
        self._close(state)
        if _QUEUE_IS_FULL.search(cause) and len(state["orders"]) > 1:
            self.max_size = len(state["orders"]) // 2
        else:
            self.purchase.halt(f"The batch was refused. Run again when that is put right. {cause}")

    def _lost(self, state: State, batch: Any) -> None:
        """It was billed, and its output has been deleted. Its requests stay missing, to be sent again."""
        usage, orders = getattr(batch, "usage", None), _orders(state)
        usd = self.api.settings.price(usage.input_tokens, usage.output_tokens) / len(orders) if usage else None
        with self.ledger.transaction():
            for charge, _ in orders:
                self.ledger.settle(charge, usd)
        self._close(state)
        self.last_fault = f"{self.api.url} no longer has the output of {state['batch']}."
        self.purchase.context.warn(f"{self.last_fault} Its {len(orders):,} requests stay charged, and are sent again.")

    def _reserve(self) -> State | None:
        purchase, reserved, n_bytes = self.purchase, list[list[Any]](), 0
        orders = self._claim(self.max_size if purchase.has_served else min(self.max_size, TRIAL_SIZE))
        with self.ledger.transaction():
            for order in orders:
                n_bytes += len(json.dumps(order.body)) + 128
                if n_bytes > MOST_BYTES or (charge := purchase.reserve(order)) is None:
                    break
                reserved.append([charge, *order])
            is_short = n_bytes <= MOST_BYTES and len(reserved) < min(len(orders), TRIAL_SIZE)
            if is_short and self.n_sent:  # the last of a budget would go in ever smaller batches, a day each
                while reserved:
                    self.ledger.release(reserved.pop()[0])
        for order in orders[len(reserved) :]:
            self.ledger.unclaim(min(order.keys))
        if not reserved:
            return None
        self.n_sent += 1
        settings = self.api.settings.model_dump(mode="json")  # the teacher may have been replaced when it comes back
        state: State = {}
        self._remember(state, orders=reserved, settings=settings)
        return state

    def _claim(self, most: int) -> list[Order]:
        """Missing orders that no other run is buying. If another is buying them all, its replies are waited for."""
        while True:
            claimed: list[Order] = []
            for order in self.purchase.missing:
                if len(claimed) < most and self.ledger.claim(min(order.keys)):
                    if self.purchase.look_up(order):
                        self.ledger.unclaim(min(order.keys))
                    else:
                        claimed.append(order)
            if claimed or not self.purchase.missing:
                return claimed
            time.sleep(1)

    def _remember(self, state: State, **more: Any) -> None:
        state |= more
        self.ledger.write_note("batch", state)

    def _close(self, state: State) -> None:
        self.ledger.write_note("batch", None)
        for _, order in _orders(state):
            self.ledger.unclaim(min(order.keys))

    @_patiently
    def _submit(self, state: State) -> str:
        if "file" not in state:
            lines = (
                {"custom_id": order.key, "method": "POST", "url": "/v1/chat/completions", "body": order.body}
                for _, order in _orders(state)
            )
            content = "".join(json.dumps(line) + "\n" for line in lines).encode()
            self._remember(state, file=self.client.files.create(file=("orders.jsonl", content), purpose="batch").id)
        if "batch" not in state and state.get("in_doubt"):  # the server may have made it, and we never heard
            made = next((b for b in self.client.batches.list(limit=100) if b.input_file_id == state["file"]), None)
            if made:
                self._remember(state, batch=made.id)
        if "batch" not in state:
            self._remember(state, in_doubt=True)
            try:
                made = self.client.batches.create(
                    input_file_id=state["file"], endpoint="/v1/chat/completions", completion_window="24h"
                )
            except openai.APIStatusError as error:
                self._remember(state, in_doubt=error.status_code >= 500)
                raise
            self._remember(state, batch=made.id)
        return state["batch"]

    def _wait(self, batch_id: str) -> Any:
        for polls in count():
            batch = _patiently(self.client.batches.retrieve)(batch_id)
            if batch.status in _ENDED:
                return batch
            if batch.request_counts:
                self.purchase.context.progress(batch.request_counts.completed, batch.request_counts.total)
            time.sleep(min(60.0, 0.2 * 1.5 ** min(polls, 20)))


def _orders(state: State) -> list[tuple[str, Order]]:
    """JSON has turned their tuples into lists."""
    return [
        (charge, Order(tuple(keys), request_id and tuple(request_id), *rest))
        for charge, keys, request_id, *rest in state["orders"]
    ]
