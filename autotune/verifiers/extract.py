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
_NOT_ASSERTED = re.compile(
    r"\b(?:if|whether|unless|hope|suppose|assume|assuming|doubt"
    r"|(?:not|\w+n't) (?:think|believe|true|sure|say))\b[^.,:;!?]*$"
    r"|(?:check|verify|confirm|explain|justify)\w* (?:the|our|my|this) (?:final )?$",
    re.IGNORECASE,
)
_REMARK = re.compile(  # said about an answer
    r"(?:(?:in)?correct|helpful|clear|(?:in)?consistent|reasonable|plausible|unique|verified|confirmed|(?:not )?what)\b"
    r"|(?:found|given|[a-z]+ed) (?:by|from|on|using|as follows)\b|1[.)] \w+ \w"
)
_NEGATED = re.compile(r"(?:\bnot|n't)[\s$\\(\[*]*$", re.IGNORECASE)
_JOINT = re.compile(r"[\s$\\()\[\]*]*(?:,|,?\s*(?:and|(or))(?: maybe| perhaps)?)[\s$\\()\[\]*]*(?:\w+ ?= ?\$?)?")
RETRACTION = re.compile(r"\b(?:wait|actually|oops|or (?:maybe|perhaps|rather|possibly))\b", re.IGNORECASE)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LINE = re.compile(r"(?:[*_]{1,3}(?=\s))?\s*(?:(?:\\\[|\$\$)\s+)?([^\n]*)")
_VALUE = re.compile(r"[-−+$€£\\(]*\.?\d(?!\d*[.)] [A-Z*][^\n]*\n)")
_THEN_MORE = re.compile(  # a value or a single word, and then a new sentence, a reason or an aside
    r"""
    ( [-−$*]*\d[^!?]{0,40}? | [Yy]es | No | [a-z]{2,} | [A-Z]\w{3,} | \(?[A-Z]\)? ) (\**)
    (?: (?<![A-Z]) [.!] \s+ [A-Z(] [\w']* (?: ! | ,?\ [a-z0-9] )
      | ,?\ (?:because|since)\b
      | (?<=\d) \ \( (?! [^)]* \b(?:or|not|sin|cos|tan|log|mod|sqrt|million|thousand|billion)s?\b )
        [^)\\]* [a-z]{3} [^)]* \) \.? $ )
    """,
    re.VERBOSE,
)
_WRAPPERS = (
    ("**", "**"),
    ("$$", "$$"),
    ("$", "$"),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    ("`", "`"),
    ("*", "*"),
    ('"', '"'),
    ("“", "”"),
)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def extract(reply: str) -> str | None:
    """The last answer stated outside `<think>`. A reply of a few words and nothing else is its own answer."""
    label, _, last = reply[reply.rfind("\n") + 1 :].partition(": ")
    is_plain = (label == "Answer" and last.isalnum()) or (label == "A" and last.isdigit())
    if is_plain and len(last) <= MAX_ANSWER and "<think>" not in reply:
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
    is_plain = text.startswith(("A: ", "Answer: ", "#### "), last_line) and "box" not in text  # so skip the rest
    answer = _last(text, list(_MARKER.finditer(text, last_line))[-100:]) if is_plain else None
    if answer is None or not _VALUE.match(answer):
        answer = _last(text, list(_MARKER.finditer(text))[-100:])
    return tidy(answer) or None if answer and len(answer) <= MAX_ANSWER else None


def _last(text: str, markers: list[re.Match[str]]) -> str | None:
    """Prose such as "the answer is an integer" does not displace a marked value; "the answer is 7" does."""
    while markers:
        marker = markers.pop()
        if (answer := _read(text, marker, markers)) is None:
            continue
        if not _is_firm(text, marker) and re.match(r"[^\W\d]{2}", answer):
            earlier = _last(text, [other for other in markers if _is_firm(text, other)])
            is_prose = marker.lastgroup != "phrase" or " " in answer or re.search(r"[\d\\]", earlier or "")
            if earlier and is_prose and not RETRACTION.search(text, max(0, marker.start() - 60)):
                return earlier
        return answer
    return None


def _is_firm(text: str, marker: re.Match[str]) -> bool:
    following = text[marker.end() : marker.end() + 80].lstrip(" *")
    return marker.lastgroup in ("box", "tag", "label") or bool(_VALUE.match(following))


def tidy(answer: str) -> str:
    """Strip the Markdown and LaTeX around an answer, and its final full stop."""
    for _ in range(0 if answer.isalnum() else 8):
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
        return "" if _NEGATED.search(before) else _boxes(text, marker, earlier)
    if kind == "tag":
        answer, closed, _ = text[start:].partition("</answer>")
        return answer if closed else ""
    following = _LINE.match(text, start)
    assert following  # every part of the pattern is optional
    line, is_last = following[1].partition("</answer>")[0].strip(), not text[following.end() :].strip()
    if kind == "hashes":
        if _VALUE.match(text, following.start(1)):
            line = re.split(r"\s+(?=[A-Z](?:[a-z']| [a-z]))", line, maxsplit=1)[0]
        elif not is_last:
            return None  # a Markdown heading
    elif kind == "letter" and text[following.end() :].lstrip().startswith("B:"):
        return None  # a list of options
    elif kind == "label" and not marker[0].endswith((":", "：")) and not _HEADING.fullmatch(before):
        return None  # a sentence that happens to end in "answer"
    elif _NOT_ASSERTED.search(before) or (kind == "phrase" and _REMARK.match(line)):
        return None
    more = _THEN_MORE.match(line)
    return more[1] + more[2] if more and not RETRACTION.search(line) else line


def _boxes(text: str, marker: re.Match[str], earlier: list[re.Match[str]]) -> str:
    """Boxes in a row are one answer: a list, or with "or" a hedge."""
    answers, is_hedged = [_braced(text, marker.end())[0]], False
    for other in reversed(earlier):
        answer, end = _braced(text, other.end())
        joint = other.lastgroup == "box" and marker.start() - end <= 40 and _JOINT.fullmatch(text, end, marker.start())
        if not joint:
            break
        answers, is_hedged, marker = [answer, *answers], is_hedged or bool(joint[1]), other
    return (" or " if is_hedged else ", ").join(dict.fromkeys(answers)) if answers[-1] else ""


def _braced(text: str, start: int) -> tuple[str, int]:
    """The text up to the brace that closes the one before `start`, and where it ends."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_ANSWER):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()], brace.end()
    return "", start
