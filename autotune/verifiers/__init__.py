"""A verifier finds the answer in a reply and judges it. `Grader` asks it once for each prompt and answer."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from autotune.config.registry import VERIFIERS
from autotune.config.verifier import VerifierConfig
from autotune.protocols import Verifier
from autotune.verifiers.json_answers import canonical
from autotune.verifiers.simple import letter, letters, quantity


def build_verifier(settings: VerifierConfig, folder: Path) -> Verifier:
    return resolve_name(VERIFIERS[settings.kind or "exact"]).from_config(settings, folder)


def fitting_kind(golds: Sequence[str], has_options: bool = False) -> str:
    """The verifier that suits these gold answers."""
    n_lettered = sum(bool(letters(gold)) if has_options else (letter(gold) or "z") <= "j" for gold in golds)
    if n_lettered >= 0.98 * len(golds):  # the few others are refused by name later
        return "choice"
    if all(gold.startswith(("{", "[")) for gold in golds):  # a few that are broken are refused by name later
        values = [value for value in map(canonical, golds) if value]
        if 2 * len(values) > len(golds) and any('"' in value for value in values):  # [1, 2] may be an interval
            return "json"
    numbers = [quantity(gold) for gold in golds]
    if all(number and len(number.unit) != 1 for number in numbers):
        is_code = any(len(gold) > 1 and gold.startswith("0") and gold.isdigit() for gold in golds)  # 007 is not 7
        return "exact" if is_code else "number"
    mathematical = sum(bool(number or set(gold) & set("\\^=+")) for gold, number in zip(golds, numbers, strict=True))
    return "math" if 2 * mathematical >= len(golds) else "exact"
