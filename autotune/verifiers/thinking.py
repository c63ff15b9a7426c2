"""A reply without its thinking. What a model only thought is never its answer."""

import re

from autotune.verifiers.blocks import FENCE

_THOUGHTS = {  # the marker that opens a thought, and the one that closes it
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "analysis", "scratchpad")},
    "<seed:think>": "</seed:think>",
    "```thinking\n": "\n```",
    "Thinking...\n": "...done thinking.",  # Ollama
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|end|>",  # gpt-oss
}
_CLOSING_OF = {opening.lower(): re.compile(re.escape(closing), re.IGNORECASE) for opening, closing in _THOUGHTS.items()}
_OPENING = "|".join(map(re.escape, _THOUGHTS))
# These also end a thought that the chat template opened. The others lead what is said after one.
_ENDS = [closing for closing in _THOUGHTS.values() if closing not in ("\n```", "<|end|>")]
_STARTS = ["<|channel|>final<|message|>", "assistantfinal", "<|START_RESPONSE|>", "<|begin_of_solution|>"]
_CLOSING = "|".join(map(re.escape, [*_ENDS, *_STARTS]))
_ANY_MARKER = re.compile(f"{_OPENING}|{_CLOSING}", re.IGNORECASE)
_MARKER_OR_QUOTATION = re.compile(
    rf"""
      (?P<opening> {_OPENING} ) | (?P<closing> {_CLOSING} )
    | [{{\[,:] \s*+ " (?: [^"\\\n] | \\. )*+ " (?= \s*+ [,:}}\]] )    # a marker in a JSON string is only text,
    | ^{FENCE} \w+ \n (?: (?!{FENCE}) .*+ \n )*+ {FENCE}$            # as is one in a block of code
    """,
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
# <|im_end|> and its like, which some servers leave in. Only the last few characters are searched.
_END_TOKENS = re.compile(r"(?:(?:<[|｜][\w▁]+[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>)\s*)+\Z")
_END_LENGTH = 100


def has_thinking(reply: str) -> bool:
    """Most replies have none of what every marker has, which is far quicker to see."""
    may_have = "<" in reply or "[" in reply or "◁" in reply or "hinking" in reply or "assistantfinal" in reply
    return may_have and bool(_ANY_MARKER.search(reply))


def without_thinking(reply: str) -> str:
    """What follows the last thought. While one is open, nothing has been said."""
    text, start = reply.replace("\r\n", "\n"), 0
    position = 0 if has_thinking(text) else len(text)
    while found := _MARKER_OR_QUOTATION.search(text, position):
        position = found.end()
        if found["opening"]:
            closing = _CLOSING_OF.get(found["opening"].lower())
            if not (end := closing and closing.search(text, position)):
                return ""
            start = position = end.end()
        elif found["closing"]:
            start = position
    end_tokens = _END_TOKENS.search(text, max(start, len(text) - _END_LENGTH))
    return text[start : end_tokens.start() if end_tokens else None]
