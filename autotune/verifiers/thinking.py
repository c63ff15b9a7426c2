"""A reply without its thinking. What a model only thought is never its answer."""

import re

from autotune.verifiers.blocks import FENCE

_THOUGHTS = {  # the marker that opens a thought, and the one that closes it
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think")},
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
_OPENING = "|".join(map(re.escape, _THOUGHTS))
_CLOSING = "|".join(map(re.escape, [*_THOUGHTS.values(), "assistantfinal"]))  # gpt-oss, without its special tokens
_ANY_MARKER = re.compile(f"{_OPENING}|{_CLOSING}")
_MARKER_OR_QUOTATION = re.compile(
    rf"""
      (?P<opening> {_OPENING} ) | (?P<closing> {_CLOSING} )
    | [{{\[,:] \s*+ " (?: [^"\\\n] | \\. )*+ " (?= \s*+ [,:}}\]] )    # a marker in a JSON string is only text,
    | ^{FENCE} \w+ \n (?: (?!{FENCE}) .*+ \n )*+ {FENCE}$            # as is one in a block of code
    """,
    re.VERBOSE | re.MULTILINE,
)
# <|im_end|> and its like, which some servers leave in. Only the last few characters are searched.
_END_TOKENS = re.compile(r"(?:(?:<[|｜][\w▁]+[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>)\s*)+\Z")
_END_LENGTH = 100


def has_thinking(reply: str) -> bool:
    return bool(_ANY_MARKER.search(reply))


def without_thinking(reply: str) -> str:
    """What follows the last thought. While one is open, nothing has been said."""
    text, start = reply.replace("\r\n", "\n"), 0
    position = 0 if has_thinking(text) else len(text)
    while found := _MARKER_OR_QUOTATION.search(text, position):
        position = found.end()
        if found["opening"]:
            closing = _THOUGHTS[found["opening"]]
            if (end := text.find(closing, position)) < 0:
                return ""
            start = position = end + len(closing)
        elif found["closing"]:  # the chat template opened this thought
            start = position
    end_tokens = _END_TOKENS.search(text, max(start, len(text) - _END_LENGTH))
    return text[start : end_tokens.start() if end_tokens else None]
