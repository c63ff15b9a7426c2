"""Find the final answer that a reply states. Every verifier and every vote reads replies through here."""

import re

MAX_ANSWER = 10_000  # characters; anything longer is not an answer

_MARKER = re.compile(
    r"""
      (?P<box> \\(?:boxed|fbox) \s{0,3} \{ )
    | (?P<tag> <answer> )
    | (?P<hashes> \#\#\#\# ) (?!\#) (?! [ *]{0,4} (?:final\ )? answer )
    | (?P<label> answer ) (?: [*_]{0,3} [ ]? [:：] | [*_]{0,3} [ \t]{0,3} $ )
    | (?P<phrase> answer (?:\ to\ th\w{1,2}\ \w{1,12})? \ is \b :? )
    | ^ (?P<letter> (?-i:A): )
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_HEADING = re.compile(r"[#*_ \t]*(?:(?:the )?(?:final|correct) )?", re.IGNORECASE)
_CONDITIONAL = re.compile(r"\b(?:if|whether|unless|hope|suppose|assume|assuming)\b[^.,:;!?]*$", re.IGNORECASE)
_REMARK = re.compile(r"(?:in)?correct\b|helpful\b|clear\b|based on\b|(?:not )?what\b", re.IGNORECASE)
_NEGATED = re.compile(r"(?:\bnot|n't)[\s$\\(\[*]*$", re.IGNORECASE)
_ALTERNATIVE = re.compile(r"[\s$\\()\[\]*]*(or|and|,)[\s$\\()\[\]*]*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LINE = re.compile(r"(?:[*_]{1,3}(?=\s))?\s*(?:(?:\\\[|\$\$)\s+)?([^\n]*)")
_VALUE = re.compile(r"[-−+$€£\\(]*\.?\d(?!\d*[.)] [A-Z*][^\n]*\n)")
# A value or a single word, and then a new sentence. "St. Louis" is spared.
_THEN_CHAT = re.compile(r"([-−$*]*\d[^!?]{0,40}?|[Yy]es|No|[a-z]{2,}|[A-Z]\w{3,})(\**)[.!]\s+[A-Z(]")
_WRAPPERS = (("**", "**"), ("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("`", "`"), ("*", "*"))
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def extract(reply: str) -> str | None:
    """The last answer stated outside `<think>`. A reply of a few words and nothing else is its own answer."""
    label, _, last = reply[reply.rfind("\n") + 1 :].partition(": ")
    if label == "Answer" and last.isalnum() and len(last) <= MAX_ANSWER and "<think>" not in reply:
        return last  # what trained students write, found without a scan
    if (answer := stated(reply)) is not None:
        return answer
    bare = _spoken(reply).strip()
    if "\n" in bare or len(bare) > 200 or _MARKER.search(bare) or len(re.findall(r"(?<!\S)[^\W\d]{2,}", bare)) > 3:
        return None
    return tidy(bare) or None


def stated(reply: str) -> str | None:
    """The last answer that is marked as one."""
    text = _spoken(reply)
    last_line = text.rstrip().rfind("\n") + 1
    for start in dict.fromkeys((last_line, 0)):  # most replies end with their answer
        markers = list(_MARKER.finditer(text, start))[-100:]
        while markers:
            answer = _read(text, markers.pop(), markers)
            if answer is not None:
                return tidy(answer) or None if len(answer) <= MAX_ANSWER else None
    return None


def tidy(answer: str) -> str:
    """Strip the Markdown and LaTeX around an answer, and its final full stop."""
    for _ in range(8):
        before = answer = answer.strip()
        if not answer.endswith(".."):
            answer = answer.removesuffix(".").removesuffix("。") or answer
        for opening, closing in _WRAPPERS:
            inner = answer[len(opening) : -len(closing)]
            if inner and answer.startswith(opening) and answer.endswith(closing) and closing not in inner:
                answer = inner
        if answer.count("**") == 1:
            answer = answer.removeprefix("**").removesuffix("**")
        if words := _TEXT.fullmatch(answer):
            answer = words[1]
        if answer == before:
            break
    return answer


def _spoken(reply: str) -> str:
    """The reply without its thinking. While a thought is open, nothing has been said."""
    text = reply.rpartition("</think>")[2]
    return "" if "<think>" in text else text.replace("\r\n", "\n")


def _read(text: str, marker: re.Match[str], earlier: list[re.Match[str]]) -> str | None:
    """What follows a marker; "" if it withholds an answer; None if it is no statement after all."""
    kind, start = marker.lastgroup, marker.end()
    before = text[max(0, marker.start() - 60) : marker.start()].rpartition("\n")[2]
    if kind == "box":
        answer, _ = _braced(text, start)
        if earlier and earlier[-1].lastgroup == "box":
            other, end = _braced(text, earlier[-1].end())
            if (joint := _ALTERNATIVE.fullmatch(text, end, marker.start())) and other != answer:
                return f"{other} or {answer}" if joint[1] == "or" else f"{other}, {answer}"
        return "" if _NEGATED.search(before) else answer
    if kind == "tag":
        answer, closed, _ = text[start:].partition("</answer>")
        return answer if closed else ""
    following = _LINE.match(text, start)
    assert following  # every part of the pattern is optional
    line, is_last = following[1].strip(), not text[following.end() :].strip()
    if kind == "hashes":
        if _VALUE.match(text, following.start(1)):
            line = re.split(r"\s+(?=[A-Z](?:[a-z']| [a-z]))", line, maxsplit=1)[0]
        elif not is_last:
            return None  # a Markdown heading
    elif kind == "letter" and text[following.end() :].lstrip().startswith("B:"):
        return None  # a list of options
    elif kind == "label" and not marker[0].endswith((":", "：")) and not _HEADING.fullmatch(before):
        return None  # a sentence that happens to end in "answer"
    elif kind == "phrase" and (_CONDITIONAL.search(before) or _REMARK.match(line)):
        return None
    chat = _THEN_CHAT.match(line)
    return chat[1] + chat[2] if chat else line


def _braced(text: str, start: int) -> tuple[str, int]:
    """The text up to the brace that closes the one before `start`, and where it ends."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_ANSWER):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()], brace.end()
    return "", start
