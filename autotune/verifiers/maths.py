"""The `math` verifier. Its symbolic checks can hang, and so run in a process of their own."""

from pathlib import Path
from typing import Self

from autotune.config.verifier import VerifierConfig
from autotune.types import Verdict
from autotune.verifiers import latex
from autotune.verifiers.quantities import quantity, units_differ
from autotune.verifiers.simple import Number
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
        gold, answer = (latex.as_list(latex.without_percent(tidy(text))) for text in (gold, answer))
        if _same_but_for_spaces(gold, answer):
            return "correct"
        if latex.assign_different_variables(gold, answer):
            return "wrong"
        if latex.is_number(gold) and latex.is_number(answer):
            return super().judge(gold, answer)
        if latex.is_prose(gold) or latex.is_prose(answer):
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
        verdict = self.worker(*latex.keep_cases_apart(gold_value, value))
        return "error" if verdict == "raised" else verdict


def _same_but_for_spaces(gold: str, answer: str) -> bool:
    """Unless a space changes the number: `1 1/2` is not `11/2`."""
    return gold.replace(" ", "") == answer.replace(" ", "") and quantity(gold) == quantity(answer)


def _as_text(answer: str) -> str:
    return plain(answer).replace("{", "").replace("}", "")
