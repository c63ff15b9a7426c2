"""Find the final answer that a reply states. Every verifier and every vote reads replies through here."""

import re

from autotune.verifiers.markers import MARKER, MAX_ANSWER, VALUE, last_marked_answer
from autotune.verifiers.text import tidy

# A reply with no marker is its own answer if it is one line, and within these.
_MAX_BARE_CHARACTERS = 200
_MAX_BARE_WORDS = 3
# Two or more letters at the start of a word. "3 cm + x" has one.
_WORD = re.compile(r"(?<!\S)[^\W\d]{2,}")


def extract(reply: str) -> str | None:
    """The last answer stated outside `<think>`. A reply of a few words and nothing else is its own answer."""
    # A shortcut for what trained students write: a last line such as "Answer: kitchen" or "A: 18" needs no scan.
    last_line = reply[reply.rfind("\n") + 1 :]
    label, _, word = last_line.partition(": ")
    is_usual = (label == "Answer" and word.isalnum()) or (label == "A" and word.isdigit())
    if is_usual and len(word) <= MAX_ANSWER and "<think>" not in reply:
        return word
    return stated(reply) or _bare_answer(reply)


def stated(reply: str) -> str | None:
    """The last answer that is marked as one."""
    text = _without_thinking(reply)
    answer = _value_on_last_line(text) or last_marked_answer(text)
    if not answer or len(answer) > MAX_ANSWER:
        return None
    return tidy(answer) or None


def _value_on_last_line(text: str) -> str | None:
    """A shortcut: nothing earlier can outrank a marked number on the last line, so the rest needs no scan."""
    start = text.rstrip().rfind("\n") + 1
    if not text.startswith(("A: ", "Answer: ", "#### "), start):
        return None
    if "box" in text:  # a row of boxes is one answer, and may begin on an earlier line
        return None
    answer = last_marked_answer(text, start)
    return answer if answer and VALUE.match(answer) else None


def _bare_answer(reply: str) -> str | None:
    text = _without_thinking(reply).strip()
    if "\n" in text or len(text) > _MAX_BARE_CHARACTERS:
        return None
    if MARKER.search(text) or len(_WORD.findall(text)) > _MAX_BARE_WORDS:
        return None
    return tidy(text) or None


def _without_thinking(reply: str) -> str:
    """What follows the last `</think>`. While a thought is open, nothing has been said."""
    text = reply.rpartition("</think>")[2]
    return "" if "<think>" in text else text.replace("\r\n", "\n")
