"""The chat-completions format: what is sent, what it can cost at worst, and what each answer means."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from autotune.config.sources import OpenAI
from autotune.errors import InputError
from autotune.sources.keys import store_key, usable_templates
from autotune.sources.paid.completions import Usage, read_completion, read_usage, stated_cost
from autotune.sources.paid.seller import Fault, Order, Receipt
from autotune.types import Reply, Request, as_messages, split_tools

# Tokens that a chat template may add. Some bring a default system prompt of their own.
OVERHEAD_A_REQUEST, OVERHEAD_A_MESSAGE, OVERHEAD_OF_TOOLS = 256, 16, 1024
PRIORITY_MARKUP, CACHE_WRITE_MARKUP = 1.75, 1.25  # OpenAI's

# These refuse `max_tokens` for reasoning models, or do not count reasoning against it. Many others know only it.
_WANT_NEWER_NAME = (".openai.com", ".azure.com", ".x.ai", ".aliyuncs.com")
_MAY_BE_BILLED = (400, 408, 504, 524)  # the model may have run: Azure says so of the first two

_EMPTY_ACCOUNT = re.compile(r"insufficient[_ ](?:quota|balance|credit|fund)|credit balance|billing_hard_limit", re.I)
_UNKNOWN_MODEL = re.compile(
    r"model\b.{0,120}(?:not (?:found|exist)|not a valid|deprecated|decommissioned|retired)"
    r"|(?:invalid|unknown) model|model_not_found",
    re.I,
)
_THIS_PROMPT = re.compile(
    r"context.(?:length|size|window)|too long|content.(?:filter|policy|exists|management)|flagged|moderation", re.I
)
_A_SETTING = re.compile(r"(?:unsupported|unknown|unrecognized)[_ ](?:parameter|value|field|request argument)", re.I)
_CONTEXT_LENGTH = re.compile(r"(?:context (?:length|size|window)(?: is| of)?|max_model_len\W)\s*(\d+)", re.I)


class ChatApi:
    def __init__(self, settings: OpenAI, default_template: str) -> None:
        self.settings, self.url = settings, settings.base_url.rstrip("/")
        self.host = urlsplit(self.url).hostname or ""
        self.api_key = os.environ.get(settings.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]*", self.api_key):
            raise InputError(f"${settings.api_key_env} holds a space or a character that no key has. Set it again.")
        self.templates = usable_templates(settings.template, default_template)
        log_probs = None if settings.log_floor is None else True
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "logprobs": log_probs}
        self.fields = {"model": settings.model} | {k: v for k, v in sampling.items() if v is not None} | settings.extra
        usual_name = "max_completion_tokens" if self.host.endswith(_WANT_NEWER_NAME) else "max_tokens"
        self.limit_name = settings.max_tokens_field or usual_name
        self.limits: dict[str, Any] = {self.limit_name: settings.max_tokens}  # they do not decide a reply
        if self.host == "openrouter.ai" and (prices := settings.usd_per_mtok):  # its providers' prices differ
            ceiling = {"max_price": {"prompt": prices.input, "completion": prices.output}}
            self.limits["provider"] = ceiling | settings.extra.get("provider", {})
        self._extra_bytes = len(json.dumps(settings.extra)) if settings.extra else 0  # tools and schemas are input too

    def order(self, request: Request) -> Order:
        settings = self.settings
        chats = [as_messages(request.prompt.input, template, settings.system) for template in self.templates]
        # No tokenizer makes more than one token of a byte.
        text_tokens = sum(OVERHEAD_A_MESSAGE + _n_bytes(message) for message in chats[0])
        messages, tools = split_tools(chats[0])
        input_tokens = OVERHEAD_A_REQUEST + self._extra_bytes + text_tokens
        return Order(
            keys=tuple(store_key("openai", self.url, self.fields, chat, request.sample) for chat in chats),
            request_id=request.id,
            body=self.fields | self.limits | {"messages": messages} | ({"tools": tools} if tools else {}),
            max_usd=settings.price(input_tokens, settings.max_tokens),
            max_tokens=settings.max_tokens,
            max_input_tokens=input_tokens,
        )

    def clean(self, text: str) -> str:
        """A server's words, without our key and without halves of characters."""
        text = text.replace(self.api_key, "[key]") if len(self.api_key) >= 8 else text
        return text.encode(errors="replace").decode()

    def read(self, order: Order, payload: Any) -> Receipt | Fault:
        """The body of an HTTP 200, as text or parsed."""
        with suppress(ValueError, RecursionError):
            payload = json.loads(payload) if isinstance(payload, str) else payload
        if (completion := read_completion(payload)) is None:
            return self._no_completion(payload)._replace(usd=stated_cost(payload))
        usage = read_usage(payload)
        usd = stated_cost(payload)
        reply = Reply(
            text=self.clean(completion.text),
            finish=completion.finish,
            cause=self.clean(completion.refusal)[:400],
            log_prob=completion.log_prob,
            input_tokens=usage.input_tokens if usage else order.max_input_tokens,
            output_tokens=usage.output_tokens if usage else order.max_tokens,
            hidden_tokens=usage.reasoning_tokens if usage and "<think>" not in completion.text else 0,
            stated_usd=self._surcharged(payload, usage) if usage and usd is None else usd,
        )
        if usage is None:
            return Receipt(reply, usd)
        listed = self.settings.price(usage.input_tokens, usage.output_tokens)
        is_estimate, usd = usd is None, listed if reply.stated_usd is None else reply.stated_usd
        is_overrun = listed > order.max_usd or (usd > 0 and usage.output_tokens > order.max_tokens + OVERHEAD_A_MESSAGE)
        return Receipt(reply, usd, is_estimate=is_estimate, overrun=self._overrun(order, usage) if is_overrun else "")

    def _surcharged(self, payload: dict[str, Any], usage: Usage) -> float | None:
        """The cost, where it is not simply tokens at the config's prices. These are for the tier that it asks for."""
        is_priority = payload.get("service_tier") in ("priority", "fast") and "service_tier" not in self.fields
        if not self.settings.usd_per_mtok or not (is_priority or usage.cache_write_tokens):
            return None
        input_tokens = usage.input_tokens + (CACHE_WRITE_MARKUP - 1) * usage.cache_write_tokens
        return self.settings.price(input_tokens, usage.output_tokens) * (PRIORITY_MARKUP if is_priority else 1)

    def _overrun(self, order: Order, usage: Usage) -> str:
        other_name = "max_tokens" if self.limit_name == "max_completion_tokens" else "max_completion_tokens"
        return (
            f"{self.url} reports {usage.input_tokens} input and {usage.output_tokens} output tokens for a request that "
            f"allowed {order.max_input_tokens} and {order.max_tokens}. If {self.limit_name} does not cap its thinking, "
            f'set max_tokens_field = "{other_name}"; or raise max_tokens to cover what it writes.'
        )

    def _no_completion(self, payload: Any) -> Fault:
        """A maintenance page, an empty body, or an error that came after the status had been sent."""
        error = payload.get("error") if isinstance(payload, dict) else None
        status = error.get("code") if isinstance(error, dict) else None
        if isinstance(status, int) and status >= 400:
            return self.fault(status, json.dumps(error))._replace(may_be_billed=True)
        cause = f"Its answer is not a finished chat completion: {self._excerpt(str(payload))}"
        return Fault("passing", cause, may_be_billed=True)

    def fault(self, status: int, text: str, headers: Mapping[str, str] = {}) -> Fault:
        """What an error status means."""
        said, settings, is_billed = f"HTTP {status}: {self._excerpt(text)}", self.settings, status in _MAY_BE_BILLED
        is_busy = status == 402 and "retry-after" in headers  # OpenRouter: too much is in flight for the balance
        if not is_busy and (status == 402 or (status < 500 and _EMPTY_ACCOUNT.search(text))):
            return Fault("fatal", f"The account at {self.url} is empty. Add credit, and run again. {said}")
        if is_busy or status in (408, 409, 425, 429) or status >= 500:
            return Fault("passing", said, is_billed, retry_after(headers))
        if (context := _CONTEXT_LENGTH.search(text)) and (cause := self.leaves_no_room(int(context[1]))):
            return Fault("fatal", f"{cause} {said}")
        if status != 401 and _THIS_PROMPT.search(text) and not (status == 403 and "account" in text.lower()):
            return Fault("this_prompt", said, is_billed)
        if status in (401, 403):
            return Fault("fatal", f"{self.url} refuses the key in ${settings.api_key_env}. Set a valid one. {said}")
        if status == 404 or _UNKNOWN_MODEL.search(text):
            advice = "Check model and base_url: the run can go on with another."
            return Fault("fatal", f"{self.url} does not serve {settings.model!r}. {advice} {said}")
        if self.limit_name == "max_tokens" and "max_completion_tokens" in text and _A_SETTING.search(text):
            return Fault("fatal", f'{self.url} wants max_tokens_field = "max_completion_tokens". Set it. {said}')
        return Fault("unclear", said, is_billed and not _A_SETTING.search(text))

    def leaves_no_room(self, context_length: int) -> str | None:
        if self.settings.max_tokens + OVERHEAD_A_REQUEST <= context_length:
            return None
        return (
            f"max_tokens is {self.settings.max_tokens}, which leaves no room for a prompt in the server's context of "
            f"{context_length} tokens. Lower {self.settings.role}.max_tokens, to {context_length // 2} for instance."
        )

    def _excerpt(self, text: str) -> str:
        return " ".join(self.clean(text).split())[:400]


def _n_bytes(message: dict[str, Any]) -> int:
    """Templates write tools out with indents, and with instructions on how to call them."""
    parts = [message[key] for key in ("tools", "tool_calls") if key in message]
    return len(message["content"].encode()) + sum(OVERHEAD_OF_TOOLS + len(json.dumps(part, indent=1)) for part in parts)


def retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, from a header that gives either seconds or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
