"""What a reader is told about a file beforehand, and what it finds out besides the cells."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError
from autotune.prompts.bad_rows import BadRowsError, SetAside, refuse_or_set_aside
from autotune.prompts.formats.rows import fold


@dataclass
class Reading:
    usual_names: Collection[str] = ()  # folded; they tell a table's header from a title above it
    header: Sequence[str] | None = None  # for a table that has none
    part: str | None = None  # the split, sheet or key that follows "#" in the path
    usual_part: str | None = None  # which is read when there are several and none is named
    is_format_1: bool = False  # for a run that began with that format, and goes on reading its files as it did
    set_aside: SetAside | None = None

    has_semicolons: bool = False  # as CSV has where the decimal mark is a comma
    pads_objects: bool = False  # a typed table gives each object of a column every key, with nulls
    notes: list[str] = field(default_factory=list)

    def n_usual(self, cells: Sequence[str]) -> int:
        return len({fold(cell.strip(' "')) for cell in cells}.intersection(self.usual_names))

    def bad_row(self, file: Path, number: int, fault: str) -> None:
        """If this returns, the reader goes on without the row."""
        refuse_or_set_aside(BadRowsError(file, [number], fault), self.set_aside)

    def choose_part(self, where: Path, names: Sequence[str]) -> str:
        """Parts are never merged: one is often another's test set."""
        wanted, self.part = self.part, None
        by_name = {fold(name): name for name in names}
        if not wanted and len(names) == 1:
            return names[0]
        if (chosen := by_name.get(fold(wanted or self.usual_part or ""))) is None:
            fault = f"has no part {wanted!r}" if wanted else "has several parts"
            raise InputError(f"{where} {fault}: {', '.join(names[:20])}. Name one, as in {where}#{names[0]}.")
        if not wanted:
            others = ", ".join(name for name in names if name != chosen)
            self.notes.append(f"Only the part {chosen} of {where} is read, and not {others}.")
        return chosen
