"""`prompts.template`: text with `{column}` in it. Unlike `str.format`, it reaches nothing but the file's cells."""

import re

from autotune.errors import InputError
from autotune.prompts.cells import Cells

_PIECE = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}")
_SUBSCRIPT = re.compile(r"""\[['"]?([^\]'"]*)['"]?\]""")  # {meta[story]} is {meta.story}


def placeholders(template: str) -> list[str]:
    return [_SUBSCRIPT.sub(r".\1", found["name"].strip()) for found in _PIECE.finditer(template) if found["name"]]


def pieces_of(template: str, cells: Cells) -> list[tuple[str, str | None]]:
    """Each stretch of text, with the column that follows it."""
    pieces: list[tuple[str, str | None]] = []
    end = 0
    for found in _PIECE.finditer(template):
        text, end = template[end : found.start()], found.end()
        if (name := found["name"]) is None:
            pieces.append((text + found[0][0], None))
        elif column := cells.named(name) or cells.named(_SUBSCRIPT.sub(r".\1", name.strip())):
            pieces.append((text, column))
        else:
            raise InputError(
                f"prompts.template has {found[0]}, and {cells.path} has no such column. Its columns are: "
                f"{cells.listed()}. Write {{{{ and }}}} for braces that are only text."
            )
    if not any(column for _, column in pieces):
        raise InputError(
            f"prompts.template names no column. Put one in braces: those of {cells.path} are {cells.listed()}."
        )
    return [*pieces, (template[end:], None)]
