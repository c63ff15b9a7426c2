"""An answer without what does not matter: `tidy` strips its markup, and `plain` also its case and spacing."""

import re
import unicodedata
from functools import lru_cache

_MAX_LAYERS = 8  # of markup around one answer
_WRAPPERS = (
    ("**", "**"),
    ("$$", "$$"),
    ("$", "$"),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    ("```", "```"),
    ("`", "`"),
    ("*", "*"),
    ('"', '"'),
    ("“", "”"),
)
# A LaTeX command that only sets the font: \text{Paris}
_FONT_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}")
# NFKC would turn 2³ into 23, and 1½ into eleven halves.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<fraction>")
_ASCII_PUNCTUATION = str.maketrans("’‘“”−–", "''\"\"--")


def tidy(answer: str) -> str:
    """Strip the Markdown and LaTeX around an answer, and its final full stop: `**$18$**.` gives `18`."""
    if answer.isalnum():
        return answer
    for _ in range(_MAX_LAYERS):
        before = answer.strip()
        answer = _without_markup(_without_full_stop(before))
        if answer == before:
            break
    return answer


def _without_full_stop(answer: str) -> str:
    """An ellipsis stays, as in 0.333..., and so does a full stop that is the whole answer."""
    if answer.endswith(".."):
        return answer
    if answer.endswith("!!!"):  # one or two may be a factorial
        return answer.rstrip("!") or answer
    return answer.removesuffix(".").removesuffix("。") or answer


def _without_markup(answer: str) -> str:
    for opening, closing in _WRAPPERS:
        if answer.startswith(opening) and answer.endswith(closing):
            inner = answer[len(opening) : -len(closing)]
            if inner and closing not in inner:  # "$1$ and $2$" is not one wrapped answer
                answer = inner
    if answer.count("**") == 1:  # its partner was outside the answer, as in "**Answer: 18**"
        answer = answer.removeprefix("**").removesuffix("**")
    command = _FONT_COMMAND.fullmatch(answer)
    return command[1] if command else answer


@lru_cache(maxsize=2**14)
def plain(answer: str) -> str:
    """Without letter case, spacing, a final full stop or Unicode form. Superscripts stay: 2³ is not 23."""
    text = unicodedata.normalize("NFC", tidy(answer).casefold())
    if not text.isascii():
        text = "".join(_usual_form(character) for character in text).translate(_ASCII_PUNCTUATION)
    return single_spaced(text)


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def _usual_form(character: str) -> str:
    if unicodedata.decomposition(character).startswith(_MEANINGFUL_FORMS):
        return character
    return unicodedata.normalize("NFKC", character)
