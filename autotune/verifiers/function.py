"""The `python` verifier: the user's own function, in a process of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from autotune.config.verifier import VerifierConfig
from autotune.types import Prompt, Verdict
from autotune.verifiers.blocks import blocks_of, fenced
from autotune.verifiers.extract import extract, stated
from autotune.verifiers.json_answers import canonical, json_answer
from autotune.verifiers.quantities import quantity
from autotune.verifiers.simple import Exact
from autotune.verifiers.thinking import without_thinking
from autotune.verifiers.whole_answers import DEFINITION, whole_answer
from autotune.verifiers.worker import Worker

_CODE_OPENINGS = ("def ", "class ", "import ", "from ")


class FunctionVerifier(Exact):
    """`function(answer, row)`. The row has the file's other columns, `prompt`, `reply`, and the gold `answer` if any.

    The function may read all of a reply, so all of it is what is found and recorded.
    """

    sound_gold = None

    def __init__(self, spec: str, folder: Path, timeout: float) -> None:
        self.worker = Worker(spec, folder, timeout)

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        assert settings.function
        return cls(settings.function, folder, settings.timeout)

    @property
    def fault(self) -> str:
        return self.worker.fault

    def find(self, reply: str) -> str | None:
        return reply if without_thinking(reply).strip() else None

    def shown(self, found: str) -> str:
        return self.stated(found) or extract(found) or without_thinking(found).strip()

    def stated(self, reply: str) -> str | None:
        """The function may want any form of answer, so a reply is read by the form that it has."""
        text = without_thinking(reply).strip()
        blocks, value = list(blocks_of(text)), json_answer(text) or ""
        if value.startswith(("{", "[")) and canonical(value):
            is_last = text.rstrip("`*.\n ").endswith(value) and not any(block.kind == "fence" for block in blocks)
            if is_last or any(block.kind == "tool_call" for block in blocks):
                return value
        if not blocks and text.startswith(_CODE_OPENINGS) and DEFINITION.search(text) and "\nAnswer:" not in text:
            return text
        if blocks and (short := stated(text[blocks[-1].end :])) and quantity(short):  # code was only the reasoning
            return short
        whole = whole_answer(text)
        is_delimited = any(whole == block.text and block.kind == "fence" for block in blocks)
        if whole and "\\boxed" not in text.rpartition(whole)[2] + whole and (is_delimited or "\n" in whole.strip()):
            return whole
        return stated(text) or whole

    def statement(self, answer: str) -> str:
        line = super().statement(answer)
        return line if self.stated(line) == answer else fenced(answer)

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        verdicts = []
        for prompt, reply in zip(prompts, answers, strict=True):
            row = {"reply": reply, **(prompt.extra or {}), "prompt": prompt.input, "answer": prompt.answer}
            verdicts.append(self.worker(self.shown(reply), row))
        return verdicts

    def normalise(self, answer: str) -> str:
        return self.shown(answer)  # only the user's function knows which differences matter
