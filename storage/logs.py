"""Append-only files of JSON lines. Each line is a list: the checksum of an entry's text, and the entry."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autotune.errors import RecordError
from autotune.files import sync

Entry = dict[str, Any]


def read_entries(path: Path, offset: int = 0) -> tuple[list[Entry], int]:
    """The entries from `offset` on, and where they end. A line that a crash cut short was never acted on."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read()
    except FileNotFoundError:
        return [], 0
    whole = data[: data.rfind(b"\n") + 1]
    try:
        return list(map(_entry_of, whole.splitlines())), offset + len(whole)
    except ValueError as error:
        raise RecordError(f"{path} is damaged ({error}). It records spending: restore it from a copy.") from error


def append_entries(path: Path, offset: int, entries: Iterable[Entry], durably: bool) -> int:
    """Write after the last whole line, which ends at `offset`. Gives the new end."""
    data = b"".join(map(_line_of, entries))
    if not offset:
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if file.tell() > offset:
            file.truncate(offset)
        file.write(data)
        if durably:
            file.flush()
            os.fsync(file.fileno())
    if durably and not offset:
        sync(path.parent)
    return offset + len(data)


def _line_of(entry: Entry) -> bytes:
    text = json.dumps(entry).encode()
    return b"[%d,%s]\n" % (zlib.crc32(text), text)


def _entry_of(line: bytes) -> Entry:
    checksum, _, text = line[1:-1].partition(b",")
    if int(checksum) != zlib.crc32(text):
        raise ValueError("a line does not match its checksum")
    return json.loads(text)
