"""The chat-completions format: what is sent, what it can cost at worst, and what servers really answer."""

import ipaddress
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from autotune import config
from autotune.errors import InputError
from autotune.sources.local import store_key
from autotune.types import Finish, Reply, Request, as_messages

# Tokens that a chat template may add. Some bring a default system prompt of their own.
OVERHEAD_A_REQUEST, OVERHEAD_A_MESSAGE = 256, 16

_EMPTY_ACCOUNT = re.compile(r"insufficient[_ ](?:quota|balance|credit|fund)|credit balance|billing_hard_limit", re.I)
_UNKNOWN_MODEL = re.compile(
    r"model\b.{0,120}(?:not (?:found|exist)|not a valid)|(?:invalid|unknown) model|model_not_found", re.I
)
_THIS_PROMPT = re.compile(
    r"context.(?:length|size|window)|too long|content.(?:filter|policy|exists)|flagged|moderation", re.I
)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Order(NamedTuple):
    key: str  # in the trace store
    body: dict[str, Any]
    most_input: int  # tokens: no tokenizer makes more than one of a byte
    most_output: int
    most_usd: float


class Refusal(NamedTuple):
    """An error status. Nothing was billed."""

    kind: Literal["fatal", "later", "this_prompt", "unclear"]
    cause: str


class Wire:
    def __init__(self, settings: config.OpenAI, log_probs: bool) -> None:
        self.settings, self.url = settings, settings.base_url.rstrip("/")
        self.api_key = os.environ.get(settings.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]*", self.api_key):
            raise InputError(f"${settings.api_key_env} holds a space or a character that no key has. Set it again.")
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "logprobs": log_probs or None}
        self.fields = {"model": settings.model} | {k: v for k, v in sampling.items() if v is not None} | settings.extra
        # OpenAI's reasoning models refuse the older name, and other servers ignore the newer one.
        is_openai = (urlsplit(self.url).hostname or "").endswith((".openai.com", ".openai.azure.com"))
        self.limit = {"max_completion_tokens" if is_openai else "max_tokens": settings.max_tokens}
        self._extra_bytes = len(json.dumps(settings.extra)) if settings.extra else 0  # tools and schemas are input too

    def order(self, request: Request) -> Order:
        messages = as_messages(request.prompt.input, self.settings.template, self.settings.system)
        tokens = (
            OVERHEAD_A_REQUEST
            + self._extra_bytes
            + sum(OVERHEAD_A_MESSAGE + len(m["content"].encode()) for m in messages)
        )
        key = store_key("openai", self.url, self.fields, messages, request.sample)
        most = (tokens, self.settings.max_tokens)
        return Order(key, self.fields | self.limit | {"messages": messages}, *most, self.price(*most))

    def price(self, input_tokens: int, output_tokens: int) -> float:
        prices = self.settings.usd_per_mtok
        return (input_tokens * prices.input + output_tokens * prices.output) / 1e6 if prices else 0.0

    def clean(self, text: str) -> str:
        """A server's words, without our key and without halves of characters."""
        text = text.replace(self.api_key, "[key]") if len(self.api_key) >= 8 else text
        return text.encode(errors="replace").decode()

    def failure(self, order: Order, cause: str) -> Reply:
        """A request whose fate is unknown is taken to have cost its worst case."""
        return Reply("", "failed", self.clean(cause)[:400], None, order.most_input, order.most_output)

    def read(self, order: Order, payload: Any) -> tuple[Reply, bool]:
        """The reply in an HTTP 200, and whether the server said what it used."""
        try:
            payload = json.loads(payload) if isinstance(payload, str) else payload
            choice = payload["choices"][0]
            message = choice["message"]
            content, reasoning = _content_and_reasoning(message)
            finish: Finish = {"length": "cut_off", "content_filter": "refused"}.get(
                choice.get("finish_reason"), "complete"
            )  # type: ignore[assignment]
            if choice.get("finish_reason") in ("error", "abort", "insufficient_system_resource"):
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return self.failure(order, f"the server's answer is not a finished chat completion: {payload}"), False
        if "</think>" in content and "<think>" not in content:  # the template opened the thought
            content = f"<think>\n{content}"
        if reasoning and "</think>" not in content:
            content = f"<think>\n{reasoning}\n</think>\n{content}"
        refusal = self.clean(str(message.get("refusal") or ""))[:400]
        reply = Reply(self.clean(content), "refused" if refusal else finish, refusal, _log_prob(choice))
        if (usage := _usage(payload)) is None:
            return reply._replace(input_tokens=order.most_input, output_tokens=order.most_output), False
        hidden = 0 if "<think>" in content else usage[2]
        return reply._replace(input_tokens=usage[0], output_tokens=usage[1], hidden_tokens=hidden), True

    def refusal(self, status: int, text: str) -> Refusal:
        said, settings = f"HTTP {status}: {' '.join(self.clean(text).split())[:400]}", self.settings
        if status == 402 or (status < 500 and _EMPTY_ACCOUNT.search(text)):
            return Refusal("fatal", f"The account at {self.url} is empty. Add credit, and resume. {said}")
        if status in (408, 409, 425, 429) or status >= 500:
            return Refusal("later", said)
        if status != 401 and _THIS_PROMPT.search(text):
            return Refusal("this_prompt", said)
        if status in (401, 403):
            return Refusal("fatal", f"{self.url} refuses the key in ${settings.api_key_env}. Set a valid one. {said}")
        if status == 404 or _UNKNOWN_MODEL.search(text):
            return Refusal("fatal", f"{self.url} does not serve {settings.model!r}. Check model and base_url. {said}")
        return Refusal("unclear", said)


def retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, from a header that gives either seconds or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0


def _content_and_reasoning(message: dict[str, Any]) -> tuple[str, str]:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return content.strip(), (message.get("reasoning_content") or message.get("reasoning") or "").strip()


def _log_prob(choice: dict[str, Any]) -> float | None:
    try:
        return float(sum(token["logprob"] for token in choice["logprobs"]["content"]))
    except (LookupError, TypeError):
        return None


def _usage(payload: dict[str, Any]) -> tuple[int, int, int] | None:
    """Input, output and reasoning tokens. Some servers count reasoning in the total alone."""
    try:
        usage = payload["usage"]
        read, written = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        written = max(written, int(usage.get("total_tokens") or 0) - read)
        reasoned = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None
    return (read, written, reasoned) if read > 0 and written >= 0 else None
