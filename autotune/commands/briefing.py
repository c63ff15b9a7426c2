"""What a teacher must be told of the answers' form, since no prompt says it: the labels, the functions or the keys."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from autotune.prompts.sheet import Sheet
from autotune.verifiers.json_answers import canonical

MAX_NAMES = 500  # labels, functions or keys; with more, each request would be mostly this list
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def briefing(sheet: Sheet, n_prompts: int) -> str | None:
    golds, kind, layout = list(dict.fromkeys(sheet.sample_of_golds())), sheet.verifier.kind, sheet.layout
    if kind == "json":
        return None if layout.tools else _of_values([json.loads(canonical(gold) or "null") for gold in golds])
    is_labelled = kind == "exact" or (kind == "number" and (layout.answer or "").lower().startswith("label"))
    if not is_labelled or len(golds) > min(MAX_NAMES, n_prompts / 2):
        return None
    return f"Your answer is exactly one of these labels, whichever fits the user's message: {', '.join(sorted(golds))}"


def _of_values(values: Sequence[Any]) -> str | None:
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    if all(item.keys() == {"name", "arguments"} and isinstance(item["arguments"], dict) for item in items):
        by_name = defaultdict(list)
        for call in items:
            by_name[str(call["name"])].append(call["arguments"])
        functions = [f"{name}({', '.join(_keys(by_name[name]))})" for name in sorted(by_name)]
        form = 'Your answer is a call, {"name": ..., "arguments": {...}}, with the arguments that the user gives.'
        return "\n".join([f"{form} The functions are:", *functions]) if len(functions) <= MAX_NAMES else None
    keys, form = _keys(items), "an array of objects" if isinstance(values[0], list) else "an object"
    return (
        f"Your answer is {form}, with those of these keys that apply: {', '.join(keys)}"
        if len(keys) <= MAX_NAMES
        else None
    )


def _keys(objects: Iterable[dict[str, Any]]) -> list[str]:
    types = defaultdict(set)
    for one in objects:
        for key, value in one.items():
            types[key].add(_TYPES.get(type(value), "null"))
    return [f"{key}: {' or '.join(sorted(types[key]))}" for key in sorted(types)]
