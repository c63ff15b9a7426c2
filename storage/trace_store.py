"""The replies that all runs share, and the claims that keep two of them from buying the same one.

It is SQLite rather than Parquet because each reply must be durable by itself, and several
processes write at once. No money is recorded here: see accounts.py.
"""

import fcntl
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from autotune.errors import RecordError
from autotune.types import Reply

FORMAT = 2
_COLUMNS = "text, finish, cause, log_prob, input_tokens, output_tokens, hidden_tokens, stated_usd"
_UPGRADES = {  # from each earlier format; 0 is an empty file
    0: f"CREATE TABLE replies (key TEXT PRIMARY KEY, max_tokens INTEGER, {_COLUMNS}, checksum)",
    1: "ALTER TABLE replies ADD COLUMN stated_usd; ALTER TABLE replies ADD COLUMN checksum",
}


def still_serves(reply: Reply, asked_with: int, max_tokens: int) -> bool:
    """Whether a reply to a request with one token limit answers the same request with another."""
    if reply.finish == "cut_off":
        return asked_with >= max_tokens
    return reply.finish != "rejected" or asked_with == max_tokens


class TraceStore:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "traces.db"
        with filelock.FileLock(folder / "traces.lock"), self._naming_damage():
            self._db = sqlite3.connect(self.path, timeout=120, isolation_level=None, check_same_thread=False)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise RecordError(
                    f"{self.path} has format {version}, and this version reads {FORMAT}. Upgrade AutoTune."
                )
            if version < FORMAT:
                upgrade = f"BEGIN; {_UPGRADES[version]}; PRAGMA user_version = {FORMAT}; COMMIT;"
                self._db.executescript(f"PRAGMA journal_mode = WAL; {upgrade}")
            self._db.execute("PRAGMA synchronous = FULL")

    def close(self) -> None:
        self._db.close()

    def find(self, keys: Sequence[str], max_tokens: int) -> dict[str, Reply]:
        found = {}
        for start in range(0, len(keys), 500):
            part = keys[start : start + 500]
            query = (
                f"SELECT key, max_tokens, checksum, {_COLUMNS} FROM replies WHERE key IN ({','.join('?' * len(part))})"
            )
            for key, asked_with, checksum, *fields in self.select(query, *part):
                reply = Reply(*fields)
                if checksum not in (None, _checksum(reply)):
                    raise self._damaged(f"the reply {key} does not match its checksum")
                if still_serves(reply, asked_with, max_tokens):
                    found[key] = reply
        return found

    def keep(self, replies: Sequence[tuple[str, int, Reply]]) -> None:
        """Each with its key and its request's token limit. They are on the disk when this returns."""
        rows = [(key, max_tokens, *reply[:8], _checksum(reply)) for key, max_tokens, reply in replies]
        with self._naming_damage(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany("INSERT OR REPLACE INTO replies VALUES (?,?,?,?,?,?,?,?,?,?,?)", rows)

    def select(self, query: str, *values: Any) -> list[Any]:
        with self._naming_damage():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # text that is not UTF-8 has none
            if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")):
                raise self._damaged(str(error)) from error
            raise RecordError(f"{self.path} cannot be used: {error}. Put that right, and run again.") from error

    def _damaged(self, cause: str) -> RecordError:
        advice = "Restore it from a copy; or delete it, and the replies that only it held are bought again."
        return RecordError(f"{self.path} is damaged ({cause}). {advice}")


def _checksum(reply: Reply) -> int:
    return zlib.crc32(reply.text.encode())


class Claims:
    """Locks on single bytes of an empty file, which a killed process cannot leave behind.

    Such a lock belongs to the whole process, and closing any descriptor of the file drops them all. So a process opens
    the file once, and keeps its threads apart itself.
    """

    _guard = threading.Lock()
    _files: dict[Path, tuple[int, dict[str, Claims], set[Claims]]] = {}  # descriptor, holders by key, users

    def __init__(self, folder: Path) -> None:
        self._path = (folder / "traces.claims").resolve()
        with self._guard:
            if self._path not in self._files:
                self._files[self._path] = (os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), {}, set())
            self._descriptor, self._holders, self._users = self._files[self._path]
            self._users.add(self)

    def claim(self, key: str) -> bool:
        with self._guard:
            if key in self._holders:
                return False
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:15], 16))
            except BlockingIOError, PermissionError:
                return False
            self._holders[key] = self
            return True

    def unclaim(self, key: str) -> None:
        with self._guard:
            if self._holders.get(key) is self:
                del self._holders[key]
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, int(key[:15], 16))

    def close(self) -> None:
        for key in list(self._holders):
            self.unclaim(key)
        with self._guard:
            self._users.remove(self)
            if not self._users:
                os.close(self._files.pop(self._path)[0])
