"""Verifiers judge a stated answer. `extract` finds it, and `Grader` puts the two together."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from autotune.config.registry import VERIFIERS
from autotune.config.run import VerifierConfig
from autotune.protocols import Verifier
from autotune.verifiers.simple import letter, quantity


def build_verifier(settings: VerifierConfig, folder: Path) -> Verifier:
    return resolve_name(VERIFIERS[settings.kind]).from_config(settings, folder)


def fitting_kind(golds: Sequence[str]) -> Literal["exact", "number", "math", "choice"]:
    """The verifier that suits these gold answers."""
    if all((letter(gold) or "z") <= "j" for gold in golds):
        return "choice"
    numbers = [quantity(gold) for gold in golds]
    if all(number and len(number.unit) != 1 for number in numbers):
        is_code = any(len(gold) > 1 and gold.startswith("0") and gold.isdigit() for gold in golds)  # 007 is not 7
        return "exact" if is_code else "number"
    mathematical = sum(bool(number or set(gold) & set("\\^=+")) for gold, number in zip(golds, numbers, strict=True))
    return "math" if 2 * mathematical >= len(golds) else "exact"
