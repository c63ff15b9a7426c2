"""The `json` verifier: the same value, in any key order and spacing. A tool call is such a value."""

import json
import re
from collections.abc import Iterator
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

from autotune.types import Verdict
from autotune.verifiers.blocks import blocks_of, fenced
from autotune.verifiers.simple import Exact
from autotune.verifiers.thinking import without_thinking
from autotune.verifiers.tool_calls import named_calls
from autotune.verifiers.whole_answers import whole_answer

_MAX_TRIES = 200  # brackets at which a value is looked for: a model that loops can write thousands
_MASKS = 0xF0000  # private-use characters, one for each value, so that a masked one can be found again
_BRACKET = re.compile(r"[{\[]")
_EXACTLY = Context(prec=10_000)
# What may lead a value that is given as the answer: the start of a line, a colon, "is", or a model's marker of a call.
_LEAD = re.compile(r"(?:^|[\n:：]|\bis|\[TOOL_CALLS\]|<\|python_tag\|>|####)[\s*_`]*\Z")
_OPENED = re.compile(r'[\n:]\s*\{(?=\s*")')
_LINE_END = re.compile(r"[ \t.*_`]*$", re.MULTILINE)
_HEDGE = re.compile(r"[\s*_`,]*(?:or|and)\b[\s*_`]*[{\[]|\s*[,}\]]\s*[\"{\[}\]]")


class Json(Exact):
    instruction = "End with your answer as JSON, in a ```json block. If you have tools, call them instead."
    is_structured = True
    sound_gold = None

    def find(self, reply: str) -> str | None:
        return json_answer(reply)

    def stated(self, reply: str) -> str | None:
        return json_answer(reply)

    def statement(self, answer: str) -> str:
        return fenced(answer, "json") if "\n" in answer else f"Answer: {answer}"

    def judge(self, gold: str, answer: str) -> Verdict:
        if (expected := canonical(gold)) is None:
            return "error"
        return "correct" if canonical(answer) == expected else "wrong"

    def normalise(self, answer: str) -> str:
        return canonical(answer) or answer


def json_answer(reply: str) -> str | None:
    """A reply's tool calls; else the last JSON that it gives as its answer, whether that parses or not."""
    text = without_thinking(reply).strip()
    if canonical(text):
        return text
    values = list(_given_values(text))
    masked = text
    for i, (start, end) in enumerate(values):  # a fence or a label inside one of its strings is only text
        masked = masked[:start] + chr(_MASKS + i) * (end - start) + masked[end:]
    blocks = list(blocks_of(masked))
    tagged = [_inside(text[block.start : block.end]) for block in blocks if block.kind == "tool_call"]
    if calls := (named_calls(text) if named_calls(masked) else tagged):
        return _together(calls)
    marked = whole_answer(masked, ("json", "jsonc", "json5", "tool_call"))
    start = -1 if marked is None else masked.rfind(marked)
    ends_reply = values and values[-1][1] == len(text) and text[-1] == "}"
    if marked is None or (ends_reply and values[-1][0] >= start + len(marked)):
        if broken := _OPENED.search(masked, values[-1][1] if values else len(text)):  # which displaces an earlier one
            return text[broken.end() - 1 :]
        on_own_lines = [span for span in values if _LINE_END.match(text, span[1])]  # and not "[1] Wikipedia"
        return _last_run(text, on_own_lines) if on_own_lines else text if text.startswith(("{", "[")) else None
    inner = [(first, last) for first, last in values if start <= first < start + len(marked)]
    if inner and not masked[start : inner[0][0]].strip(" *_`"):
        return _last_run(text, inner, whole=True)  # without the words or the markup after it
    return text[start : start + len(marked)]


def _last_run(text: str, spans: list[tuple[int, int]], whole: bool = False) -> str:
    """Values that follow one another, as parallel calls do, are one list."""
    first = 0 if whole else len(spans) - 1
    while first and not text[spans[first - 1][1] : spans[first][0]].strip():
        first -= 1
    return _together([text[start:end] for start, end in spans[first:]])


def _together(values: list[str]) -> str:
    return values[0] if len(values) == 1 else f"[{', '.join(values)}]"


def _inside(call: str) -> str:
    return call.removeprefix("<tool_call>").removesuffix("</tool_call>").strip()


def _given_values(text: str) -> Iterator[tuple[int, int]]:
    """Where objects and arrays stand that are neither a part of a sentence nor of a larger, broken value."""
    position = 0
    for _ in range(_MAX_TRIES):
        if not (bracket := _BRACKET.search(text, position)):
            return
        start, position = bracket.span()
        before = text[max(0, start - 40) : start]
        try:
            position = _DECODER.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            position = max(position, error.pos)
        except ValueError, RecursionError, ArithmeticError:
            return
        else:
            is_led = _LEAD.search(before) or before.endswith(("<tool_call>", "<answer>"))
            if is_led and not before.rstrip().endswith('":') and not _HEDGE.match(text, position):
                yield start, position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse, object_pairs_hook=_object)


@lru_cache(maxsize=2**12)
def canonical(text: str) -> str | None:
    """One spelling for each value; None if this is not JSON."""
    try:
        return _spelled(_as_calls(_DECODER.decode(text)))
    except ValueError, RecursionError, ArithmeticError:
        return None


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_spelled(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, Decimal):  # JSON has one type of number: 1.0 is 1
        return str(value.normalize(_EXACTLY)) if value else "0"
    return json.dumps(value)


def _as_calls(value: Any) -> Any:
    """Models and APIs write the same tool calls in several ways. Any other value stays as it is."""
    calls = [_call(item) for item in (value if isinstance(value, list) else [value])]
    return calls if calls and all(calls) else value


def _call(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and "function" in value and value.keys() <= {"id", "type", "function"}:
        value = value["function"]
    if not isinstance(value, dict) or value.keys() - _wrapping(value) not in (
        {"name", "arguments"},
        {"name", "parameters"},
    ):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        arguments = _DECODER.decode(arguments)
    if isinstance(arguments, dict):  # a typed table gives each call the arguments of all, as nulls
        arguments = {name: argument for name, argument in arguments.items() if argument is not None}
    return {"name": value["name"], "arguments": arguments}


def _wrapping(call: dict[str, Any]) -> set[str]:
    return {"id", "type"} if call.get("type", "function") == "function" else set()
