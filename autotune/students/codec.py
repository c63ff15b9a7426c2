"""Text to tokens and back, through a tokenizer's own chat template."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from autotune.errors import InputError
from autotune.students.chat_template import PLAIN_TEMPLATE, render, repaired_template
from autotune.students.thoughts import CLOSE, OPEN, THINK_TAGS, Thoughts
from autotune.students.tokens import Tokens
from autotune.types import Input, as_messages

ANY_DAY = date(2026, 1, 1)  # for a model whose replies must not depend on the run


class Codec:
    """Only prompts go through the template. Traces are appended to them, since templates may strip `<think>`.

    `stops` are end-of-text tokens besides the tokenizer's own. `template` is the user's wrapping of a prompt.
    `today` and `template_arguments` are written into the tokenizer's chat template.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: int | Tokens | None = None,
        template: str | None = None,
        today: date = ANY_DAY,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        other_stops = [stops] if isinstance(stops, int) else stops or []
        self.stops = sorted({tokenizer.eos_token_id, *other_stops} - {None})
        if not self.stops:
            raise InputError("The model names no end-of-text token, so its replies could not end. Choose another.")
        tokenizer.chat_template = self._chat_template(today, template_arguments or {})
        self.thoughts = self._thoughts(render(tokenizer, as_messages("?")))
        # One turn of each side, with a reply of one unusual character.
        exchange = render(tokenizer, [*as_messages("?"), {"role": "assistant", "content": "¶"}], False)
        [after_reply] = self._encode([exchange.rpartition("¶")[2]])
        self.end_token = next((token for token in after_reply if token in self.stops), self.stops[0])
        self._reserved = re.compile(f"({'|'.join(map(re.escape, self._reserved_tokens(exchange)))})")

    def prompts(self, inputs: Sequence[Input]) -> list[Tokens]:
        return self._encode([render(self.tokenizer, as_messages(prompt, self.template)) for prompt in inputs])

    def targets(self, traces: Sequence[str]) -> list[Tokens]:
        """Each trace and one end-of-text token. A trace that spells the start or the end of a turn stays text."""
        rewritten = [self.thoughts.to_model(trace) for trace in traces]
        encoded = self._encode(["".join(pieces) for pieces in rewritten])
        for i, trace in enumerate(traces):
            if self._reserved.search(trace):
                encoded[i] = self._spelling_out(rewritten[i])
        return [[*tokens, self.end_token] for tokens in encoded]

    def texts(self, replies: Sequence[Tokens]) -> list[str]:
        decoded = (self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in replies)
        return [self.thoughts.from_model(text) for text in decoded]

    def _chat_template(self, today: date, arguments: Mapping[str, Any]) -> str:
        return repaired_template(self.tokenizer, today, arguments)

    def _thoughts(self, prompt: str) -> Thoughts:
        return Thoughts.of(self.tokenizer.get_added_vocab(), prompt)

    def _encode(self, texts: Sequence[str], **options: bool) -> list[Tokens]:
        if not texts:
            return []
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )
        return encoded["input_ids"]

    def _reserved_tokens(self, exchange: str) -> list[str]:
        """The special tokens that frame a turn. The others, such as those around a tool call, are a reply's to use."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        framing = {token for token in special if token in exchange} - {OPEN, CLOSE}
        return sorted(framing | set(self.tokenizer.convert_ids_to_tokens(self.stops)))

    def _spelling_out(self, pieces: Sequence[str]) -> Tokens:
        """Every other piece is a marker of ours, which keeps its tokens."""
        tokens: Tokens = []
        for i, piece in enumerate(pieces):
            for j, part in enumerate([piece] if i % 2 else self._reserved.split(piece)):
                tokens += self._encode([part], split_special_tokens=j % 2 == 1)[0]
        return tokens


class Format1Codec(Codec):
    """For a run that version 0.1 began. Its models keep the prompts and the targets that they were trained on."""

    def targets(self, traces: Sequence[str]) -> list[Tokens]:
        texts = ["".join(self.thoughts.to_model(trace)) for trace in traces]
        return [[*tokens, self.end_token] for tokens in self._encode(texts, split_special_tokens=True)]

    def _chat_template(self, today: date, arguments: Mapping[str, Any]) -> str:
        return self.tokenizer.chat_template or PLAIN_TEMPLATE

    def _thoughts(self, prompt: str) -> Thoughts:
        return Thoughts(THINK_TAGS, "inside") if prompt.rstrip().endswith(OPEN) else Thoughts(None, "before")
