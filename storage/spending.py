"""A run's account, and the ledgers of its rounds and pilots."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from autotune.config import Config
from autotune.errors import RecordError
from autotune.homes import home, store_folder
from autotune.storage import format_1
from autotune.storage.accounts import Account, Charge, account_of
from autotune.storage.ledger import PurchaseLog, RoundLedger, dollars_left
from autotune.storage.run import Run, all_runs


def open_ledger(run: Run, share: float | None = None) -> RoundLedger:
    """Of the round in hand."""
    history, config = run.history, run.config
    ledger = RoundLedger(
        folder=_purchases(run),
        store_folder=format_1.unfinished_store(run) or store_folder(),
        account=open_account(config, run),
        run_id=history.configured.run_id,
        round=len(history.rounds),
        budget=config.budget.usd,
        share=share,
    )
    if not (ledger.folder / "batch.json").exists() and (batch := format_1.unfinished_batch(run)):
        ledger.write_note("batch", batch)
    return ledger


@contextmanager
def pilot_ledger(config: Config, run: Run) -> Iterator[RoundLedger]:
    """A pilot that is interrupted keeps its log, and its batch, for the next one."""
    folder, account = home() / "pilots" / config.name, open_account(config, run)
    with (
        filelock.FileLock(folder.with_name(f"{folder.name}.lock")),
        RoundLedger(folder, store_folder(), account, format_1.PILOT, 0, config.budget.usd) as ledger,
    ):
        yield ledger
        shutil.rmtree(folder, ignore_errors=True)


def discard_purchases(run: Run) -> None:
    """The logs of rounds whose purchases are in the journal."""
    for folder in run.path.glob("purchases/*"):
        if folder != _purchases(run) or not run.history.is_querying:
            shutil.rmtree(folder, ignore_errors=True)


def unrecorded_charges(run: Run) -> list[Charge]:
    """What a query that has not finished has cost so far."""
    if not run.history.is_querying:
        return []
    charges = {charge.charge: charge for charge in format_1.unfinished_charges(run)} | unfinished_log(run).charges
    return [charge for charge in charges.values() if charge.state != "released"]


def unfinished_log(run: Run) -> PurchaseLog:
    return PurchaseLog(_purchases(run))


def usd_left(run: Run, config: Config, share: float | None = None) -> float | None:
    account = open_account(config, run)
    own = account.spent_by(run.history.configured.run_id) if run.history.records else 0.0
    return dollars_left(config.budget.usd, account.spent, share, own)


def open_account(config: Config, run: Run | None = None) -> Account:
    """It takes in what run folders know and it does not: they may be older than it, or come from another home."""
    account = account_of(config.account, home())
    if (config.source.may_cost_money or config.budget.usd is not None) and not account.charges:
        account.adopt(format_1.pilot_charges(config.account))
        for path in all_runs():
            if _may_belong(path.name, config.account) and not (run and path.resolve() == run.path.resolve()):
                with suppress(RecordError):  # another run's damage is for its own audit
                    other = Run.open(path)
                    if config.account == other.config.account or format_1.is_compared(other, config.account):
                        account.adopt(_recorded_elsewhere(other, account))
    if run and run.history.records:
        account.adopt(_recorded_elsewhere(run, account))
    return account


def _may_belong(run_name: str, account: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(account)}(-.+-\d+)?", run_name))


def _recorded_elsewhere(run: Run, account: Account) -> Iterator[Charge]:
    """One charge for each finished round of which the account has none, and those of an unfinished one."""
    run_id = run.history.configured.run_id
    known = {charge.round for charge in account.of(run_id)}
    for round, queried in enumerate(run.history.queries):
        if queried.usd and round not in known:
            yield Charge(f"{run_id}-{round}", run_id, round, "", queried.usd, queried.usd, "settled")
    yield from unrecorded_charges(run)


def _purchases(run: Run) -> Path:
    return run.path / "purchases" / str(len(run.history.rounds))
