"""OpenAI's Batch API. Each stage is stored before the next, so a resumed run collects a batch and never repeats it."""

import json
import time
from itertools import count
from typing import Any

import openai
import tenacity

from autotune.sources.live import BACKOFF
from autotune.sources.purchase import Purchase
from autotune.sources.wire import Order

MOST_REQUESTS, MOST_BYTES = 50_000, 190 << 20  # in one batch
_ENDED = ("completed", "failed", "expired", "cancelled")

_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception_type((openai.APIConnectionError, openai.InternalServerError))
    | tenacity.retry_if_exception(lambda e: isinstance(e, openai.RateLimitError) and e.code != "insufficient_quota"),
    wait=tenacity.wait_chain(*map(tenacity.wait_fixed, BACKOFF)),
    stop=tenacity.stop_after_attempt(len(BACKOFF) + 1),
    reraise=True,
)


class Batches:
    def __init__(self, purchase: Purchase, client: openai.OpenAI) -> None:
        self.purchase, self.client, self.ledger, self.wire = purchase, client, purchase.ledger, purchase.wire

    def run(self, submit: bool) -> None:
        """Collect the batch that is out, if any; then, with `submit`, send what is missing and affordable."""
        fruitless = 0
        while not self.purchase.fatal and (state := self._recall() or (submit and self._reserve())):
            before = len(self.purchase.replies)
            try:
                status = self._collect(state, self._wait(self._submit(state)))
            except openai.APIStatusError as error:
                if "batch" not in state and error.status_code < 500 and not state.get("in_doubt"):
                    self._close(state, [])
                self.purchase.fatal = (
                    f"The Batch API failed: {self.wire.refusal(error.status_code, error.response.text).cause}"
                )
            except openai.APIConnectionError:
                self.purchase.fatal = f"{self.wire.url} cannot be reached. Resume the run to collect its batch."
            else:
                fruitless += len(self.purchase.replies) == before
                if fruitless == 3:
                    self.purchase.fatal = (
                        f"Three batches brought no reply; the last ended as {status}. Resume to try again."
                    )

    def _recall(self) -> dict[str, Any] | None:
        return json.loads(self.ledger.recall() or "null")

    def _remember(self, state: dict[str, Any], **more: Any) -> None:
        state |= more
        self.ledger.remember(json.dumps(state))

    def _reserve(self) -> dict[str, Any] | None:
        orders, size = [], 0
        with self.ledger.transaction():
            for order in self.purchase.missing[:MOST_REQUESTS]:
                size += len(json.dumps(order.body)) + 128
                if size > MOST_BYTES or (charge := self.ledger.reserve(order.key, order.most_usd)) is None:
                    break
                orders.append([charge, *order])
            state = {"orders": orders}
            if orders:
                self._remember(state)
        return state if orders else None

    @_patiently
    def _submit(self, state: dict[str, Any]) -> str:
        if "file" not in state:
            lines = (
                {"custom_id": key, "method": "POST", "url": "/v1/chat/completions", "body": body}
                for _, key, body, *_ in state["orders"]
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
                self.purchase.progress(batch.request_counts.completed, batch.request_counts.total)
            time.sleep(min(60.0, 0.2 * 1.5 ** min(polls, 20)))

    def _collect(self, state: dict[str, Any], batch: Any) -> str:
        texts = (
            _patiently(self.client.files.content)(f).text for f in (batch.output_file_id, batch.error_file_id) if f
        )
        lines = [json.loads(line) for text in texts for line in text.split("\n") if line.strip()]
        self._close(state, lines, all_ran=batch.status == "completed")
        if batch.status == "failed":
            self.purchase.fatal = f"The batch was refused: {self.wire.clean(str(batch.errors))[:400]}"
        return batch.status

    def _close(self, state: dict[str, Any], lines: list[dict[str, Any]], all_ran: bool = False) -> None:
        """Requests that an expired or cancelled batch never ran are released, and stay missing."""
        results, unclear = {line["custom_id"]: line.get("response") or {} for line in lines}, []
        with self.ledger.transaction():
            for charge, *fields in state["orders"]:
                order = Order(*fields)
                response = results.get(order.key)
                if response is None and all_ran:
                    self.purchase.book(order, charge, self.wire.failure(order, "the batch's results lack it"), False)
                elif response and response["status_code"] == 200:
                    self.purchase.book(order, charge, *self.wire.read(order, response["body"]))
                else:
                    self.ledger.release(charge)
                    refusal = (
                        self.wire.refusal(response["status_code"], json.dumps(response["body"])) if response else None
                    )
                    if refusal and refusal.kind == "fatal":
                        self.purchase.fatal = refusal.cause
                    elif refusal and refusal.kind != "later":
                        self.purchase.reject(order, refusal.cause)
                        unclear += [refusal.cause] * (refusal.kind == "unclear")
            self.ledger.remember(None)
        self.purchase.weigh(unclear)
