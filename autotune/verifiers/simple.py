"""The verifiers that compare canonical forms, and so cannot hang: `exact`, `number` and `choice`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from autotune.config.run import VerifierConfig
from autotune.types import Prompt, Verdict
from autotune.verifiers.markers import RETRACTION
from autotune.verifiers.quantities import quantity, units_differ
from autotune.verifiers.text import plain, single_spaced


class Exact:
    """Compares text. The other verifiers that have a gold answer subclass it, and define `judge` anew."""

    instruction = 'End with a line of the form "Answer: X", where X is the answer alone.'

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        return cls()

    @property
    def fault(self) -> str:
        return ""

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        return [self.judge(prompt.answer or "", answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def judge(self, gold: str, answer: str) -> Verdict:
        return "correct" if plain(gold) == plain(answer) else "wrong"

    def normalise(self, answer: str) -> str:
        return plain(answer)


class Number(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the number alone, without units.'

    def judge(self, gold: str, answer: str) -> Verdict:
        expected, found = quantity(gold), quantity(answer)
        if expected is None:
            return "error"
        if found is None or found.value != expected.value or found.percent != expected.percent:
            return "wrong"
        if units_differ(expected.unit, found.unit) or units_differ(expected.currency, found.currency):
            return "wrong"
        return "correct"

    def normalise(self, answer: str) -> str:
        found = quantity(answer)
        if found is None:
            return plain(answer)
        return f"{found.value}%" if found.percent else str(found.value)


class Choice(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the letter of your choice.'

    def judge(self, gold: str, answer: str) -> Verdict:
        if letter(gold) is None:
            return "error"
        return "correct" if letter(gold) == letter(answer) else "wrong"

    def normalise(self, answer: str) -> str:
        return letter(answer) or plain(answer)


# These patterns see `plain` text, which is in lower case.

# \textbf{(b)}
_TEXT_COMMAND = re.compile(r"\\text\w*\{([^{}]*)\}")
_CHOICE = re.compile(
    r"""
    (?: (?:option|choice) \ )? [(\[]? (?P<letter> [a-z] )    # "b", "(b", "option b"
    (?: [)\].:,]+ (?: \ (?P<text> .* ) )?                    # then ")" or ". paris"
      | \ (?: -\  | \( ) (?P<aside> .* ) )?                  # or " - paris" or " (paris)"
    """,
    re.VERBOSE,
)
_ANOTHER_CHOICE = re.compile(  # in the text after the first letter
    r"""
      ^ (?:or|and) \b                      # (b) "or c"
    | ^ \(? [a-z] (?: $ | [,).] )          # b, "c"
    | \b or \ \(? [a-z] (?: $ | [).] )     # b. "paris or c"
    | \s \(? [a-z] \)                      # (b) "paris (c) rome"
    """,
    re.VERBOSE,
)


def letter(answer: str) -> str | None:
    """The one option that `B`, `(b)` or `B. Paris` names."""
    text = _TEXT_COMMAND.sub(r"\1", plain(answer)).replace("\\ ", " ").replace("**", "")
    found = _CHOICE.fullmatch(single_spaced(text))
    if not found:
        return None
    rest = found["text"] or found["aside"] or ""
    if _ANOTHER_CHOICE.search(rest) or RETRACTION.search(rest):
        return None
    return found["letter"]
