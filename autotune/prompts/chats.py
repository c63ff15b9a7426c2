"""A row's chat and tools, from OpenAI's or ShareGPT's form to the one that models are given."""

import json
from typing import Any

from autotune.prompts.cells import as_text, parsed, without_nulls
from autotune.sources.paid.completions import message_text
from autotune.types import Messages

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}


def read_chat(value: Any) -> tuple[Messages, str | None]:
    """The turns that ask, and the text of the assistant's turn that ends them, if one does. Raises ValueError."""
    try:
        listed = parsed(value)
        listed = listed[0] if len(listed) == 1 and isinstance(listed[0], list) else listed  # BFCL's one exchange
        turns = [_turn(without_nulls(turn), number) for number, turn in enumerate(listed)]
        reply = _reply_text(turns.pop()) if turns[-1]["role"] == "assistant" else None
        if turns[-1]["role"] in ("user", "tool") and turns[-1]["content"].strip():
            return _with_call_ids(turns), reply
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        pass
    raise ValueError('a chat must be a list of {"role": ..., "content": ...}, in text, with a user\'s turn last.')


def read_tools(value: Any) -> list[dict[str, Any]]:
    """In OpenAI's form. Raises ValueError."""
    listed = parsed(value) or []
    try:
        return [_tool(parsed(tool)) for tool in ([listed] if isinstance(listed, dict) else listed)]
    except LookupError, TypeError, AttributeError:
        raise ValueError('tools must be a list of {"name": ..., "description": ..., "parameters": ...}.') from None


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool.get("function") or tool)
    function.pop("type", None)
    parameters = parsed(function.pop("parameters", None) or function.pop("input_schema", None) or {})
    if not isinstance(parameters.get("type"), str) and "properties" not in parameters:  # only the properties are given
        parameters = {"type": "object", "properties": parameters}
    return {"type": "function", "function": {"name": function["name"]} | function | {"parameters": parameters}}


def _turn(turn: dict[str, Any], number: int) -> dict[str, Any]:
    speaker = turn.get("role") or turn["from"]
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or ([turn["function_call"]] if "function_call" in turn else [])
    if speaker == "function_call":
        content, calls = "", calls if isinstance(calls := parsed(content), list) else [calls]
    read = {"role": _ROLES.get(speaker.lower(), speaker), "content": _content(content, bool(calls), speaker)}
    if calls:
        read["tool_calls"] = [_call(call, f"call{number:03}{i:02}") for i, call in enumerate(calls)]
    return read | {key: turn[key] for key in ("tool_call_id", "reasoning_content", "reasoning") if key in turn}


def _content(content: Any, has_calls: bool, speaker: str) -> str:
    """Text, or a list of parts such as {"type": "text", "text": ...}."""
    if isinstance(content, str) or (content is None and has_calls):
        return content or ""
    return as_text(content) if _ROLES.get(speaker) == "tool" else "".join(part["text"] for part in content)


def _call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": call.get("id", default_id),
        "type": "function",
        "function": {"name": function["name"], "arguments": spelled},
    }


def _reply_text(turn: dict[str, Any]) -> str:
    return turn["content"] if turn.keys() == {"role", "content"} else message_text(turn)


def _with_call_ids(turns: Messages) -> Messages:
    """Servers want each result to name its call. Earlier thinking is no part of the question."""
    waiting: list[str] = []
    for turn in turns:
        turn.pop("reasoning_content", None)
        turn.pop("reasoning", None)
        waiting = [call["id"] for call in turn.get("tool_calls", ())] or waiting
        if turn["role"] == "tool" and waiting:
            turn.setdefault("tool_call_id", waiting.pop(0))
    return turns
