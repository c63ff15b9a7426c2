"""A reply's key in the trace store. Changing how one is made would buy every stored reply again."""

import hashlib
import json
from typing import Any

_STEP_BY_STEP = "{prompt}\n\nThink step by step. "
# Every verifier reads each of these forms, so a reply that was asked for one serves a run with another verifier.
_INTERCHANGEABLE = [
    _STEP_BY_STEP + 'End with a line of the form "Answer: X", where X is the answer alone.',
    _STEP_BY_STEP + 'End with a line of the form "Answer: X", where X is the number alone, without units.',
    _STEP_BY_STEP + 'End with a line of the form "Answer: X", where X is the letter of your choice.',
    _STEP_BY_STEP + r"Put your final answer in \boxed{}.",
]


def store_key(*decisive: Any) -> str:
    """A hash of everything that decides a reply."""
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32]


def template_with(instruction: str) -> str:
    return _STEP_BY_STEP + instruction


def usable_templates(given: str | None, default: str) -> list[str]:
    """The template to ask with, and then those whose stored replies will do as well."""
    if given or default not in _INTERCHANGEABLE:
        return [given or default]
    return list(dict.fromkeys([default, *_INTERCHANGEABLE]))
