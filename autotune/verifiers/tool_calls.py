"""Tool calls that name their function outside the JSON, as some models write them inline."""

import json
import re
from contextlib import suppress
from typing import Any

_NAMED = re.compile(
    r"""
      <function= (?P<tagged> [\w.-]+ ) >                                            # Llama, Qwen3-Coder
    | \[TOOL_CALLS\] (?P<mistral> [\w.-]+ ) (?: \[CALL_ID\] \w+ )? \[ARGS\]
    | to=functions\. (?P<harmony> [\w.-]+ ) .{0,60}? <\|message\|>                  # gpt-oss
    """,
    re.VERBOSE,
)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?((?:(?!</?parameter).)*?)\n?</parameter>", re.DOTALL)


def named_calls(text: str) -> list[str]:
    """Each as {"name": ..., "arguments": ...}. Arguments that do not parse stay text, so that the call is wrong."""
    starts, calls = list(_NAMED.finditer(text)), []
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        body = text[start.end() : following.start() if following else None].strip()
        arguments: Any = body
        if body.startswith(("<parameter=", "</function>")):
            arguments = {name: _typed(value) for name, value in _PARAMETER.findall(body)}
        with suppress(ValueError, RecursionError):
            arguments = json.JSONDecoder().raw_decode(body)[0]
        calls.append(json.dumps({"name": start[start.lastindex or 0], "arguments": arguments}, ensure_ascii=False))
    return calls


def _typed(value: str) -> Any:
    """This form has no quotes, so what reads as JSON is taken to be JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value
