"""Format 1 kept pilots' charges, and an unfinished round's charges and batch, in the trace store."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.homes import home, store_folder
from autotune.method.records import Configured, Sampled
from autotune.storage.accounts import Charge
from autotune.storage.run import Run
from autotune.storage.trace_store import TraceStore

PILOT = "pilot"


def pilot_charges(name: str) -> list[Charge]:
    return [charge._replace(payer=PILOT) for store in _stores() for charge in _charges(store, f"pilot {name}", 0)]


def is_compared(run: Run, name: str) -> bool:
    """Its runs did not say which config's comparison they belonged to, except by their names."""
    config = run.config
    pattern = rf"{re.escape(name)}(-at\d+)?-{config.method}-{config.seed}"
    return run.journal.steps[0].seal.format == 1 and bool(re.fullmatch(pattern, config.name))


def unfinished_charges(run: Run) -> list[Charge]:
    store = _where_it_began(run)
    return _charges(store, *_scope(run)) if store else []


def unfinished_store(run: Run) -> Path | None:
    """A query that began under another home goes on in its store, which alone has its replies."""
    store = _where_it_began(run)
    if store is None and _marker(run).exists() and not (run.path / "purchases").exists():
        raise InputError(
            f"This run was buying traces under {_marker(run).read_text()}, whose trace store is not here. Bring that "
            f"home along. Or delete {_marker(run)}: that round's replies are then bought again, and its cost forgotten."
        )
    return store


def unfinished_batch(run: Run) -> dict[str, Any] | None:
    store = _where_it_began(run)
    rows = _select(store, "batches", "batch", *_scope(run)) if store else []
    if not rows or not (state := json.loads(rows[0][0] or "null")):
        return None
    orders = [
        [_name(_scope(run)[0], number), [key], None, body, max_usd, max_tokens, max_input_tokens]
        for number, key, body, max_input_tokens, max_tokens, max_usd in state["orders"]
    ]
    last_step = [step for step in run.journal.steps if step.seal.format == 1][-1]
    began = last_step.record if isinstance(last_step.record, Configured) else run.configured_at(last_step)
    settings = json.loads(began.config)[run.config.source.role]
    return state | {"orders": orders, "settings": settings}


def _where_it_began(run: Run) -> Path | None:
    sampled = run.by_round.get((len(run.history.rounds), Sampled))
    if not (sampled and sampled.seal.format == 1 and _marker(run).exists()):
        return None
    began = Path(_marker(run).read_text())
    here = next((store for store in _stores() if _charges(store, *_scope(run))), None)
    return here or (began if (began / "traces.db").exists() else None)


def _marker(run: Run) -> Path:
    return run.path / "work" / "stores" / str(len(run.history.rounds))


def _scope(run: Run) -> tuple[str, int]:
    return run.history.configured.run_id, len(run.history.rounds)


def _stores() -> list[Path]:
    return list(dict.fromkeys([home(), store_folder()]))


def _name(payer: str, number: int) -> str:
    return f"{payer} {number}"


def _charges(store: Path, payer: str, round: int) -> list[Charge]:
    return [
        Charge(_name(payer, number), payer, round, request, usd, usd, "settled" if settled else "reserved")
        for number, request, usd, settled in _select(store, "charges", "number, request, usd, settled", payer, round)
    ]


def _select(folder: Path, table: str, columns: str, payer: str, round: int) -> list[Any]:
    if not (folder / "traces.db").exists():
        return []
    with closing(TraceStore(folder)) as store:
        if not store.select("SELECT 1 FROM sqlite_master WHERE name = ?", table):
            return []
        return store.select(f"SELECT {columns} FROM {table} WHERE run = ? AND round = ?", payer, round)
