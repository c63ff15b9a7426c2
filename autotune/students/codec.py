"""Text to tokens and back, through a tokenizer's own chat template."""

from collections.abc import Sequence
from typing import Any

from autotune.students.tokens import Tokens
from autotune.types import Input, as_messages

# For a tokenizer that has no template of its own.
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"


class Codec:
    """Only prompts go through the template. Traces are appended as they are, since templates may strip `<think>`.

    `stops` are end-of-text tokens besides the tokenizer's own. `template` is the user's wrapping of a prompt.
    """

    def __init__(self, tokenizer: Any, stops: int | Tokens | None = None, template: str | None = None) -> None:
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.template = template
        other_stops = [stops] if isinstance(stops, int) else stops or []
        self.stops = sorted({tokenizer.eos_token_id, *other_stops} - {None})
        self.opens_think = self._template_opens_think()
        self.end_token = self._end_of_turn_token()

    def prompts(self, inputs: Sequence[Input]) -> list[Tokens]:
        chats = [as_messages(prompt, self.template) for prompt in inputs]
        return self._encode(self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))

    def targets(self, traces: Sequence[str]) -> list[Tokens]:
        """Each trace and one end-of-text token. A trace that spells a special token stays text."""
        if self.opens_think:
            traces = [_after_open_think(trace) for trace in traces]
        return [[*tokens, self.end_token] for tokens in self._encode(traces, split_special_tokens=True)]

    def texts(self, replies: Sequence[Tokens]) -> list[str]:
        opening = "<think>" if self.opens_think else ""
        return [opening + self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in replies]

    def _encode(self, texts: Sequence[str], **options: bool) -> list[Tokens]:
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )
        return encoded["input_ids"]

    def _template_opens_think(self) -> bool:
        """Some templates write the `<think>` that begins a reply themselves."""
        prompt = self.tokenizer.apply_chat_template(as_messages("?"), tokenize=False, add_generation_prompt=True)
        return prompt.rstrip().endswith("<think>")

    def _end_of_turn_token(self) -> int:
        """The stop that the template writes after a reply, found by rendering a reply of one unusual character."""
        chat = [*as_messages("?"), {"role": "assistant", "content": "¶"}]
        after_reply = self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition("¶")[2]
        for token in self.tokenizer.encode(after_reply, add_special_tokens=False):
            if token in self.stops:
                return token
        return self.stops[0]


def _after_open_think(trace: str) -> str:
    """The trace as it must go on from a prompt that ends in `<think>`."""
    if "</think>" in trace:
        return trace.removeprefix("<think>").lstrip()
    return f"</think>\n{trace}"
