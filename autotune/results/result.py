"""What a run has come to, worked out from its records."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune.homes import home_of_run
from autotune.method import certificate
from autotune.method.forecast import Forecast, forecast
from autotune.method.history import History
from autotune.method.records import (
    Calibrated,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Sampled,
    Scored,
    StopReason,
    ThresholdScored,
)
from autotune.method.thresholds import certified_share
from autotune.results.ending import Limit, ending_of
from autotune.results.notes import notes
from autotune.results.overlaps import overlapping_runs
from autotune.results.summary import summary
from autotune.results.wording import printable
from autotune.storage.accounts import account_of
from autotune.storage.firings import Firing, last_firing, timestamp
from autotune.storage.run import Run, all_runs, is_held
from autotune.storage.spending import unrecorded_charges

COUNTS = ("n_cot", "n_paid", "n_reference", "n_student", "n_eval", "n_verifier", "n_cut_off", "n_uncovered")
DOLLARS = ("usd", "usd_standalone")
_MEASURES = ("err_j", "p_j", "ess", "error")


@dataclass(repr=False)
class Result:
    """docs/results.md explains each field."""

    name: str
    path: str
    method: str
    seed: int
    epsilon: float
    delta: float
    stop_reason: StopReason | None
    n_cot: int
    n_paid: int
    usd: float
    usd_standalone: float
    n_reference: int
    n_student: int
    n_comp: int
    n_eval: int
    n_verifier: int
    n_cut_off: int
    n_uncovered: int
    eta: float | None
    n_too_long: int
    n_solved: int
    n_unconfirmed: int
    usd_unconfirmed: float
    usd_account: float
    seconds: float
    phases: list[dict[str, Any]]
    started_at: str
    updated_at: str
    is_running: bool = False
    last_firing: Firing | None = None
    limit: Limit | None = None
    cause: str | None = None
    next_step: str | None = None
    forecast: Forecast | None = None
    starting_error: float | None = None
    n_prompts: int = 0
    prompts_digest: str | None = None
    n_owned: int = 0
    n_gold: int = 0
    n_unlabelled: int = 0
    n_unverified: int = 0
    teacher_error: float | None = None
    n_teacher_checked: int = 0
    error: float | None = None
    error_bound: float | None = None
    certified: bool = False
    confident_share: float | None = None
    confident_error: float | None = None
    confident_error_bound: float | None = None
    confidence_threshold: float | None = None
    n_holdout: int | None = None
    n_wrong: int | None = None
    look_delta: float | None = None
    population: str | None = None
    share_accurate: float | None = None
    pass_at_k: dict[str, float] = field(default_factory=dict)
    model: list[int] = field(default_factory=list)
    prompts_changed: bool = False
    other_runs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return printable(summary(self))


def phases_of(history: History) -> list[dict[str, Any]]:
    """One object a phase. Looks count toward them, so that the phases add up to the totals."""
    phases: list[dict[str, Any]] = []
    for record in history.records:
        if isinstance(record, Plan | Look) and record.phase == len(phases):
            facts = {"phase": record.phase, "aborted": False} | dict.fromkeys((*_MEASURES, "n_solved"))
            phases.append(facts | dict.fromkeys(("n_selected", "n_comp", *COUNTS), 0) | dict.fromkeys(DOLLARS, 0.0))
        if isinstance(record, Ranked | Sampled | Queried | Measured | Scored | Calibrated | ThresholdScored) and phases:
            for name in ("n_selected", *COUNTS, *DOLLARS):
                phases[-1][name] += getattr(record, name, 0)
            phases[-1]["n_comp"] = phases[-1]["n_reference"] + phases[-1]["n_student"]
        if isinstance(record, Sampled):
            if record.aborted or record.n_accepted:  # a later round may meet the quota
                phases[-1]["aborted"] = record.aborted
            if record.n_student:
                phases[-1]["n_solved"] = record.n_solved
        if isinstance(record, Measured):
            phases[-1] |= {name: getattr(record, name) for name in _MEASURES}
    return phases


def from_record(run: Run) -> Result:
    history, config, phases = run.history, run.config, phases_of(run.history)
    if (charges := unrecorded_charges(run)) and phases:
        phases[-1] |= {
            "n_paid": phases[-1]["n_paid"] + len(charges),
            "usd": phases[-1]["usd"] + math.fsum(c.usd for c in charges),
        }
    totals: dict[str, Any] = {name: int(history.total(name)) for name in COUNTS}
    totals["n_paid"] += len(charges)
    totals |= {name: math.fsum(phase[name] for phase in phases) for name in DOLLARS}
    unconfirmed = [charge.usd for charge in charges if charge.state == "reserved" and charge.usd]
    if config.source.is_the_student or any(round.plan.max_tries for round in history.rounds):  # prompts come back
        totals["n_uncovered"] = len(run.trace_set.uncovered | run.trace_set.put_off)
    n_tried = history.total("n_kept") + totals["n_uncovered"]
    result = Result(
        name=config.name,
        path=str(run.path),
        method=config.method,
        seed=config.seed,
        epsilon=config.epsilon,
        delta=config.delta,
        stop_reason=history.stop.reason if history.stop else None,
        n_comp=totals["n_reference"] + totals["n_student"],
        eta=totals["n_uncovered"] / n_tried if n_tried else None,
        n_too_long=next((r.trained.n_too_long for r in reversed(history.rounds) if r.trained.n_examples), 0),
        n_solved=int(history.total("n_solved")),
        n_gold=sum(round.n_gold for round in history.rounds),
        n_unconfirmed=int(history.total("n_unconfirmed")) + len(unconfirmed),
        usd_unconfirmed=history.total("usd_unconfirmed") + math.fsum(unconfirmed),
        usd_account=totals["usd"],
        started_at=timestamp(run.journal.steps[0].finished_at),
        updated_at=timestamp(run.journal.steps[-1].finished_at),
        seconds=sum(step.seconds for step in run.journal.steps),
        phases=phases,
        **totals,
    )
    if run.editions:
        edition = history.edition
        result.n_prompts, result.prompts_digest, result.n_owned = edition.n_prompts, edition.digest, edition.n_owned
        result.n_unlabelled, result.n_unverified = edition.n_unlabelled, int(history.total("n_unverified"))
    n_checked, n_wrong = history.teacher_checks
    if n_checked and not config.reference:
        result.n_teacher_checked, result.teacher_error = n_checked, n_wrong / n_checked
    if served := certificate.served(history):
        look, scored = served.look, served.scored
        run.by_look[look.number, Look].check()  # the bound is not shown for prompts that cannot be read
        result.error, result.error_bound = scored.n_wrong / look.n_holdout, scored.error_bound
        result.certified = certificate.is_certified(history)
        result.n_holdout, result.n_wrong, result.look_delta = look.n_holdout, scored.n_wrong, look.look_delta
        result.share_accurate = scored.share_accurate
        result.pass_at_k = {str(2**i): share for i, share in enumerate(scored.pass_at_k)}
        result.model, result.population = list(look.members), certificate.population(config, look)
        result.prompts_changed = look.edition != history.edition.number
    if share := certified_share(history):
        result.confident_share, result.confidence_threshold = share.share, share.threshold
        result.confident_error, result.confident_error_bound = share.error, share.error_bound
    if history.rounds:
        result.starting_error = (
            history.rounds[0].measured.model_error if not history.rounds[0].trained.n_examples else None
        )
        result.forecast = forecast(history) if run.components.curriculum.can_tighten and not result.certified else None
    if ending := ending_of(run, result.forecast):
        result.limit, result.cause, result.next_step = ending
    result.notes = notes(run) if run.editions else []
    return result


def result_of(run: Run) -> Result:
    in_home = [path for path in all_runs() if path.resolve() != run.path.resolve()]
    others = overlapping_runs([*in_home, run.path]).get(run.path.name, []) if run.history.certificates else []
    return with_surroundings(from_record(run), run.config.account, run.history.configured.run_id, run.path, others)


def with_surroundings(result: Result, account: str, run_id: str, path: Path, other_runs: list[str]) -> Result:
    """Add what can change while the run's record does not."""
    home = home_of_run(path)
    charges = list(account_of(account, home).charges.values())
    result.usd_account = result.usd + math.fsum(charge.usd for charge in charges if charge.payer != run_id)
    result.path, result.other_runs = str(path), other_runs
    result.is_running = not result.stop_reason and is_held(path / "lock")
    result.last_firing = last_firing(home, result.name)
    return result
