"""The verifiers that compare canonical forms, and so cannot hang: `exact`, `text`, `number` and `choice`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from autotune.config.verifier import VerifierConfig
from autotune.types import Prompt, Verdict
from autotune.verifiers.blocks import fenced
from autotune.verifiers.extract import extract, stated
from autotune.verifiers.markers import RETRACTION
from autotune.verifiers.quantities import quantity, units_differ
from autotune.verifiers.text import plain, single_spaced, tidy
from autotune.verifiers.thinking import without_thinking
from autotune.verifiers.whole_answers import whole_answer

_SYNONYMS = {"yes": "true", "no": "false"}


class Exact:
    """Compares short text. The other verifiers subclass it; protocols.py says what each member is for."""

    instruction = 'End with a line of the form "Answer: X", where X is the answer alone.'
    is_structured = False
    sound_gold: str | None = r"^[a-zA-Z0-9]{1,99}$"

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        return cls()

    @property
    def fault(self) -> str:
        return ""

    def find(self, reply: str) -> str | None:
        return extract(reply)

    def shown(self, found: str) -> str:
        return found

    def stated(self, reply: str) -> str | None:
        return stated(reply)

    def statement(self, answer: str) -> str:
        return f"Answer: {answer}"

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        return [self.judge(prompt.answer or "", answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def judge(self, gold: str, answer: str) -> Verdict:
        return "correct" if gold == answer or self.normalise(gold) == self.normalise(answer) else "wrong"

    def normalise(self, answer: str) -> str:
        text = plain(answer)
        return _SYNONYMS.get(text, text)


class Text(Exact):
    """Compares text of any number of lines, such as a grid or a program's output. Only spacing makes no difference."""

    instruction = "End with your answer, and nothing else, in a fenced block."
    is_structured = True
    sound_gold = None

    def find(self, reply: str) -> str | None:
        return self.stated(reply) or without_thinking(reply).strip() or None

    def stated(self, reply: str) -> str | None:
        return whole_answer(reply, languages=()) or whole_answer(reply)  # a program is more often the reasoning

    def statement(self, answer: str) -> str:
        return fenced(answer)

    def normalise(self, answer: str) -> str:
        return "\n".join(single_spaced(line) for line in answer.splitlines() if line.strip())


class Number(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the number alone, without units.'
    sound_gold = r"^-?[0-9]{1,99}(\.[0-9]{1,99})?$"

    def judge(self, gold: str, answer: str) -> Verdict:
        expected, found = quantity(gold), quantity(answer)
        if expected is None:
            return "error"
        if found is None or found.value != expected.value:
            return "wrong"
        if units_differ(expected.unit, found.unit) or units_differ(expected.currency, found.currency):
            return "wrong"
        return "correct"

    def normalise(self, answer: str) -> str:
        found = quantity(answer)
        if found is None:
            return plain(answer)
        return str(found.value)


class Choice(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the letter of your choice.'
    sound_gold = "^[a-zA-Z]$"

    def judge(self, gold: str, answer: str) -> Verdict:
        if (expected := letters(gold)) is None:
            return "error"
        return "correct" if letters(answer) == expected else "wrong"

    def normalise(self, answer: str) -> str:
        return letters(answer) or plain(answer)


_SEVERAL = re.compile(r"(?:\(?[A-Z]\)?[, ]*+){2,}")
_CAPITAL_FIRST = re.compile(r"[*(]*[A-Z][).:]")
_PART = re.compile(r"(?<!or )(?<![\w(])\(?[a-z]\)")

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


def letters(answer: str) -> str | None:
    """The one option that an answer names, or the several in `AC` or `(A), (C)`, in order."""
    if _SEVERAL.fullmatch(text := tidy(answer).replace(" and ", " ")):
        return "".join(sorted(set(re.findall("[a-z]", text.lower()))))
    return letter(answer)


def letter(answer: str) -> str | None:
    """The one option that `B`, `(b)` or `B. Paris` names."""
    if _CAPITAL_FIRST.match(tidy(answer)):  # then "(b)" is a part of that option, and not another one
        answer = _PART.sub("", answer)
    text = _TEXT_COMMAND.sub(r"\1", plain(answer)).replace("\\ ", " ").replace("**", "")
    found = _CHOICE.fullmatch(single_spaced(text))
    if not found:
        return None
    rest = found["text"] or found["aside"] or ""
    if _ANOTHER_CHOICE.search(rest) or RETRACTION.search(rest):
        return None
    return found["letter"]
