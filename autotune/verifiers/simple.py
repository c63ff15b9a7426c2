"""The verifiers that compare canonical forms, and so cannot hang: `exact`, `number` and `choice`."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from autotune.types import Prompt, Verdict
from autotune.verifiers.extract import RETRACTION, tidy


@lru_cache(1 << 14)
def plain(answer: str) -> str:
    """Without letter case, spacing, a final full stop or Unicode form. Superscripts stay: 2³ is not 23."""
    text = unicodedata.normalize("NFC", tidy(answer).casefold())
    if not text.isascii():
        lossy = ("<super>", "<sub>", "<fraction>")
        text = "".join(
            c if unicodedata.decomposition(c).startswith(lossy) else unicodedata.normalize("NFKC", c) for c in text
        ).translate(str.maketrans("’‘“”−–", "''\"\"--"))
    return " ".join(text.split())


class Exact:
    instruction = 'End with a line of the form "Answer: X", where X is the answer alone.'

    @property
    def fault(self) -> str:
        return ""

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        return [self.judge(prompt.answer or "", answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def judge(self, gold: str, answer: str) -> Verdict:
        return "correct" if plain(gold) == plain(answer) else "wrong"

    def normalise(self, answer: str) -> str:
        return plain(answer)


class Quantity(NamedTuple):
    value: Fraction
    percent: bool
    unit: str
    currency: str


_DECORATION = re.compile(r"\\?\$|[€£¥]|\*\*|\\[,!;]|\\[()]|^[a-z] ?= ?")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?"
_QUANTITY = re.compile(
    rf"""(?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d+)\ )? (?P<over>{_DECIMAL.replace(" ", "[ ]")})\ ?/\ ?(?P<under>\d+(?:\.\d+)?)
      | (?P<decimal>{_DECIMAL.replace(" ", "[ ]")}) )
    (?P<percent>\ ?(?:%|percent\b))? (?:\ (?P<scale>hundred|thousand|million|billion|trillion)\b)?
    (?P<unit> \ ?°\ ?[cf]?
      | (?: (?:km|kg|cm|mm|ml|mg|mph|lbs?|ft)\b | [ /] [^\W\d_][^\d\\+*=<>^]* ) (?:\^\{{?[23]\}}?)? )?""",
    re.VERBOSE,
)
_SCALES = {None: 1, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NOT_A_UNIT = re.compile(  # words that hedge, deny or change the number before them, and the constants e, i, x and y
    r"""\b(?: or|not|and|but|maybe|wait|wrong|incorrect|is|isn't|too
        | plus|minus|divided|multiplied|squared|cubed|factorial|pi|π|sin|cos|tan|ln|log|half|halves
        | (?:dozen|lakh|crore|third|hundred|thousand|[mb]illion|trillion)s?
        | (?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?
        | january|february|march|april|june|july|august|september|october|november|december )\b
        | \btimes\ (?!a\b|per\b|each\b) | \? | ^[eikxy]$""",
    re.VERBOSE,
)


@lru_cache(1 << 14)
def quantity(answer: str) -> Quantity | None:
    """One number, read exactly, with an optional unit. Ranges, hedges and expressions are not numbers."""
    if len(answer) > 1000 or re.search(r"\d ?[MB]\.?$", answer):  # millions, and not metres
        return None
    if answer.isdecimal():
        return Quantity(Fraction(int(answer)), False, "", "")
    text = plain(answer).replace("{,}", ",").replace(r"\%", "%").replace("\\ ", " ")
    text = re.sub(r"\\(?:text|mathrm)\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\\[dt]?frac(\d)(\d)", r" \1/\2", re.sub(r"\^\{?\\circ\}?", "°", text))
    text = re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r" \1/\2", text)
    found = _QUANTITY.fullmatch(" ".join(_DECORATION.sub("", text).split()))
    if not found or NOT_A_UNIT.search(unit := (found["unit"] or "").strip()):
        return None
    if (under := Fraction(found["under"] or 1)) == 0:
        return None
    value = int(found["whole"] or 0) + Fraction(re.sub("[, ]", "", found["decimal"] or found["over"])) / under
    value *= _SCALES[found["scale"]] * (-1 if found["sign"] == "-" else 1)
    return Quantity(value, bool(found["percent"]), unit, "".join(re.findall(r"[€£¥]|\$(?=\d)", text)[:1]))


def units_differ(one: str, other: str) -> bool:
    """A unit may be left out, but not replaced."""
    return len({unit.removesuffix("s").removesuffix("e") for unit in (one, other) if unit}) > 1


class Number(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the number alone, without units.'

    def judge(self, gold: str, answer: str) -> Verdict:
        expected, found = quantity(gold), quantity(answer)
        if expected is None:
            return "error"
        if found is None or found[:2] != expected[:2]:
            return "wrong"
        return "wrong" if any(map(units_differ, expected[2:], found[2:])) else "correct"

    def normalise(self, answer: str) -> str:
        found = quantity(answer)
        return f"{found.value}{'%' * found.percent}" if found else plain(answer)


_CHOICE = re.compile(r"(?:(?:option|choice) )?[(\[]?([a-z])(?:[)\].:,]+(?: (.*))?| (?:- |\()(.*))?")
_ANOTHER_CHOICE = re.compile(r"^(?:or|and)\b|^\(?[a-z](?:$|[,).])|\bor \(?[a-z](?:$|[).])|\s\(?[a-z]\)")


def letter(answer: str) -> str | None:
    """The one option that `B`, `(b)` or `B. Paris` names."""
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", plain(answer)).replace("\\ ", " ").replace("**", "")
    found = _CHOICE.fullmatch(" ".join(text.split()))
    rest = (found[2] or found[3] or "") if found else ""
    return found[1] if found and not _ANOTHER_CHOICE.search(rest) and not RETRACTION.search(rest) else None


class Choice(Exact):
    instruction = 'End with a line of the form "Answer: X", where X is the letter of your choice.'

    def judge(self, gold: str, answer: str) -> Verdict:
        if letter(gold) is None:
            return "error"
        return "correct" if letter(gold) == letter(answer) else "wrong"

    def normalise(self, answer: str) -> str:
        return letter(answer) or plain(answer)
