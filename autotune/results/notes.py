"""What a user should be told beside a run's numbers."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from autotune.errors import RecordError
from autotune.method import certificate
from autotune.method.history import History
from autotune.method.records import Configured, Edition, Queried
from autotune.prompts.layout import Layout
from autotune.storage import tables
from autotune.storage.journal import Step, read_step
from autotune.storage.run import Run, all_runs

RENEWED = "This bound covers only the newer rows, which no earlier look had scored, and not the whole file."


def notes(run: Run) -> list[str]:
    history = run.history
    found = [*certificate_notes(history), *prompt_notes(history.edition), *_source(run), *_student(run)]
    return found + run.components.curriculum.notes(history)


def certificate_notes(history: History) -> Iterator[str]:
    epsilon, edition, best = history.config.epsilon, history.edition, certificate.served(history)
    if (target := certificate.target(history)) > epsilon and not certificate.is_certified(history):
        yield (
            f"The {edition.n_certificate:,} certificate prompts are too few to certify {100 * epsilon:.3g}%. The run "
            f"aims at {100 * target:.3g}%, which a model gets by failing none of them. Add prompts, or raise epsilon."
        )
    for own in history.certificates:
        look = own.look
        if look.edition == edition.number and certificate.is_spent(own) and not look.failed_with:
            yield (
                f"On the changed prompts, the bound of the model that was certified before rose to "
                f"{100 * own.bound:.3g}%. Its share of delta is spent, and certifying again takes a new one."
            )
    if best and best.look.renewed_delta:
        yield f"{RENEWED} `autotune resume` scores the model on all of it."


def prompt_notes(edition: Edition) -> Iterator[str]:
    yield from Layout.recorded(edition.layout).notes()
    if edition.n_unscorable:
        yield f"{edition.n_unscorable:,} certificate prompts were once on another side, and count as wrong."
    if edition.n_left_out:
        yield (
            f"{edition.n_left_out:,} rows were left out: prompts that the holdout also has or that would have changed "
            "sides of the split, and owned traces that are repeated, held out or fail the verifier."
        )


def all_traces(run: Run) -> pl.LazyFrame:
    """Every reply, with its prompt and phase."""
    empty = pl.LazyFrame(schema={**tables.SCHEMAS["traces"], **tables.SCHEMAS["provenance"]})
    parts = [empty.with_columns(prompt=pl.lit(None, pl.String), phase=pl.lit(None, pl.Int64))]
    for round in run.history.rounds:
        if round.queried.n_asked:
            step = run.by_round[round.plan.round, Queried]
            joined = run.traces(step).join(step.scan("asked").select("key", "prompt"), on="key", maintain_order="left")
            parts.append(joined.with_columns(phase=pl.lit(round.plan.phase, pl.Int64)))
    return pl.concat(parts)


def other_runs(run: Run, look: Step) -> list[str]:
    """Runs in this home that have looked at some of the same prompts. Picking the best of them weakens its bound."""
    units, names = look.table("look", "unit")["unit"].implode(), []
    for path in all_runs():
        with suppress(RecordError):  # another run's damage is for its own audit
            looks = () if path.resolve() == run.path else map(read_step, sorted(path.glob("steps/*-look")))
            if any(other.table("look", "unit")["unit"].is_in(units).any() for other in looks):
                names.append(path.name)
    return names


def _source(run: Run) -> Iterator[str]:
    history, role = run.history, run.config.source.role
    if history.stop and history.stop.reason == "source_failing":
        yield from _why_replies_fail(run)
    elif history.total("n_uncovered") and (n_uncovered := len(run.trace_set.uncovered)):
        yield (
            f"{n_uncovered:,} prompts got no verified trace from the {role}, and are not tried again. Their gold "
            "answers may be wrong: `autotune export RUN --uncovered FILE` lists them."
        )
    if n_hidden := int(history.total("n_hidden")):
        yield f"The server billed for reasoning that it did not send, in {n_hidden:,} replies."
    if history.n_deferred:
        yield (
            f"{history.n_deferred:,} prompts were left for later, since the {role} or the verifier kept failing on "
            "them. They have used no try, and a run that goes on asks for them again."
        )
    if any(isinstance(record, Configured) and record.replaces_source for record in history.records):
        writers = Counter(run.trace_set.writers.values())
        if writers.keys() - {run.components.writer}:
            yield f"Traces by {role}: {', '.join(f'{n:,} from {writer}' for writer, n in writers.items())}."
    if run.config.source.lacks_prices and history.total("n_paid") and not history.total("usd"):
        yield f"No prices are set ({role}.usd_per_mtok), so dollars are shown as 0."


def _why_replies_fail(run: Run) -> Iterator[str]:
    rejected, role = all_traces(run).filter(pl.col("outcome") != "kept").collect(), run.config.source.role
    counts = rejected.group_by("outcome").agg(pl.col("n_replies").sum()).sort("n_replies", "outcome", descending=True)
    yield f"The {role}'s replies nearly all fail: {', '.join(f'{n:,} {o}' for o, n in counts.iter_rows())}."
    for row in rejected.unique("key", keep="last", maintain_order=True).tail(3).iter_rows(named=True):
        yield f"Example ({row['outcome']}): {row['prompt'][:160]!r} got {row['cause'] or row['text'][-200:]!r}."
    if counts["outcome"][0] == "rejected":
        yield "The server turned most away. If that was for their length, lower max_tokens and run again."
    if counts["outcome"][0] == "cut_off":
        yield "Most were cut off. Raise max_tokens and run again: only those are bought again."


def _student(run: Run) -> Iterator[str]:
    history = run.history
    trainings = [round.trained for round in history.rounds if round.trained.n_examples]
    if trainings and (last := trainings[-1]).n_too_long:
        yield f"{last.n_too_long:,} of {last.n_examples:,} examples exceed student.context_length: they were left out."
    yield from {f"In training, {trained.note}." for trained in trainings if trained.note}
    if (best := certificate.served(history)) and best.scored.n_cut_off:
        scored = best.scored
        if scored.n_cut_off / scored.n_eval >= 0.25 * scored.n_wrong / best.look.n_holdout > 0:
            yield (
                f"{scored.n_cut_off:,} of the student's {scored.n_eval:,} replies at the last look were cut off, and "
                "count as wrong. The limit is a cause of the error: raise student.max_new_tokens, under a new name."
            )
    if n_faults := int(history.total("n_faults")):
        yield f"The verifier timed out or failed on {n_faults:,} prompts. They count as wrong, and were not bought."
