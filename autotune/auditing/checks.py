"""What the audit's rules are written with."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from autotune.method.records import Record
from autotune.storage.journal import Step
from autotune.storage.run import Run

COSTS = {"n_verifier": "n_checks", "n_cut_off": "n_cut_off"}  # a record's field, and the column that it adds up


class Broken(Exception):
    """Its arguments are a file of the step, and the rule."""


def require(holds: object, file: str, rule: str) -> None:
    if not holds:
        raise Broken(file, rule)


def is_same(one: Any, other: Any) -> bool:
    """Floats may differ in their last places on another machine."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same, one, other, strict=True))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9)
    return one == other


@dataclass
class StepCheck:
    run: Run  # as it stood just before the step
    step: Step

    def require_fields(self, rule: str, **expected: Any) -> None:
        for name, value in expected.items():
            found = getattr(self.step.record, name)
            require(is_same(found, value), "record", f"{rule}: {name} is {found}, not {value}")

    def require_record(self, expected: Record, rule: str) -> None:
        require(type(self.step.record) is type(expected), "record", f"{rule}: expected {type(expected).__name__}")
        self.require_fields(rule, **asdict(expected))

    def require_table(self, name: str, expected: pl.DataFrame, rule: str) -> None:
        require(self.step.table(name, *expected.columns).equals(expected), name, rule)

    def require_totals(self, rows: pl.DataFrame, **columns: str) -> None:
        """Each of these fields of the record is the sum of a column."""
        self.require_fields("the counts must add up", **{name: rows[column].sum() for name, column in columns.items()})
