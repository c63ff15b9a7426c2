"""Check a run's record by working it out again."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import polars as pl

from autotune.auditing.checks import Broken, is_same
from autotune.auditing.decisions import Decisions
from autotune.auditing.invariants import Invariants
from autotune.auditing.replay import Replay
from autotune.errors import RecordError
from autotune.files import digest, digests
from autotune.homes import home
from autotune.method.records import Configured, code_of
from autotune.prompts.identifiers import canonical_ids
from autotune.results.home import is_listed_truly
from autotune.results.notes import RENEWED
from autotune.services.mlflow_contents import points_of
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.steps.preparing import current_versions
from autotune.storage.journal import FORMAT, SEAL, Journal, Step
from autotune.storage.run import Run


class Failure(TypedDict):
    file: str
    rule: str


@dataclass
class Audit:
    path: str
    passed: bool = False
    failures: list[Failure] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def audit(run: str | Path, replay: int = 0, run_code: bool = False, mlflow: bool = True) -> Audit:
    """`run_code` allows the verifier or student that the run's config names to be imported."""
    path = Run.locate(run)
    report = Audit(str(path))
    report.failures += _broken_seals(path)
    if not report.failures:
        report.checked.append("every file's digest, and the chain between the steps")
        try:
            whole = Run(path)
            whole.journal.read_on()
        except RecordError as error:
            report.failures.append({"file": "steps", "rule": str(error)})
        else:
            reworked = _rework(whole.journal, report, replay, run_code)
    if not report.failures and not is_listed_truly(reworked):
        report.failures.append({"file": "result.json", "rule": "it must be the record's result: delete it"})
    if report.failures:
        report.unchecked.append("whatever comes after the first broken rule")
    elif mlflow:
        _compare_with_mlflow(reworked, report)
    report.passed = not report.failures
    return report


def _broken_seals(path: Path) -> Iterator[Failure]:
    previous = None
    for number, folder in enumerate(Journal(path).folders()):
        where = folder.relative_to(path).as_posix()
        try:
            seal = json.loads((folder / SEAL).read_text())
            sealed, found = dict(seal["files"]), digests(folder)
            del found[SEAL]
            is_chained = (
                seal["previous"] == previous
                and folder.name.startswith(f"{number:06}-")
                and 1 <= seal["format"] <= FORMAT
            )
        except OSError, ValueError, LookupError, TypeError:
            yield {"file": f"{where}/{SEAL}", "rule": "each step must have a seal that can be read"}
            return
        if not is_chained:
            yield {
                "file": f"{where}/{SEAL}",
                "rule": "a seal must name a known format, and the digest of the seal before it",
            }
            return
        for name in sorted(sealed.keys() | found.keys()):
            if sealed.get(name) != found.get(name):
                fault = (
                    "is missing" if name not in found else "is not in its seal" if name not in sealed else "has changed"
                )
                yield {"file": f"{where}/{name}", "rule": f"each file must match its seal, and this one {fault}"}
        previous = digest(folder / SEAL)


def _by_this_code(steps: list[Step]) -> list[Step]:
    code, matches, found = code_of(current_versions()), False, []
    for step in steps:
        if isinstance(step.record, Configured):
            matches = step.record.code == code
        if matches:
            found.append(step)
    return found


def _rework(journal: Journal, report: Audit, n_replayed: int, run_code: bool) -> Run:
    """Gives the run as far as it is sound."""
    ours = _by_this_code(journal.steps)
    run, replay, is_ours = Run(journal.path), Replay(n_replayed, ours if n_replayed else []), set(ours)
    may_verify = may_replay = True
    identifiers: dict[str, pl.DataFrame] = {}
    for step in journal.steps:
        if run.history.records and not run_code:
            may_verify = not run.config.verifier.runs_outside_code
            may_replay = may_verify and not run.config.student.runs_outside_code
        try:
            Invariants(run, step, identifiers).check()
            if step in is_ours:
                Decisions(run, step, may_verify).check()
            if may_replay:
                replay.check(run, step)
        except (Broken, RecordError, ValueError, LookupError, TypeError, pl.exceptions.PolarsError) as error:
            name, rule = (
                error.args if isinstance(error, Broken) else ("record", f"its values must make sense ({error})")
            )
            report.failures.append({"file": f"steps/{step.folder.name}/{name}.parquet", "rule": rule})
            return run
        run.journal.steps.append(step)
        run.absorb(step)
    report.notes += _notes(run)
    report.checked += [
        "every count, the dollars and the budget",
        "that only pool prompts were screened, bought and trained on",
        f"the bound of each of {len(run.history.certificates)} looks, and their spending of delta",
    ]
    if n_tests := len(run.history.threshold_tests):
        report.checked.append(f"the bounds of {n_tests} looks at thresholds of confidence, out of the same delta")
    n_others = len(journal.steps) - len(ours)
    if n_others:
        report.unchecked.append(
            f"the decisions and verdicts of {n_others:,} of the {len(journal.steps):,} steps: other code made them, "
            "and only that version can make them again"
        )
    if ours:
        where = ", in the other steps" if n_others else ""
        report.checked.append(f"each plan, acceptance and ABORT, from the recorded ranks, weights and draws{where}")
        verdicts = f"that each trace and each held-out answer gets the recorded verdict{where}"
        if may_verify:
            report.checked.append(verdicts)
        else:
            report.unchecked.append(f"{verdicts}: the verifier is code or a database that the run names (--run-code)")
    if replay.n_replayed:
        report.checked.append(
            f"the stored models' answers on {replay.n_replayed:,} prompts, of which {replay.n_differing} differ"
        )
    else:
        how = "--replay N" if may_replay else "--replay N --run-code"
        version = "" if ours else ", with the version that made them"
        report.unchecked.append(f"that the stored models give the recorded answers ({how}{version})")
    report.unchecked.append(
        "that the models were trained as recorded, and that the provider's bill is what it reported"
    )
    if not run.history.stop:
        report.unchecked.append("the run's end: it has not stopped, or its last steps are gone")
    return run


def _notes(run: Run) -> Iterator[str]:
    """What is in order, and still limits what the bound says."""
    for certificate in run.history.certificates:
        if certificate.look.renewed_delta:
            yield f"Look {certificate.look.number} renewed delta, as format 1 did. {RENEWED}"
    if run.editions and run.config.prompts and not run.history.edition.ignores_spelling:
        pool, held_out = (
            canonical_ids(run.editions[-1].table(side)["prompt"], True) for side in ("pool", "certificate")
        )
        if n_leaked := held_out.is_in(pool.implode()).sum():
            yield (
                f"{n_leaked:,} certificate prompts are also in the pool in another spelling, so the bound may be too "
                "low. A run with a new name keeps a prompt's spellings on one side."
            )


def _compare_with_mlflow(run: Run, report: Audit) -> None:
    mirror = MlflowMirror()
    try:
        has_store = "MLFLOW_TRACKING_URI" in os.environ or (home() / "mlflow.db").exists()
        mirrored = mirror.find(run) if has_store else None
        found = mirror.read(mirrored) if mirrored else []
    except Exception as error:  # MLflow's client raises many kinds, and all mean the same here
        report.unchecked.append(f"that MLflow agrees: it cannot be reached ({type(error).__name__})")
        return
    if not mirrored or "autotune.head" not in mirrored.data.tags:
        report.unchecked.append("that MLflow agrees: it does not have this run (--rebuild-mlflow writes it)")
        return
    name, _, head = mirrored.data.tags["autotune.head"].partition(" ")
    points, is_current = points_of(run), name == run.journal.steps[-1].folder.name
    if not any(step.folder.name == name and step.digest == head for step in run.journal.steps):
        report.failures.append({"file": f"steps/{name}/{SEAL}", "rule": "its digest must be the one that MLflow holds"})
    elif not (is_current and run.history.stop and run.history.configured.code == code_of(current_versions())):
        report.checked.append(f"that MLflow holds the digest of step {name}")
        report.unchecked.append("MLflow's metrics: the run or its mirror has not finished, or other code wrote them")
    elif len(found) != len(points) or not all(is_same(value, points.get(point)) for point, value in found):
        report.failures.append({"file": "MLflow", "rule": "its metrics must be the record's, one point a phase"})
    else:
        report.checked.append("that MLflow holds the same metrics, and the digest of the last step")
