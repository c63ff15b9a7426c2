"""The verifiers whose checks can hang, and so run in a process of their own: `math` and `python`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from autotune.config.run import VerifierConfig
from autotune.types import Prompt, Verdict
from autotune.verifiers import latex
from autotune.verifiers.quantities import quantity, units_differ
from autotune.verifiers.simple import Exact, Number
from autotune.verifiers.text import plain, tidy
from autotune.verifiers.worker import Worker


class Math(Number):
    """Numbers are compared as numbers and words as text. Only what is left goes to math-verify."""

    instruction = r"Put your final answer in \boxed{}."

    def __init__(self, timeout: float) -> None:
        self.worker = Worker("autotune.verifiers.symbolic:equivalent", Path(__file__).parents[2], timeout)

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        return cls(settings.timeout)

    @property
    def fault(self) -> str:
        return self.worker.fault

    def judge(self, gold: str, answer: str) -> Verdict:
        gold, answer = tidy(gold), tidy(answer)
        if _same_but_for_spaces(gold, answer):
            return "correct"
        if latex.assign_different_variables(gold, answer):
            return "wrong"
        if latex.is_number(gold) and latex.is_number(answer):
            return super().judge(gold, answer)
        only_one_is_percent = ("%" in gold) != ("%" in answer)  # math-verify equates 10 with 10%
        if latex.is_prose(gold) or latex.is_prose(answer) or only_one_is_percent:
            return "correct" if _as_text(gold) == _as_text(answer) else "wrong"
        return self._judge_symbolically(gold, answer)

    def normalise(self, answer: str) -> str:
        if latex.is_number(answer):
            return super().normalise(answer)
        return latex.without_layout(plain(answer) if latex.is_prose(answer) else tidy(answer))

    def _judge_symbolically(self, gold: str, answer: str) -> Verdict:
        gold_value, gold_unit = latex.split_unit(gold)
        value, unit = latex.split_unit(answer)
        if units_differ(gold_unit, unit):
            return "wrong"
        return self.worker(*latex.keep_cases_apart(gold_value, value))


def _same_but_for_spaces(gold: str, answer: str) -> bool:
    """Unless a space changes the number: `1 1/2` is not `11/2`."""
    return gold.replace(" ", "") == answer.replace(" ", "") and quantity(gold) == quantity(answer)


def _as_text(answer: str) -> str:
    return plain(answer).replace("{", "").replace("}", "")


class FunctionVerifier(Exact):
    """`function(answer, row)`. The row has the file's other columns, `prompt`, and the gold `answer` if any."""

    def __init__(self, spec: str, folder: Path, timeout: float) -> None:
        self.worker = Worker(spec, folder, timeout)

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        assert settings.function
        return cls(settings.function, folder, settings.timeout)

    @property
    def fault(self) -> str:
        return self.worker.fault

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        verdicts = []
        for prompt, answer in zip(prompts, answers, strict=True):
            row = dict(prompt.extra or {}, prompt=prompt.input, answer=prompt.answer)
            verdicts.append(self.worker(answer, row))
        return verdicts

    def normalise(self, answer: str) -> str:
        return answer  # only the user's function knows which differences matter
