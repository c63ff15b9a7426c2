"""Find an answer that may run over many lines, such as a query or a program, and leave every character of it alone."""

import re
from collections.abc import Collection

from autotune.verifiers.blocks import PLAIN_LANGUAGES, Block, blocks_of
from autotune.verifiers.thinking import without_thinking

LABEL = re.compile(
    r"""
    (?: \b answer (?: [*_]{0,3} [ ]? [:：] | \ is \b :? )    # "**Answer**:", "the answer is"
      | ^ \#\#\#\# (?= \ [^\n]* \s* \Z ) (?!\ answer) )          # on the last line: any other is a heading
    (?: [*_]{1,3} (?=\s) )?                                  # the end of "**Answer:**"
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
DEFINITION = re.compile(r"^(?:async )?(?:def|class|function|func|fn) \w", re.MULTILINE)
_SHELLS = ("bash", "sh", "shell", "console", "output")
# A line of prose, which ends an answer that has no end of its own: "Hope this helps!", "Explanation: ..."
_PROSE = re.compile(
    r"""
    \n [*_]* (?: (?:Explanation|Reason(?:ing)?|Note|Confidence) [*_]* :
               | [A-Z][a-z']* ,? \ (?:[a-z]+|`[^`\n]+`) \ [^\n]* [.!?:] [*_]* [ \t]* $ )
    """,
    re.MULTILINE | re.VERBOSE,
)


def whole_answer(reply: str, languages: Collection[str] | None = None) -> str | None:
    """The last block, or what follows a later `Answer:`. With `languages`, fences of other languages do not count."""
    text = without_thinking(reply)
    blocks = list(blocks_of(text))
    block = _answer_block(blocks, languages)
    labels = labels_outside(text, blocks)
    if block:  # after a block, "the answer is" begins a remark on it
        labels = [label for label in labels if label.start() >= block.end and not label[0].endswith(" is")]
    if labels:
        end = min((other.start for other in blocks if other.start >= labels[-1].end()), default=len(text))
        if answer := _PROSE.split(text[labels[-1].end() : end].strip(), maxsplit=1)[0].strip():
            return answer
    if block and block.kind == "answer" and (inner := _answer_block(list(blocks_of(block.text)), languages)):
        block = inner if block.text.strip().startswith("`") else block
    return block.text if block and block.text.strip() else None


def labels_outside(text: str, blocks: list[Block]) -> list[re.Match[str]]:
    starts, ends = [0, *(block.end for block in blocks)], [*(block.start for block in blocks), len(text)]
    return [label for start, end in zip(starts, ends, strict=True) for label in LABEL.finditer(text, start, end)]


def _answer_block(blocks: list[Block], languages: Collection[str] | None) -> Block | None:
    """A tag outranks a fence, and a fence that names its language one that does not: that often shows an output."""
    tagged = [block for block in blocks if block.kind != "fence"]
    plain = [block for block in blocks if block.language in PLAIN_LANGUAGES]
    code = [block for block in blocks if block.language not in PLAIN_LANGUAGES]
    code = [block for block in code if languages is None or block.language in languages]
    code = [block for block in code if block.language not in _SHELLS] or code  # which often shows how to run it
    code = [block for block in code if DEFINITION.search(block.text)] or code  # and the rest how to call it
    return next(reversed(tagged or code or plain), None)
