"""Text to tokens and back, through a tokenizer's own chat template."""

from collections.abc import Sequence
from typing import Any

from autotune.students.tree import Tokens
from autotune.types import Input, as_messages

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"


class Codec:
    """Only prompts go through the template. Traces are appended as they are, since templates may strip `<think>`."""

    def __init__(self, tokenizer: Any, stops: int | Tokens | None = None, template: str | None = None) -> None:
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        self.tokenizer, self.template = tokenizer, template
        self.stops = sorted({tokenizer.eos_token_id, *([stops] if isinstance(stops, int) else stops or [])} - {None})
        question = as_messages("?")
        opening = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        self.opens_think = opening.rstrip().endswith("<think>")
        exchange = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": "¶"}], tokenize=False)
        closing = tokenizer.encode(exchange.rpartition("¶")[2], add_special_tokens=False)
        self.end = next((token for token in closing if token in self.stops), self.stops[0])

    def prompts(self, inputs: Sequence[Input]) -> list[Tokens]:
        chats = [as_messages(prompt, self.template) for prompt in inputs]
        return self._encode(self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))

    def targets(self, traces: Sequence[str]) -> list[Tokens]:
        """Each trace and one end-of-text token. A trace that spells a special token stays text."""
        if self.opens_think:
            traces = [t.removeprefix("<think>").lstrip() if "</think>" in t else f"</think>\n{t}" for t in traces]
        return [[*tokens, self.end] for tokens in self._encode(traces, split_special_tokens=True)]

    def texts(self, replies: Sequence[Tokens]) -> list[str]:
        opening = "<think>" if self.opens_think else ""
        return [opening + self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in replies]

    def _encode(self, texts: Sequence[str], **options: bool) -> list[Tokens]:
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )
        return encoded["input_ids"]
