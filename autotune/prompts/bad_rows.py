"""Rows that cannot be used. Someone at a terminal is told at once; a scheduled run sets a few aside and goes on."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError

FEW = 10  # rows; or, of many new ones, a share:
FEW_OF_MANY = 1 / 10


class BadRowsError(InputError):
    def __init__(self, file: Path, numbers: list[int], fault: str) -> None:
        others = f" At least {len(numbers) - 1:,} more rows have the same fault." if len(numbers) > 1 else ""
        super().__init__(f"{file}, row {numbers[0]}: {fault}{others}")
        self.file, self.numbers, self.fault = file, numbers, fault


@dataclass
class SetAside:
    n_before: int = 0  # at the last firing
    faults: dict[tuple[Path, int], str] = field(default_factory=dict)  # by file and row

    def add(self, error: BadRowsError) -> None:
        self.faults |= {(error.file, number): error.fault for number in error.numbers}

    @property
    def n_new(self) -> int:
        return len(self.faults) - self.n_before

    def require_few(self, n_new_rows: int) -> None:
        """Many are no slips of the hand: whatever writes the file has broken."""
        if self.n_new > max(FEW, FEW_OF_MANY * n_new_rows):
            raise InputError(f"{self.n_new:,} new rows are bad, which is too many to set aside. {self.lines()[-1]}")

    def require_whole(self, n_rows: int, n_rows_before: int) -> None:
        if self.n_new > 0 and n_rows + self.n_new < (1 - FEW_OF_MANY) * n_rows_before:
            shrunk = f"The file has gone from {n_rows_before:,} prompts to {n_rows:,}"
            raise InputError(f"{shrunk}, and has a bad row, so it may be half written. {self.lines()[-1]}")

    def lines(self) -> list[str]:
        return [f"{file}, row {number}: {fault}" for (file, number), fault in sorted(self.faults.items())]


def refuse_or_set_aside(error: BadRowsError, set_aside: SetAside | None) -> None:
    if set_aside is None:
        raise error from None
    set_aside.add(error)
