"""Find the short final answer that a reply states: a number, a word, a letter or a formula."""

import json
import re

from autotune.verifiers.blocks import FENCE, blocks_of
from autotune.verifiers.markers import MARKER, MAX_ANSWER, VALUE, last_marked_answer
from autotune.verifiers.text import tidy
from autotune.verifiers.thinking import has_thinking, without_thinking

# A reply with no marker is its own answer if it is one line, and within these.
_MAX_BARE_CHARACTERS = 200
_MAX_BARE_WORDS = 3
# Two or more letters at the start of a word. "3 cm + x" has one.
_WORD = re.compile(r"(?<!\S)[^\W\d]{2,}")
# The brace of the last object that begins a line or follows a fence or a label, and is not inside another.
_FINAL_OBJECT = re.compile(r'(?s:.*)(?:^|\A\s+|```(?:json)?\s*|[aA]nswer:\s*)\{(?=\s*")', re.MULTILINE)
_ANSWER_KEY = re.compile(r"(?:final[ _]?)?answer", re.IGNORECASE)
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # numbers stay as they were written


def extract(reply: str) -> str | None:
    """The last answer stated outside its thinking. A reply of a few words and nothing else is its own answer."""
    # A shortcut for what trained students write: a last line such as "Answer: kitchen" or "A: 18" needs no scan.
    last_line = reply[reply.rfind("\n") + 1 :]
    label, _, word = last_line.partition(": ")
    is_usual = (label == "Answer" and word.isalnum()) or (label == "A" and word.isdigit())
    if is_usual and len(word) <= MAX_ANSWER and not (len(reply) > len(last_line) and has_thinking(reply)):
        return word
    return stated(reply) or _bare_answer(reply)


def stated(reply: str) -> str | None:
    """The last answer that is marked as one."""
    text = without_thinking(reply)
    answer = _value_on_last_line(text) or _answer_field(text) or last_marked_answer(text)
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


def _answer_field(text: str) -> str | None:
    """Of a reply that ends in a JSON object, such as {"reasoning": "...", "answer": 27}."""
    if 'nswer"' not in text or not (found := _FINAL_OBJECT.match(text)):
        return None
    try:
        fields, end = _JSON.raw_decode(text, found.end() - 1)
    except ValueError, RecursionError:
        return None
    answers = [value for key, value in fields.items() if _ANSWER_KEY.fullmatch(key)]
    if not answers or not isinstance(answers[-1], str | bool) or MARKER.search(text, end):
        return None
    return json.dumps(answers[-1]) if isinstance(answers[-1], bool) else answers[-1]


def _bare_answer(reply: str) -> str | None:
    text = without_thinking(reply).strip()
    if text.startswith(FENCE) and (block := next(blocks_of(text))).end == len(text):
        text = block.text.strip()
    if "\n" in text or len(text) > _MAX_BARE_CHARACTERS:
        return None
    if MARKER.search(text) or len(_WORD.findall(text)) > _MAX_BARE_WORDS:
        return None
    return tidy(text) or None
