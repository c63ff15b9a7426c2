"""What the `math` verifier must know about an answer before it can trust math-verify with it."""

import re

from autotune.verifiers.quantities import NOT_A_UNIT, quantity
from autotune.verifiers.text import plain

# A command, with its argument where that is a name and not maths: \frac, \text{cm}, \begin{pmatrix}
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
# A function that is written without its backslash: sqrt(2)
_FUNCTION = re.compile(r"sqrt|(?:arc)?(?:sin|cos|tan)|log|exp")
# "1 or 2"
_CONNECTIVE = re.compile(r"\b(?:or|not|and)\b")
# "1:00", "101_2"
_CLOCK_OR_BASE = re.compile(r"\d:\d|\d_")
# Three or more letters that stand alone: "Paris", but not those in "2abc", "abc^2" or "e^{abc}"
_WORD = re.compile(r"(?<![\w^{])[^\W\d_]{3,}(?![\w^}])")
# An operator and, later, a digit: "abc + 1"
_FORMULA = re.compile(r".*[-+^].*\d.*")
_USUAL_UNIT = re.compile(
    r"""
      °.*                               # degrees
    | [ckm]m | [km]g | ml | ft | lb     # the usual short ones
    | /.+                               # a rate: "/h"
    | .{3,}                             # a word
    """,
    re.VERBOSE,
)
# 5\text{ cm}^2
_VALUE_AND_UNIT = re.compile(r"(?P<value>.*\S)\s*\\(?:text\w*|mbox)\{(?P<unit>[^{}]+)\}(?:\^\{?[23]\}?)?")
# "x = 3"
_ASSIGNMENT = re.compile(r"(?P<variable>[a-zA-Z]) ?=")
# "R", or a whole command such as \Delta, so that its letters are passed over
_COMMAND_OR_CAPITAL = re.compile(r"\\[a-zA-Z]+|[A-Z]")
# \dfrac and \tfrac, which differ from \frac only in size
_SIZED_FRACTION = re.compile(r"\\[dt]frac")
# White space, \left, \right, and spaces such as \,
_SPACING = re.compile(r"\s|\\left|\\right|\\[,!;]")
# The "and" before a list's last item: "3, 5, \text{ and } 8"
_LAST_ITEM = re.compile(r",?(?:\s|\\q?quad)*(?:\\text\w*\{,?\s*and\s*\}|(?<=\s)and\s)(?:\s|\\q?quad)*")
_PERCENT_SIGN = re.compile(r"\s*\\?%")


def as_list(answer: str) -> str:
    return _LAST_ITEM.sub(", ", answer)


def without_percent(answer: str) -> str:
    return _PERCENT_SIGN.sub("", answer)


def is_prose(answer: str) -> bool:
    """As LaTeX, `abc` is a product that equals `cba`, and `1:00` is a division by zero."""
    rest = _FUNCTION.sub(" ", _COMMAND.sub(" ", answer))
    if _CONNECTIVE.search(rest) or _CLOCK_OR_BASE.search(rest):
        return True
    return bool(_WORD.search(rest)) and not _FORMULA.fullmatch(rest)


def is_number(answer: str) -> bool:
    """A short word after a number is taken for variables, as in `2 ab`, unless it is a usual unit."""
    number = quantity(answer)
    if number is None:
        return False
    return not number.unit or bool(_USUAL_UNIT.fullmatch(number.unit))


def split_unit(answer: str) -> tuple[str, str]:
    """The value and its unit, which is empty if there is none."""
    found = _VALUE_AND_UNIT.fullmatch(answer)
    if not found or NOT_A_UNIT.search(plain(found["unit"])):
        return answer, ""
    return found["value"], plain(found["unit"])


def assign_different_variables(one: str, other: str) -> bool:
    """`x = 3` is not `y = 3`."""
    first, second = _ASSIGNMENT.match(one), _ASSIGNMENT.match(other)
    return bool(first and second and first["variable"] != second["variable"])


def keep_cases_apart(one: str, other: str) -> tuple[str, str]:
    """math-verify folds case, so where either side has both R and r, R gets a subscript on both sides."""
    clashing = _capitals_also_in_lower_case(one) | _capitals_also_in_lower_case(other)

    def rename(found: re.Match[str]) -> str:
        return found[0] + "_{99}" if found[0] in clashing else found[0]

    return _COMMAND_OR_CAPITAL.sub(rename, one), _COMMAND_OR_CAPITAL.sub(rename, other)


def _capitals_also_in_lower_case(answer: str) -> set[str]:
    characters = set(_COMMAND.sub("", answer))
    return {character for character in characters if character.isupper() and character.lower() in characters}


def without_layout(answer: str) -> str:
    """Without what only changes how the formula is set."""
    return _SPACING.sub("", _SIZED_FRACTION.sub(r"\\frac", answer))
