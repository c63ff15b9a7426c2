"""Which trace store holds the charges of a run's unfinished query."""

from pathlib import Path

from autotune.config import OpenAI
from autotune.errors import InputError
from autotune.files import atomic, home
from autotune.storage.run import Run
from autotune.storage.trace_store import StoreLedger


def open_ledger(run: Run) -> StoreLedger:
    """A query that began under another home goes on there: this one would forget what it has spent."""
    history, usd, marker = run.history, run.config.budget.usd, _marker(run)
    store = _store(run)
    if store is None:
        raise InputError(
            f"This run was buying traces under {marker.read_text()}, whose trace store is not here. Bring that home "
            f"along. Or delete {marker}: that round's replies are then bought again, and its spending is forgotten."
        )
    if isinstance(run.config.source, OpenAI):
        with atomic(marker) as temporary:
            temporary.write_text(str(store))
    return StoreLedger(
        store, history.configured.run_id, len(history.rounds), None if usd is None else usd - history.total("usd")
    )


def unrecorded_charges(run: Run) -> list[float]:
    """What a query that has not finished has cost so far."""
    return _charges(run, store) if run.history.is_querying and (store := _store(run)) else []


def _marker(run: Run) -> Path:
    return run.path / "work" / "stores" / str(len(run.history.rounds))


def _store(run: Run) -> Path | None:
    if not _marker(run).exists() or _charges(run, home()):
        return home()
    began = Path(_marker(run).read_text())
    return began if (began / "traces.db").exists() else None


def _charges(run: Run, store: Path) -> list[float]:
    if not (store / "traces.db").exists():
        return []
    with StoreLedger(store, run.history.configured.run_id, len(run.history.rounds), None) as ledger:
        return ledger.charges()["usd"].to_list()
