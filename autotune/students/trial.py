"""The example for a trial step of training, which is taken before any trace is bought."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from autotune.errors import InputError
from autotune.students.codec import Codec
from autotune.students.recipe import EncodedExample
from autotune.types import Prompt

MIN_TRACE_TOKENS = 32  # a prompt that leaves less room than this leaves none for reasoning


class ExpectedLengths:
    """Of the examples that some prompts will become. One that has no trace yet may get `max_trace_tokens`."""

    def __init__(self, codec: Codec, prompts: Sequence[Prompt], max_trace_tokens: int, context_length: int) -> None:
        self.max_trace_tokens, self.context_length = max_trace_tokens, context_length
        self.prompts = codec.prompts([prompt.input for prompt in prompts])
        self.prompt_lengths = np.array([len(tokens) for tokens in self.prompts])
        has_trace = np.array([prompt.trace is not None for prompt in prompts])
        known = np.array([len(target) for target in codec.targets([prompt.trace or "" for prompt in prompts])])
        least = self.prompt_lengths + np.where(has_trace, known, min(MIN_TRACE_TOKENS, max_trace_tokens))
        self.most = self.prompt_lengths + np.where(has_trace, known, max_trace_tokens)
        self.fits = least <= context_length

    def require_that_most_fit(self) -> None:
        if self.fits.mean() < 0.5:
            raise InputError(
                f"{1 - self.fits.mean():.0%} of the prompts leave no room for their traces in {self._context}. "
                "Raise student.context_length, or choose a model with a longer context."
            )

    def warnings(self, is_limit_known: bool) -> list[str]:
        found = []
        if not self.fits.all():
            found.append(f"Some prompts leave no room for their traces in {self._context}, and cannot be learned.")
        if is_limit_known and (self.most[self.fits] > self.context_length).any():
            room = self.context_length - self.prompt_lengths[self.fits].max()
            found.append(
                f"A trace may have {self.max_trace_tokens:,} tokens, and one of more than {room:,} may not fit in "
                f"{self._context}: it would be bought, and left out of training."
            )
        return found

    def longest_example(self) -> EncodedExample:
        """As long as any that would be trained on. Its target repeats its prompt, since any tokens will do."""
        longest = int(np.argmax(np.where(self.fits, self.most, 0)))
        prompt = self.prompts[longest][: max(1, self.context_length - 1)]
        n_tokens = max(1, min(self.most[longest], self.context_length) - len(prompt))
        return EncodedExample(prompt, [list(islice(cycle(prompt), n_tokens))], weight=1.0, fresh=True)

    @property
    def _context(self) -> str:
        return f"the student's context of {self.context_length:,} tokens"
