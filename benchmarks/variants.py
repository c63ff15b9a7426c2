"""Departures from the defaults. They replace constants of the package, for which users have no option."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

_METHOD, _TRANSFORMER = "curricula.growing.Counterexample", "students.transformer.TransformerStudent"
VARIANTS: dict[str, Callable[[], dict[str, Any]]] = {
    "gold answers": lambda: {"curricula.growing.Uniform.learns_gold": True},
    "trusting gold": lambda: {f"{_METHOD}.doubts_gold": lambda *_: False},
    "no retries": lambda: {f"{_TRANSFORMER}.retries": 0},
    "8 retries": lambda: {"students.table.TableStudent.retries": 8},
    "double quotas": lambda: {f"{_METHOD}.quota": lambda _, history, n: max(history.configured.first_quota, n // 8)},
    "gentle recipe": lambda: {f"{_TRANSFORMER}.recipe": _gentle(), f"{_TRANSFORMER}.first_quota": 512},
}


def _gentle() -> Any:
    from autotune.students.transformer import TransformerStudent

    return replace(
        TransformerStudent.recipe,
        learning_rate=4e-3,
        weight_decay=0.1,
        batch_size=32,
        min_steps=300,
        full_rate_examples=math.inf,
    )


def varied(config: dict[str, Any], variant: str) -> dict[str, Any]:
    return config | {"name": f"{config['name']} {variant}".strip(), "variant": variant}


@contextmanager
def in_force(variant: str) -> Iterator[None]:
    with ExitStack() as changes:
        for name, value in VARIANTS.get(variant, dict)().items():
            changes.enter_context(patch(f"autotune.{name}", value))
        yield
