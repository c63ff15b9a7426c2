"""The parts of a reply that have an end of their own: fenced blocks, `<answer>` tags and tool calls."""

import re
from collections.abc import Iterator
from typing import NamedTuple

FENCE = "```"
PLAIN_LANGUAGES = ("", "text", "txt", "plaintext", "markdown", "latex", "math")

_OPENING = re.compile(
    r"""
      (?P<fence> `{3,}+ ) (?: (?P<language> [\w+\#-]*+ ) [ \t]*+ \n
                            | (?P<inline> json|sql|python ) \b )?       # ```json {"a": 1}```
    | < (?P<tag> answer|tool_call|sql ) >
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Block(NamedTuple):
    kind: str  # "fence", or the name of a tag
    language: str  # of a fence
    text: str
    start: int  # in the reply, with its delimiters
    end: int


def blocks_of(reply: str) -> Iterator[Block]:
    """From left to right. Nothing is looked for inside one."""
    position = 0
    while opening := _OPENING.search(reply, position):
        if fence := opening["fence"]:
            # It closes at the start or the end of a line: backticks in the middle of one may be inside a string.
            closing = re.compile(rf"\n[ \t]*+{fence}`*+(?!\w)|{fence}(?=[ \t.]*+$)", re.MULTILINE)
        else:
            closing = re.compile(f'</{opening["tag"]}>(?!.{{0,200}}"\\s*[}},].*</{opening["tag"]}>)')
        found = closing.search(reply, opening.end())
        if not found and opening["tag"] == "answer":
            return
        text_end, position = found.span() if found else (len(reply), len(reply))
        text, language = reply[opening.end() : text_end], opening["language"] or opening["inline"] or ""
        yield Block((opening["tag"] or "fence").lower(), language.lower(), text.strip("\n"), opening.start(), position)


def fenced(text: str, language: str = "") -> str:
    """With more backticks than the text has in a row."""
    fence = max([FENCE, *(run + "`" for run in re.findall("`{3,}", text))], key=len)
    return f"{fence}{language}\n{text}\n{fence}"
