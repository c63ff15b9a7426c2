"""The verifiers whose checks can hang: `math` and `python`."""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.types import Prompt, Verdict
from autotune.verifiers.extract import tidy
from autotune.verifiers.simple import Exact, Number, plain, quantity
from autotune.verifiers.worker import Worker

_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTION = re.compile(r"sqrt|(?:arc)?(?:sin|cos|tan)|log|exp")
_CLOCK = re.compile(r"\d:\d")


def _is_prose(answer: str) -> bool:
    """As LaTeX, `abc` is a product that equals `cba`, and `1:00` is a division by zero."""
    rest = _FUNCTION.sub(" ", _COMMAND.sub(" ", answer))
    has_word = re.search(r"(?<![\w^{])[^\W\d_]{3,}(?![\w^}])|\bor\b", rest) and not re.fullmatch(r".*[-+^].*\d.*", rest)
    return bool(has_word or re.search(r"\b(?:or|not|and)\b", rest) or _CLOCK.search(rest))


class _Isolated(Exact):
    worker: Worker

    @property
    def fault(self) -> str:
        return self.worker.fault


class Math(_Isolated, Number):
    instruction = r"Put your final answer in \boxed{}."

    def __init__(self, timeout: float) -> None:
        self.worker = Worker("autotune.verifiers.symbolic:equivalent", Path(__file__).parents[2], timeout)

    def judge(self, gold: str, answer: str) -> Verdict:
        gold, answer = tidy(gold), tidy(answer)
        if gold.replace(" ", "") == answer.replace(" ", "") and quantity(gold) == quantity(answer):
            return "correct"
        numbers = quantity(gold), quantity(answer)
        if all(number and len(number.unit) != 1 for number in numbers):  # a lone letter is a variable here
            return super().judge(gold, answer)
        if _is_prose(gold) or _is_prose(answer) or ("%" in gold) != ("%" in answer):
            return "correct" if plain(gold) == plain(answer) else "wrong"
        return self.worker(gold, answer)

    def normalise(self, answer: str) -> str:
        number = quantity(answer)
        if number and len(number.unit) != 1:
            return super().normalise(answer)
        return re.sub(r"\s|\\left|\\right|\\[,!;]", "", re.sub(r"\\[dt]frac", r"\\frac", plain(answer)))


class Function(_Isolated):
    """`function(answer, row)`. The row has the file's other columns, `prompt`, and the gold `answer` if any."""

    def __init__(self, spec: str, folder: Path, timeout: float) -> None:
        self.worker = Worker(spec, folder, timeout)

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        rows = ({**(prompt.extra or {}), "prompt": prompt.input, "answer": prompt.answer} for prompt in prompts)
        return [self.worker(answer, row) for answer, row in zip(answers, rows, strict=True)]

    def normalise(self, answer: str) -> str:
        return answer  # only the user's function knows which differences matter
