"""Read an answer as one exact number with its unit: `$1,200.50`, `2 1/2 cups`, `\\frac{3}{4}`, `15%`."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from autotune.verifiers.text import plain, single_spaced

_MAX_LENGTH = 1000  # characters


class Quantity(NamedTuple):
    value: Fraction
    unit: str = ""
    currency: str = ""


# "5M" and "5 B" are millions and billions. Once the case is folded, they would pass for units.
_ABBREVIATED_SCALE = re.compile(r"\d ?[MB]\.?$")
# LaTeX, and the plain text for it, in the order of replacement.
_LATEX_TO_TEXT = (
    (re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}"), r" \1"),  # 5\text{cm}
    (re.compile(r"\^\{?\\circ\}?"), "°"),  # 90^\circ
    (re.compile(r"\\[dt]?frac(\d)(\d)"), r" \1/\2"),  # \frac12
    (re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}"), r" \1/\2"),  # \frac{1}{2}
    (re.compile(r"(?<=\d) \(([a-z ]+)\)$"), r" \1"),  # 9 (apples), which is no LaTeX
)
_DECORATION = re.compile(
    r"""
      \\?\$ | [€£¥]       # a currency, or the dollars around maths
    | \*\*                # bold
    | \\[,!;] | \\[()]    # LaTeX's spaces, and its brackets around maths
    | ^ [a-z] \ ? = \ ?   # "x = "
    """,
    re.VERBOSE,
)
# "(214)", as contests print an answer
_BRACKETED = re.compile(r"^\((\d+)\)$")
# "€", or a dollar sign that leads a digit, as in "$5"
_CURRENCY = re.compile(r"[€£¥]|\$(?=\d)")
_DECIMAL = r"""
    (?: (?: [1-9]\d{0,2} (?:,\d{3})+      # 1,200
          | [1-9]\d{0,2} (?:\ \d{3})+     # 1 200
          | \d+ )                         # 1200
        (?:\.\d+)?
      | \.\d+ )                           # .5
    (?: e [-+]? \d{1,3} )?                # 1.2e3
"""
_UNIT = r"""
      \ ? ° \ ? [cf]?                                 # 20 °c
    | (?: (?:km|kg|cm|mm|ml|mg|mph|lbs?|ft) \b        # 5km: only these may touch the number
        | [ /] [^\W\d_] [^\d\\+*=<>^]* )              # "5 apples a day", "5/hour": words, and no maths
      (?: \^ \{? [23] \}? )?                          # 5 cm^2
"""
_QUANTITY = re.compile(
    rf"""
    (?P<sign> [-+]? ) \ ?
    (?: (?: (?P<whole> \d+ ) \ )?                     # the 2 of "2 1/2"
        (?P<numerator> {_DECIMAL} ) \ ? / \ ? (?P<denominator> \d+ (?:\.\d+)? )
      | (?P<decimal> {_DECIMAL} ) )
    (?: \ ? (?: % | percent\b ) )?                     # 40% is 40
    (?: \ (?P<scale> hundred|thousand|million|billion|trillion ) \b )?
    (?P<unit> {_UNIT} )?
    """,
    re.VERBOSE,
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NOT_A_UNIT = re.compile(
    r"""
      \b (?: or|not|and|but|maybe|wait|wrong|incorrect|is|isn't|too                   # hedges: "5 or so"
           | plus|minus|divided|multiplied|squared|cubed|factorial                    # operations: "5 squared"
           | pi|π|sin|cos|tan|ln|log|half|halves
           | (?:dozen|lakh|crore|third|hundred|thousand|[mb]illion|trillion) s?       # multiples: "5 dozen"
           | (?:four|fif|six|seven|eigh|nin|ten|hundred|thousand) ths?                # parts: "5 sixths"
           | january|february|march|april|june|july|august                            # dates: "5 march"
           | september|october|november|december ) \b
    | \b times \ (?! a\b | per\b | each\b )       # "5 times six", but not "5 times a day"
    | \?                                          # "5 apples?"
    | ^ [eikxy] $                                 # a constant, a variable or thousands: "5 i", "5 k"
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=2**14)
def quantity(answer: str) -> Quantity | None:
    """One number, read exactly, with an optional unit. Ranges, hedges and expressions are not numbers."""
    if len(answer) > _MAX_LENGTH or _ABBREVIATED_SCALE.search(answer):
        return None
    if answer.isdecimal():
        return Quantity(Fraction(int(answer)))
    text = _without_latex(plain(answer))
    found = _QUANTITY.fullmatch(_BRACKETED.sub(r"\1", single_spaced(_DECORATION.sub("", text))))
    if not found:
        return None
    unit = (found["unit"] or "").strip()
    if NOT_A_UNIT.search(unit):
        return None
    value = _value(found)
    if value is None:
        return None
    currency = _CURRENCY.search(text)
    return Quantity(value, unit=unit, currency=currency[0] if currency else "")


def units_differ(one: str, other: str) -> bool:
    """A unit may be left out, but not replaced."""
    return bool(one and other) and _stem(one) != _stem(other)


def _stem(unit: str) -> str:
    """The same for "inch" and "inches", and for "mile" and "miles"."""
    return unit.removesuffix("s").removesuffix("e")


def _without_latex(text: str) -> str:
    text = text.replace("{,}", ",").replace(r"\%", "%").replace("\\ ", " ")
    for pattern, replacement in _LATEX_TO_TEXT:
        text = pattern.sub(replacement, text)
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    """The number in a match of `_QUANTITY`; None if it divides by zero."""
    denominator = Fraction(found["denominator"] or 1)
    if denominator == 0:
        return None
    digits = (found["decimal"] or found["numerator"]).replace(",", "").replace(" ", "")
    value = int(found["whole"] or 0) + Fraction(digits) / denominator
    if found["scale"]:
        value *= _SCALES[found["scale"]]
    return -value if found["sign"] == "-" else value
