"""Run two queries on a SQLite database, and compare their rows. Only the worker process calls this."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

MAX_ROWS = 100_000
MAX_VALUE_BYTES = 1 << 24
MAX_HEAP_BYTES = 1 << 29

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_INNERMOST_BRACKETS = re.compile(r"\([^()]*\)")

Rows = list[tuple[Any, ...]]


def connect(database: str) -> sqlite3.Connection:
    """Read-only. That alone would still let ATTACH and VACUUM INTO write other files."""
    connection = sqlite3.connect(f"{Path(database).absolute().as_uri()}?mode=ro", uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    return connection


def same_rows(database: str, gold: str, answer: str, seconds: float) -> bool:
    """Raises if the gold query fails. An answer that fails is wrong."""
    expected = _gold_rows(database, gold, seconds)
    if answer == gold:
        return True
    try:
        found = _rows(database, answer, seconds, len(expected) + 1)
    except sqlite3.Error, ValueError, MemoryError:
        return False
    return found == expected if is_ordered(gold) else Counter(found) == Counter(expected)


def is_ordered(query: str) -> bool:
    """Whether the query itself has an ORDER BY, and not just a subquery or a window of it."""
    text, n_removed = _QUOTED_OR_COMMENT.sub(" ", query), 1
    while n_removed:
        text, n_removed = _INNERMOST_BRACKETS.subn(" ", text)
    return bool(re.search(r"\border\s+by\b", text, re.IGNORECASE))


@lru_cache(maxsize=16)
def _gold_rows(database: str, gold: str, seconds: float) -> Rows:
    rows = _rows(database, gold, seconds, MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise ValueError(f"it gives more than the limit of {MAX_ROWS:,} rows")
    return rows


def _rows(database: str, query: str, seconds: float, most: int) -> Rows:
    deadline = time.monotonic() + seconds
    with closing(connect(database)) as connection:
        connection.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.set_authorizer(_allow_reading)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        cursor = connection.execute(query)
        if cursor.description is None:
            raise ValueError("it is no query")
        return [tuple(map(_comparable, row)) for _, row in zip(range(most), cursor, strict=False)]


def _allow_reading(action: int, table: str | None, *_: Any) -> int:
    # json_each and its like declare themselves in sqlite_master when they are first used.
    is_declaration = action == sqlite3.SQLITE_UPDATE and table == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READING or is_declaration else sqlite3.SQLITE_DENY


def _comparable(value: Any) -> Any:
    """A sum of floats depends on its order. A long value is kept as its hash, so that rows stay small."""
    if isinstance(value, float):
        return value if value.is_integer() else float(f"{value:.12g}")
    return (len(value), hash(value)) if isinstance(value, str | bytes) and len(value) > 1000 else value
