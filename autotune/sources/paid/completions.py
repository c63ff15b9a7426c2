"""A chat completion as servers really send it: where the reasoning is, and what was used."""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from autotune.types import Finish
from autotune.verifiers.tool_calls import named_calls

_FINISHES: dict[str, Finish] = {"length": "cut_off", "content_filter": "refused"}
_ABORTED = ("error", "abort", "insufficient_system_resource")
# gpt-oss: <|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>final<|message|>REPLY<|return|>
_CHANNEL = re.compile(
    r"<\|channel\|>(\w+).*?<\|message\|>(.*?)(?=<\|(?:end|return|call|start|channel)\|>|\Z)", re.DOTALL
)
_STRIPPED_CHANNELS = re.compile(r"analysis(.*)assistantfinal(.*)", re.DOTALL)  # the same without its special tokens


class Completion(NamedTuple):
    text: str  # the reasoning leads it, as <think>...</think>
    finish: Finish
    refusal: str
    log_prob: float | None


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int  # reasoning included
    reasoning_tokens: int
    cache_write_tokens: int


def read_completion(payload: Any) -> Completion | None:
    """None if this is no finished completion."""
    try:
        choice = payload["choices"][0]
        if choice.get("finish_reason") in _ABORTED or choice.get("error") or payload.get("error"):
            return None
        message = choice["message"]
        text, refusal = message_text(message), str(message.get("refusal") or "")
        has_written = (payload.get("usage") or {}).get("completion_tokens")
        if not (text or refusal or has_written or choice.get("finish_reason") in _FINISHES):
            return None
        finish = "refused" if refusal else _FINISHES.get(choice.get("finish_reason"), "complete")
    except LookupError, TypeError, AttributeError:
        return None
    return Completion(text, finish, refusal, _log_prob(choice))


def message_text(message: dict[str, Any]) -> str:
    """An assistant's turn as a trace: its reasoning, what it says, and then its tool calls."""
    content = message.get("content") or ""
    thoughts = [message.get("reasoning_content") or message.get("reasoning") or _details(message)]
    if isinstance(content, list):  # Mistral: parts of type "thinking" and "text"
        thoughts += [_plain(part.get("thinking") or part.get("text")) for part in content if _is_thought(part)]
        content = _plain([part for part in content if not _is_thought(part)])
    if channels := _CHANNEL.findall(content):
        inline_calls = [f"<tool_call>\n{call}\n</tool_call>" for call in named_calls(content)]
        thoughts += [
            text for channel, text in channels if channel == "analysis" or (channel != "final" and not inline_calls)
        ]
        content = "\n".join([*(text for channel, text in channels if channel == "final"), *inline_calls])
    elif stripped := _STRIPPED_CHANNELS.fullmatch(content):
        thoughts, content = [*thoughts, stripped[1]], stripped[2]
    elif "</think>" in content:  # the chat template may have opened the thought, or a parser taken only part of it
        thought, _, content = content.rpartition("</think>")
        thoughts.append(thought.replace("<think>", "").replace("</think>", ""))
    calls = message.get("tool_calls") or (
        [{"function": message["function_call"]}] if message.get("function_call") else ()
    )
    content = "\n".join([content.strip(), *(tool_call_text(call["function"]) for call in calls)])
    shown = [thought.strip() for thought in thoughts if thought.strip() not in ("", "[REDACTED]")]
    reasoning = "\n".join(dict.fromkeys(shown))
    return f"<think>\n{reasoning}\n</think>\n{content.strip()}" if reasoning else content.strip()


def tool_call_text(function: dict[str, Any]) -> str:
    """As Qwen, Hermes and SmolLM3 write one. Arguments that do not parse stay text, and the call is wrong."""
    arguments: Any = function.get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    call = json.dumps({"name": function["name"], "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _details(message: dict[str, Any]) -> str:
    """OpenRouter's `reasoning_details`. An encrypted one has no text."""
    return "\n".join(part.get("text") or part.get("summary") or "" for part in message.get("reasoning_details") or ())


def _is_thought(part: dict[str, Any]) -> bool:
    return part.get("type") in ("thinking", "reasoning")


def _plain(parts: Any) -> str:
    return parts if isinstance(parts, str) else "".join(part.get("text") or "" for part in parts or ())


def _log_prob(choice: dict[str, Any]) -> float | None:
    try:
        return float(sum(token["logprob"] for token in choice["logprobs"]["content"]))
    except LookupError, TypeError:
        return None


def read_usage(payload: Any) -> Usage | None:
    try:
        usage = payload["usage"]
        read, written = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        uncounted = max(0, int(usage.get("total_tokens") or 0) - read - written)  # Gemini's and xAI's reasoning
        reasoned = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        cached = int((usage.get("prompt_tokens_details") or {}).get("cache_write_tokens") or 0)
    except LookupError, TypeError, ValueError, AttributeError, OverflowError:
        return None
    return Usage(read, written + uncounted, max(reasoned, uncounted), cached) if read > 0 and written >= 0 else None


def stated_cost(payload: Any) -> float | None:
    """With the user's own provider key, OpenRouter's `cost` is only its fee, and the provider bills the rest."""
    try:
        usage = payload["usage"]
        usd = float(usage["cost"])
        if usage.get("is_byok"):
            usd += float(usage["cost_details"]["upstream_inference_cost"])
    except LookupError, TypeError, ValueError, OverflowError:
        return None
    return usd if 0 <= usd < math.inf else None
