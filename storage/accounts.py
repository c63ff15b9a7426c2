"""What has been spent under one budget: by a config's run, its pilots, its comparisons and its firings.

An account is a file of its own, so that losing the trace store loses no record of money.
"""

import fcntl
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from autotune.storage.logs import Entry, append_entries, read_entries


class Charge(NamedTuple):
    """A later entry with the same `charge` replaces an earlier one."""

    charge: str
    payer: str  # a run's id, or "pilot"
    round: int
    request: str  # its key in the trace store
    usd: float
    reserved: float
    state: Literal["reserved", "settled", "released"]  # one that stays reserved met a fate that is unknown


class Account:
    def __init__(self, path: Path) -> None:
        self.path, self._guard = path, threading.RLock()
        self._forget()

    def _forget(self) -> None:
        self.charges: dict[str, Charge] = {}
        self.facts: dict[str, dict[str, Any]] = {}  # what has been learned of sellers
        self.spent = 0.0
        self._end, self._unwritten = 0, list[Entry]()

    def refresh(self) -> Account:
        with self._guard:
            size = self.path.stat().st_size if self.path.exists() else 0
            if size < self._end:
                self._forget()
            if size > self._end:
                entries, self._end = read_entries(self.path, self._end)
                for entry in entries:
                    self._apply(entry)
            return self

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other thread or process spends meanwhile, and what is added is on the disk when the block ends."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._guard, self.path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.refresh()
            try:
                yield
                if self._unwritten:
                    self._end = append_entries(self.path, self._end, self._unwritten, durably=True)
                    self._unwritten.clear()
            except BaseException:
                self._forget()
                raise

    def add(self, entry: Entry) -> None:
        """While it is locked."""
        self._apply(entry)
        self._unwritten.append(entry)

    def adopt(self, charges: Iterable[Charge]) -> None:
        """Take in charges that are recorded elsewhere, unless they are known."""
        self.refresh()
        if unknown := [charge for charge in charges if charge.charge not in self.charges]:
            with self.locked():
                for charge in unknown:
                    if charge.charge not in self.charges:
                        self.add(charge._asdict())

    def of(self, payer: str) -> list[Charge]:
        with self._guard:
            return [charge for charge in self.charges.values() if charge.payer == payer and charge.state != "released"]

    def spent_by(self, payer: str) -> float:
        return math.fsum(charge.usd for charge in self.of(payer))

    def _apply(self, entry: Entry) -> None:
        if "fact" in entry:
            self.facts[entry["fact"]] = self.facts.get(entry["fact"], {}) | entry["values"]
            return
        charge = Charge(**entry)
        before = self.charges.get(charge.charge)
        self.spent += charge.usd - (before.usd if before else 0.0)
        self.charges[charge.charge] = charge


@lru_cache(16)
def _account_at(path: Path) -> Account:
    return Account(path)


def account_of(name: str, home: Path) -> Account:
    return _account_at(home / "accounts" / f"{name}.jsonl").refresh()
