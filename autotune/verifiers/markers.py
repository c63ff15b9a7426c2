"""The ways in which a reply marks its answer, and how to read what follows each.

Reading a marker has three outcomes. A string is the answer. `WITHHELD` means that the reply got this
far and gave none, as with a box that never closes, so no earlier answer counts. None means that it was
no marker after all, as in "if the answer is 7", so the search goes on backwards.
"""

import re

from autotune.verifiers.blocks import FENCE, PLAIN_LANGUAGES, blocks_of
from autotune.verifiers.text import tidy

MAX_ANSWER = 10_000  # characters; anything longer is not an answer
WITHHELD = ""

_MAX_MARKERS = 100  # only the last are read: a model that loops can write thousands
_LOOK_BEHIND = 60  # characters before a marker that can change its meaning
_LOOK_AHEAD = 80  # characters after a marker in which a value must begin
_MAX_BOX_GAP = 60  # characters between two boxes of one answer

Marker = re.Match[str]  # its `lastgroup` names its kind

MARKER = re.compile(
    r"""
      (?P<box> \\(?:boxed|fbox|framebox) \s{0,3} \{ )                        # \boxed{18}
    | (?P<tag> <answer> )                                           # <answer>18</answer>
    | (?P<hashes> \#\#\#\# ) (?!\#)                                 # "#### 18",
      (?! [ *]{0,4} (?:final\ )? answer )                           #   but "#### Answer" is a label
    | (?P<label> answer ) (?: [*_]{0,3} [ ]? [:：]                  # "**Answer**: 18",
                            | [*_]{0,3} [ \t]{0,3} $ )              #   or "Answer" at the end of a line
    | (?P<phrase> answer (?:\ to\ th\w{1,2}\ \w{1,12})? \ is \b :? )  # "the answer to this question is 18"
    | ^ (?P<letter> (?-i:A): )                                      # "A: 18"
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
VALUE = re.compile(
    r"""
    [-−+$€£\\(]* \.? \d                  # the start of a number: "18", "-$5", "\(.5"
    (?! \d* [.)] \ [A-Z*] [^\n]* \n )    # but not of a numbered line: "1. Find the cost"
    """,
    re.VERBOSE,
)
# The writer thinks again: "18. Wait, that is wrong"
RETRACTION = re.compile(r"\b(?:wait|actually|oops|or (?:maybe|perhaps|rather|possibly))\b", re.IGNORECASE)

# Patterns for the text before a marker, on its line.

# What may lead "Answer" in a heading: "## The final "
_HEADING = re.compile(r"[#*_ \t]*(?:(?:the )?(?:final|correct) )?", re.IGNORECASE)
_NOT_ASSERTED = re.compile(
    r"""
      \b (?: if|whether|unless|hope|suppose|assume|assuming|doubt       # "if the " answer is 7
           | (?:not|\w+n't) \ (?:think|believe|true|sure|say) ) \b      # "I don't think the " answer is 7
      [^.,:;!?]* $                                                      #   in the same clause
    | (?:check|verify|confirm|explain|justify)\w*                       # "let us check our " answer:
      \ (?:the|our|my|this) \ (?:final\ )? $
    """,
    re.IGNORECASE | re.VERBOSE,
)
# "it is not $" before \boxed{7}
_NEGATED = re.compile(r"(?:\bnot|n't)[\s$\\(\[*]*$", re.IGNORECASE)

# Patterns for the text after a marker.

_FIRST_LINE = re.compile(
    r"""
    (?: [*_]{1,3} (?=\s) )?          # the end of the marker's emphasis, as in "**Answer:** 18"
    \s*                              # the answer may be on a later line
    (?: (?: \\\[ | \$\$ ) \s+ )?     # and inside display maths
    (?P<line> [^\n]* )
    """,
    re.VERBOSE,
)
_REMARK = re.compile(
    r"""
      (?: (?:in)?correct|helpful|clear|(?:in)?consistent|reasonable     # the answer is "correct"
        | plausible|unique|verified|confirmed|(?:not\ )?what ) \b
    | (?:found|given|[a-z]+ed) \ (?:by|from|on|using|as\ follows) \b    # the answer is "obtained by adding"
    | 1[.)] \ \w+ \ \w                                                  # the answer is: "1. First we add"
    """,
    re.VERBOSE,
)
_ANSWER_THEN_MORE = re.compile(
    r"""
    (?P<answer>
      (?: [-−$*]* \d [^!?]{0,40}?                         # a value: "$18 a day"
        | \$ [^$]+ \$ | \\\( .+? \\\)                      # a formula: "$x + 1$"
        | [Yy]es | No | [a-z]{2,} | [A-Z]\w{3,}           # a word, but not "Mr" or "St"
        | \(? [A-Z] \)? )                                 # an option: "(B)"
      \** )
    (?: (?<![A-Z]) [.!] \s+                               # then a new sentence: ". She sells 9",
        [A-Z(] [\w']* (?: ! | ,?\ [a-z0-9] )              #   which "J. Smith" is not
      | ,?\ (?:because|since)\b                           # or a reason: ", since 9 * 2 = 18"
      | ,\ (?:which|so|as|in\ total|meaning|making|giving|corresponding|rounded)\b      # or a clause,
        (?! .* \b (?:or|not|but|wrong|incorrect|too|impossible) \b )     #   unless it has doubts
      | (?<=\d) \ \(                                      # or an aside in words: " (nine eggs)",
        (?! [^)]* \b                                      #   unless it changes the value: " (or 19)"
            (?:or|not|sin|cos|tan|log|mod|sqrt|million|thousand|billion) s? \b )
        [^)\\]* [a-z]{3} [^)]* \) \.? $ )
    """,
    re.VERBOSE,
)
# The space before a capitalised word, in "18 The rest" or "18 I hope"
_BEFORE_SENTENCE = re.compile(r"\s+(?=[A-Z](?:[a-z']| [a-z]))")
# Two letters: "an integer" starts with a word, and "x + 1" does not
_WORD = re.compile(r"[^\W\d]{2}")
# A digit or a LaTeX command: "7", "\pi"
_MATHS = re.compile(r"[\d\\]")
# What only sets the words between two boxes: \quad \text{and} \quad
_LAYOUT = re.compile(r"\\(?:q?quad|text\w*|mbox|[,;! ])|[{}]")
# A delimited answer that only repeats the label: <answer>The answer is 18</answer>
_REPEATED_LABEL = re.compile(r"\A(?:the )?(?:final |correct )?answer(?: is\b:?|:)\s*(?=\S)", re.IGNORECASE)
# The end of maths that began before the marker: "\[ \text{Answer: } 45 \]"
_END_OF_MATHS = re.compile(r"\s*(?:\\[\])]|\$\$?)(?=\.?$)")
_BETWEEN_BOXES = re.compile(
    r"""
    [\s$\\()\[\]*]*                                                 # markup
    (?: , | ,? \s* (?: and | (?P<or> or) ) (?:\ maybe|\ perhaps)? )  # ",", "and", ", or maybe"
    [\s$\\()\[\]*]*                                                 # markup
    (?: \w+ \ ? = \ ? \$? )?                                        # "y = "
    """,
    re.VERBOSE,
)
_OPENING_OF = str.maketrans("])", "[(")
# A brace, or an escaped character such as \{, which is then not counted as one
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_marked_answer(text: str, start: int = 0) -> str | None:
    """The answer that the markers from `start` on amount to, with its markup still on."""
    markers = list(MARKER.finditer(text, start))[-_MAX_MARKERS:]
    if len(markers) > 1 or FENCE in text:
        spans = _delimited_spans(text, markers)
        markers = [m for m in markers if m.lastgroup == "box" or not any(a < m.start() < b for a, b in spans)]
    return _last_answer(text, markers)


def _delimited_spans(text: str, markers: list[Marker]) -> list[tuple[int, int]]:
    """Where a marker is only text: in code, in a box, and in a tag of one line. A longer tag holds a whole reply."""
    boxes = [(marker.start(), _braced(text, marker.end())[1]) for marker in markers if marker.lastgroup == "box"]
    return boxes + [
        (block.start, block.end)
        for block in blocks_of(text)
        if block.language not in PLAIN_LANGUAGES
        or (block.kind == "answer" and "\n" not in block.text.strip() and "<answer>" not in block.text)
    ]


def _last_answer(text: str, markers: list[Marker]) -> str | None:
    """Prose such as "the answer is an integer" does not displace a marked value; "the answer is 7" does."""
    while markers:
        marker = markers.pop()
        answer = _read(text, marker, earlier=markers)
        if answer is None:
            continue
        if _is_aside(text, marker) and (earlier := _last_answer(text, markers)):
            return earlier
        if not _is_firm(text, marker) and _WORD.match(answer):
            firm_answer = _last_answer(text, [other for other in markers if _is_firm(text, other)])
            if firm_answer and _is_only_comment(text, marker, answer, firm_answer):
                return firm_answer
        return answer
    return None


def _is_aside(text: str, marker: Marker) -> bool:
    """In brackets, as in "(although the closest answer is 31)", unless the writer thinks again there."""
    before = _text_before(text, marker)
    return marker.lastgroup == "phrase" and before.rfind("(") > before.rfind(")") and not RETRACTION.search(before)


def _is_firm(text: str, marker: Marker) -> bool:
    """A box, a tag and a label are meant as an answer. The other kinds occur in prose too, unless a value follows."""
    if marker.lastgroup in ("box", "tag", "label"):
        return True
    following = text[marker.end() : marker.end() + _LOOK_AHEAD].lstrip(" *")
    return bool(VALUE.match(following))


def _is_only_comment(text: str, marker: Marker, words: str, firm_answer: str) -> bool:
    """Whether the `words` after a marker that is not firm leave an earlier, firm answer standing."""
    if RETRACTION.search(text, max(0, marker.start() - _LOOK_BEHIND)):
        return False
    # "The answer is kitchen" replaces "Answer: garden", but "the answer is even" does not replace "Answer: 8".
    replaces_a_word = marker.lastgroup == "phrase" and " " not in words and not _MATHS.search(firm_answer)
    return not replaces_a_word


def _read(text: str, marker: Marker, earlier: list[Marker]) -> str | None:
    if marker.lastgroup == "box":
        return _without_label(_read_boxes(text, marker, earlier))
    if marker.lastgroup == "tag":
        answer, closing_tag, _ = text[marker.end() :].partition("</answer>")
        return _without_label(_unfenced(answer.strip())) if closing_tag else WITHHELD
    return _read_line(text, marker)


def _without_label(answer: str) -> str:
    rest, n_labels = _REPEATED_LABEL.subn("", tidy(answer))
    return rest if n_labels else answer


def _unfenced(text: str) -> str:
    return next(blocks_of(text)).text if text.startswith(FENCE) else text


def _without_unopened(line: str) -> str:
    """Without the ends of a `\\text{` and of the maths that the marker itself was in."""
    depth = 0
    for brace in _BRACE.finditer(line):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth < 0:
            line = f"{line[: brace.start()]} {line[brace.end() :]}".strip().removeprefix("\\quad").strip()
            break
    if end := _END_OF_MATHS.search(line):
        closing, rest = end[0].strip(), line[: end.start()]
        is_opened = rest.count(closing) % 2 if "$" in closing else closing.translate(_OPENING_OF) in rest
        return line if is_opened or (closing == "$" and depth >= 0) else rest
    return line


def _read_line(text: str, marker: Marker) -> str | None:
    """For the markers that have no end of their own: the answer is the start of the line that follows."""
    following = _FIRST_LINE.match(text, marker.end())
    assert following  # every part of the pattern is optional
    if following["line"].startswith(FENCE) and marker.lastgroup != "hashes":
        block = next(blocks_of(text[following.start("line") :]))
        return block.text if block.text.strip() else None
    line, before = following["line"].partition("</answer>")[0].strip(), _text_before(text, marker)
    if "\\" in before or "$$" in before:
        line = _without_unopened(line)
    rest = text[following.end() :].lstrip()
    if marker.lastgroup == "hashes":
        if VALUE.match(text, following.start("line")):
            line = _BEFORE_SENTENCE.split(line, maxsplit=1)[0]
        elif rest:
            return None  # a Markdown heading
    elif not _is_statement(text, marker, line, rest):
        return None
    found = _ANSWER_THEN_MORE.match(line)
    return found["answer"] if found and not RETRACTION.search(line) else line


def _is_statement(text: str, marker: Marker, line: str, rest: str) -> bool:
    """Whether a label, a phrase or "A:" gives an answer. `line` follows it, and `rest` follows that."""
    kind, before = marker.lastgroup, _text_before(text, marker)
    if kind == "letter" and rest.startswith("B:"):
        return False  # a list of options
    if kind == "label" and not marker[0].endswith((":", "：")) and not _HEADING.fullmatch(before):
        return False  # a sentence that happens to end in "answer"
    if kind == "phrase" and _REMARK.match(line):
        return False
    return not _NOT_ASSERTED.search(before)


def _text_before(text: str, marker: Marker) -> str:
    """What leads up to a marker on its own line."""
    return text[max(0, marker.start() - _LOOK_BEHIND) : marker.start()].rpartition("\n")[2]


def _read_boxes(text: str, last_box: Marker, earlier: list[Marker]) -> str:
    """Boxes in a row are one answer: a list, or with "or" a hedge."""
    last_answer, _ = _braced(text, last_box.end())
    if not last_answer or _NEGATED.search(_text_before(text, last_box)):
        return WITHHELD
    answers, separator, next_box = [last_answer], ", ", last_box
    for marker in reversed(earlier):
        if marker.lastgroup != "box":
            break
        answer, end = _braced(text, marker.end())
        if next_box.start() - end > _MAX_BOX_GAP:
            break
        between = _BETWEEN_BOXES.fullmatch(_LAYOUT.sub(" ", text[end : next_box.start()]))
        if not between:
            break
        if between["or"]:
            separator = " or "
        answers.insert(0, answer)
        next_box = marker
    return separator.join(dict.fromkeys(answers))  # each once, in order


def _braced(text: str, start: int) -> tuple[str, int]:
    """The text up to the brace that closes the one before `start`, and where that ends. Empty if none does."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_ANSWER):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start : brace.start()], brace.end()
    return "", start
