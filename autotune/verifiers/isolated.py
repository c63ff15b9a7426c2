"""The verifiers whose checks can hang: `math` and `python`."""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.types import Prompt, Verdict
from autotune.verifiers.extract import tidy
from autotune.verifiers.simple import NOT_A_UNIT, Exact, Number, plain, quantity, units_differ
from autotune.verifiers.worker import Worker

_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTION = re.compile(r"sqrt|(?:arc)?(?:sin|cos|tan)|log|exp")
_CLOCK_OR_BASE = re.compile(r"\d:\d|\d_")
_UNIT = re.compile(r"(.*\S)\s*\\(?:text|mbox)\{([^{}]+)\}(?:\^\{?[23]\}?)?")
_ASSIGNED = re.compile(r"([a-zA-Z]) ?=")


def _is_prose(answer: str) -> bool:
    """As LaTeX, `abc` is a product that equals `cba`, and `1:00` is a division by zero."""
    rest = _FUNCTION.sub(" ", _COMMAND.sub(" ", answer))
    has_word = re.search(r"(?<![\w^{])[^\W\d_]{3,}(?![\w^}])|\bor\b", rest) and not re.fullmatch(r".*[-+^].*\d.*", rest)
    return bool(has_word or re.search(r"\b(?:or|not|and)\b", rest) or _CLOCK_OR_BASE.search(rest))


def _is_number(answer: str) -> bool:
    """A short word after a number is taken for variables, unless it is a usual unit."""
    number = quantity(answer)
    return number is not None and bool(re.fullmatch(r"|°.*|[ckm]m|[km]g|ml|ft|lb|/.+|.{3,}", number.unit))


def _with_unit(answer: str) -> tuple[str, str]:
    found = _UNIT.fullmatch(answer)
    return (found[1], plain(found[2])) if found and not NOT_A_UNIT.search(plain(found[2])) else (answer, "")


def _cases_apart(gold: str, answer: str) -> list[str]:
    """math-verify folds case, so where R and r both occur, R gets a subscript."""
    letters = (set(_COMMAND.sub("", side)) for side in (gold, answer))
    both = {c for own in letters for c in own if c.isupper() and c.lower() in own}
    return [re.sub(r"\\[a-zA-Z]+|[A-Z]", lambda m: m[0] + "_{99}" * (m[0] in both), side) for side in (gold, answer)]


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
        if len({found[1] for side in (gold, answer) if (found := _ASSIGNED.match(side))}) > 1:
            return "wrong"
        if _is_number(gold) and _is_number(answer):
            return super().judge(gold, answer)
        if _is_prose(gold) or _is_prose(answer) or ("%" in gold) != ("%" in answer):
            return "correct" if len({re.sub("[{}]", "", plain(side)) for side in (gold, answer)}) == 1 else "wrong"
        (gold, gold_unit), (answer, unit) = _with_unit(gold), _with_unit(answer)
        return "wrong" if units_differ(gold_unit, unit) else self.worker(*_cases_apart(gold, answer))

    def normalise(self, answer: str) -> str:
        if _is_number(answer):
            return super().normalise(answer)
        text = plain(answer) if _is_prose(answer) else tidy(answer)
        return re.sub(r"\s|\\left|\\right|\\[,!;]", "", re.sub(r"\\[dt]frac", r"\\frac", text))


class Function(_Isolated):
    """`function(answer, row)`. The row has the file's other columns, `prompt`, and the gold `answer` if any."""

    def __init__(self, spec: str, folder: Path, timeout: float) -> None:
        self.worker = Worker(spec, folder, timeout)

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        rows = ({**(prompt.extra or {}), "prompt": prompt.input, "answer": prompt.answer} for prompt in prompts)
        return [self.worker(answer, row) for answer, row in zip(answers, rows, strict=True)]

    def normalise(self, answer: str) -> str:
        return answer  # only the user's function knows which differences matter
