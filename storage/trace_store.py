"""The trace store, which all runs share, and the ledger of what each has been charged.

It is SQLite rather than Parquet because each reply must be durable by itself, and several
processes write at once.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import filelock
import polars as pl

from autotune.errors import RecordError
from autotune.storage import tables
from autotune.types import Reply

FORMAT = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE replies (
    key TEXT PRIMARY KEY, max_tokens INTEGER, text TEXT, finish TEXT, cause TEXT, log_prob REAL,
    input_tokens INTEGER, output_tokens INTEGER, hidden_tokens INTEGER);
CREATE TABLE charges (
    number INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT, round INTEGER, request TEXT, usd REAL, settled INTEGER);
CREATE INDEX charges_by_round ON charges (run, round);
CREATE TABLE batches (run TEXT, round INTEGER, batch TEXT, PRIMARY KEY (run, round));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def connect(home: Path) -> sqlite3.Connection:
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / "traces.lock"):
        connection = sqlite3.connect(home / "traces.db", timeout=120, isolation_level=None, check_same_thread=False)
        try:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.DatabaseError as error:
            raise RecordError(f"{home / 'traces.db'} is damaged ({error}). Restore it from a copy.") from error
        if version > FORMAT:
            raise RecordError(
                f"{home / 'traces.db'} has format {version}, and this version reads {FORMAT}. Upgrade AutoTune."
            )
        if version == 0:
            connection.executescript(_SCHEMA)
    connection.execute("PRAGMA synchronous = FULL")
    return connection


class StoreLedger:
    """The `Ledger` of one round. `limit` is the dollars that were left when the round began."""

    def __init__(self, home: Path, run_id: str, round: int, limit: float | None) -> None:
        self.run_id, self._scope, self._limit = run_id, (run_id, round), limit
        self._db = connect(home)
        self._claims = os.open(home / "traces.claims", os.O_RDWR | os.O_CREAT)
        self._amounts: dict[int, float] = dict(
            self._db.execute("SELECT number, usd FROM charges WHERE run = ? AND round = ?", self._scope)
        )
        self.spent = sum(self._amounts.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._claims)
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def find(self, keys: Sequence[str], max_tokens: int) -> dict[str, Reply]:
        query = "SELECT * FROM replies WHERE key = ? AND (finish != 'cut_off' OR max_tokens >= ?)"
        rows = (self._db.execute(query, (key, max_tokens)).fetchone() for key in keys)
        return {row[0]: Reply(*row[2:]) for row in rows if row}

    def keep(self, key: str, max_tokens: int, reply: Reply) -> None:
        self._db.execute("INSERT OR REPLACE INTO replies VALUES (?,?,?,?,?,?,?,?,?)", (key, max_tokens, *reply[:7]))

    def claim(self, key: str) -> bool:
        """A lock on one byte of an empty file, which a killed process cannot leave behind."""
        try:
            fcntl.lockf(self._claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:15], 16))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unclaim(self, key: str) -> None:
        fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, int(key[:15], 16))

    def reserve(self, key: str, usd: float) -> int | None:
        if self._limit is not None and usd and self.spent + usd > self._limit:
            return None
        charge = self._db.execute(
            "INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, 0)", (*self._scope, key, usd)
        ).lastrowid
        assert charge
        self._amounts[charge] = usd
        self.spent += usd
        return charge

    def settle(self, charge: int, usd: float) -> None:
        self._db.execute("UPDATE charges SET usd = ?, settled = 1 WHERE number = ?", (usd, charge))
        self.spent += usd - self._amounts.pop(charge)

    def release(self, charge: int) -> None:
        self._db.execute("DELETE FROM charges WHERE number = ?", (charge,))
        self.spent -= self._amounts.pop(charge)

    def remember(self, batch: str | None) -> None:
        self._db.execute("INSERT OR REPLACE INTO batches VALUES (?, ?, ?)", (*self._scope, batch))

    def recall(self) -> str | None:
        row = self._db.execute("SELECT batch FROM batches WHERE run = ? AND round = ?", self._scope).fetchone()
        return row[0] if row else None

    def charges(self) -> pl.DataFrame:
        query = "SELECT request, usd, settled FROM charges WHERE run = ? AND round = ? ORDER BY number"
        return tables.from_rows("charges", ((k, usd, bool(s)) for k, usd, s in self._db.execute(query, self._scope)))
