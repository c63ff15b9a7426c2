"""One round's purchases. Each goes to three places: the trace store, the budget's account, and the round's own log.

The log lies in the run's folder until the round's query step is recorded. With it, an unfinished round can be exported,
moved to another home or finished by another teacher, and survives the loss of the store.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from autotune.errors import RecordError
from autotune.files import atomic, sync
from autotune.storage.accounts import Account, Charge
from autotune.storage.logs import Entry, append_entries, read_entries
from autotune.storage.trace_store import Claims, TraceStore, still_serves
from autotune.types import Reply, RequestId


class PurchaseLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "log.jsonl"
        self.charges: dict[str, Charge] = {}
        self.replies: dict[str, tuple[int, Reply]] = {}  # by key in the trace store, with the request's token limit
        self.received: dict[RequestId, dict[str, Reply]] = {}  # and by request and writer
        entries, self._end = read_entries(self.path)
        self._apply(entries)

    def append(self, entries: list[Entry]) -> None:
        """Without waiting for the disk: after a power cut, the store and the account have it."""
        self._end = append_entries(self.path, self._end, entries, durably=False)
        self._apply(entries)

    def _apply(self, entries: list[Entry]) -> None:
        for entry in entries:
            if "charge" in entry:
                self.charges[entry["charge"]] = Charge(**entry)
                continue
            reply = Reply(*entry["reply"])
            self.replies[entry["key"]] = (entry["max_tokens"], reply)
            if entry["request"]:
                self.received.setdefault(tuple(entry["request"]), {})[entry["writer"]] = reply


@dataclass
class RoundLedger:
    """The `Ledger` of one round. `budget` bounds the whole account, and `share` what this payer may take of it."""

    folder: Path
    store_folder: Path
    account: Account
    run_id: str
    round: int
    budget: float | None = None
    share: float | None = None

    def __post_init__(self) -> None:
        self._log, self._resources = PurchaseLog(self.folder), ExitStack()
        self.account.adopt(self._log.charges.values())
        self.own_spent = self.account.spent_by(self.run_id)
        self._prefix, self._n_charges = uuid.uuid4().hex[:12], 0
        self._unwritten: dict[str, Charge] = {}  # reservations of nothing, which are not worth a wait for the disk
        self._replies: list[Entry] = []  # of the transaction in hand, as are the charges
        self._charges: list[Entry] = []
        self._transaction: ExitStack | None = None
        self._is_locked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @cached_property
    def _store(self) -> TraceStore:
        self._resources.callback((store := TraceStore(self.store_folder)).close)
        return store

    @cached_property
    def _claims(self) -> Claims:
        self._resources.callback((claims := Claims(self._store.path.parent)).close)
        return claims

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Replies are written before their charges are settled, and the log has no charge that the account lacks."""
        with ExitStack() as self._transaction:
            self._replies, self._charges, self._is_locked = [], [], False
            yield
            if self._replies:
                self._log.append(self._replies)
                self._store.keep([(entry["key"], entry["max_tokens"], entry["reply"]) for entry in self._replies])
        if self._charges:
            self._log.append(self._charges)

    def find(self, keys: Sequence[str], max_tokens: int) -> dict[str, Reply]:
        stored, found = self._store.find(keys, max_tokens), {}
        for key in keys:
            asked_with, reply = self._log.replies.get(key, (0, None))
            if reply and still_serves(reply, asked_with, max_tokens):
                found[key] = reply
            elif key in stored:
                found[key] = stored[key]
        return found

    def keep(self, key: str, max_tokens: int, reply: Reply, request_id: RequestId | None, writer: str) -> None:
        entry = {"key": key, "max_tokens": max_tokens, "reply": reply, "request": request_id, "writer": writer}
        self._replies.append(entry)

    def received(self) -> dict[RequestId, dict[str, Reply]]:
        return self._log.received

    def claim(self, key: str) -> bool:
        return self._claims.claim(key)

    def unclaim(self, key: str) -> None:
        self._claims.unclaim(key)

    @property
    def usd_left(self) -> float | None:
        return dollars_left(self.budget, self.account.spent, self.share, self.own_spent)

    def reserve(self, key: str, usd: float, is_free: bool) -> str | None:
        if usd or self.budget is not None:
            self._lock()
        left = self.usd_left
        if left is not None and (usd > left or left <= 0) and not (is_free and not usd):
            return None
        self._n_charges += 1
        charge = Charge(f"{self._prefix}-{self._n_charges}", self.run_id, self.round, key, usd, usd, "reserved")
        if usd:
            self._book(charge)
        else:
            self._unwritten[charge.charge] = charge
        return charge.charge

    def settle(self, charge: str, usd: float | None) -> None:
        if unwritten := self._unwritten.pop(charge, None):
            self._book(unwritten if usd is None else unwritten._replace(usd=usd, state="settled"))
        elif usd is not None:
            self._book(self._charge(charge)._replace(usd=usd, state="settled"))

    def release(self, charge: str) -> None:
        if not self._unwritten.pop(charge, None):
            self._book(self._charge(charge)._replace(usd=0.0, state="released"))

    def charges(self) -> list[Charge]:
        return [charge for charge in self.account.refresh().of(self.run_id) if charge.round == self.round]

    def fact(self, name: str) -> dict[str, Any]:
        return self.account.facts.get(name, {})

    def learn(self, name: str, **values: Any) -> None:
        self._lock()
        self.account.add({"fact": name, "values": values})

    def note(self, name: str) -> Any:
        path = self.folder / f"{name}.json"
        try:
            return json.loads(path.read_text()) if path.exists() else None
        except ValueError as error:
            raise RecordError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def write_note(self, name: str, value: Any) -> None:
        with atomic(self.folder / f"{name}.json") as temporary:
            temporary.write_text(json.dumps(value))
        sync(self.folder)

    def _charge(self, name: str) -> Charge:
        """A batch of an earlier process may have reserved nothing, and so have left no entry."""
        self._lock()
        return self.account.charges.get(name) or Charge(name, self.run_id, self.round, "", 0.0, 0.0, "reserved")

    def _book(self, charge: Charge) -> None:
        before = self._charge(charge.charge)
        self.own_spent += charge.usd - before.usd
        self.account.add(entry := charge._asdict())
        self._charges.append(entry)

    def _lock(self) -> None:
        """Only a transaction that deals with money waits for the account."""
        assert self._transaction is not None
        if not self._is_locked:
            self._transaction.enter_context(self.account.locked())
            self._is_locked = True


def dollars_left(budget: float | None, spent: float, share: float | None, own_spent: float) -> float | None:
    if budget is None:
        return None
    return budget - spent if share is None else min(budget - spent, share - own_spent)
