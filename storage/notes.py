"""What a user should be told beside a run's numbers."""

from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from autotune.certificate import look_delta, upper_bound
from autotune.config import Config, OpenAI
from autotune.errors import RecordError
from autotune.history import Edition, Queried
from autotune.storage import tables
from autotune.storage.journal import Step, read_step
from autotune.storage.run import Run, all_runs


def notes(run: Run) -> list[str]:
    found = [*prompt_notes(run.config, run.history.edition), *_source(run), *_student(run), *_model(run)]
    return found + run.parts.curriculum.notes(run.history)


def prompt_notes(config: Config, edition: Edition) -> Iterator[str]:
    if (least := upper_bound(0, edition.n_certificate, look_delta(config.delta, 1))) > config.epsilon:
        yield (
            f"The {edition.n_certificate:,} certificate prompts are too few to certify {100 * config.epsilon:.3g}%: "
            f"a model that got them all right would be certified at {100 * least:.3g}%. Add prompts, or raise epsilon."
        )
    if edition.n_left_out:
        yield (
            f"{edition.n_left_out:,} rows were left out: prompts that the holdout also has or that would have changed "
            "sides of the split, and owned traces that are repeated, held out or fail the verifier."
        )


def all_traces(run: Run) -> pl.LazyFrame:
    """Every reply, with its prompt and phase."""
    parts = [pl.LazyFrame(schema=tables.SCHEMAS["traces"] | {"prompt": tables.Text, "phase": tables.Int})]
    for round in run.history.rounds:
        if round.queried.n_asked:
            step = run.by_round[round.plan.round, Queried]
            joined = step.scan("traces").join(
                step.scan("asked").select("key", "prompt"), on="key", maintain_order="left"
            )
            parts.append(joined.with_columns(phase=pl.lit(round.plan.phase, tables.Int)))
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
    history, role = run.history, "reference" if run.config.reference else "teacher"
    if history.stop and history.stop.reason == "source_failing":
        rejected = all_traces(run).filter(pl.col("outcome") != "kept").collect()
        counts = (
            rejected.group_by("outcome").agg(pl.col("n_replies").sum()).sort("n_replies", "outcome", descending=True)
        )
        yield f"The {role}'s replies nearly all fail: {', '.join(f'{n:,} {o}' for o, n in counts.iter_rows())}."
        for row in rejected.unique("key", keep="last", maintain_order=True).tail(3).iter_rows(named=True):
            yield f"Example ({row['outcome']}): {row['prompt'][:160]!r} got {row['cause'] or row['text'][-200:]!r}."
        if counts["outcome"][0] == "cut_off":
            yield "Most were cut off. Raise max_tokens and run again: only those are bought again."
    elif n_uncovered := int(history.total("n_uncovered")):
        yield (
            f"{n_uncovered:,} prompts got no verified trace from the {role}, and are not tried again. Their gold "
            "answers may be wrong: `autotune export RUN --uncovered FILE` lists them."
        )
    if n_hidden := int(history.total("n_hidden")):
        yield f"The server billed for reasoning that it did not send, in {n_hidden:,} replies."
    if isinstance(source := run.config.source, OpenAI) and not source.usd_per_mtok and history.total("n_paid"):
        yield f"No prices are set ({role}.usd_per_mtok), so dollars are shown as 0."


def _student(run: Run) -> Iterator[str]:
    history = run.history
    trainings = [round.trained for round in history.rounds if round.trained.n_examples]
    if trainings and (last := trainings[-1]).n_too_long:
        yield f"{last.n_too_long:,} of {last.n_examples:,} examples exceed student.context_length: they were left out."
    yield from {f"In training, {trained.note}." for trained in trainings if trained.note}
    if (latest := history.latest) and latest.scored.n_wrong:
        scored = latest.scored
        if scored.n_cut_off / scored.n_eval >= 0.25 * scored.n_wrong / latest.look.n_holdout:
            yield (
                f"{scored.n_cut_off:,} of the student's {scored.n_eval:,} replies at the last look were cut off, and "
                "count as wrong. The limit is a cause of the error: raise student.max_new_tokens, under a new name."
            )
    if n_faults := int(history.total("n_faults")):
        yield f"The verifier timed out or failed on {n_faults:,} prompts. They count as wrong, and were not bought."


def _model(run: Run) -> Iterator[str]:
    history = run.history
    if (serving := history.serving) is None:
        return
    if serving is not history.latest:
        yield f"The run's model is still the earlier one, certified at {100 * serving.scored.error_bound:.3g}%."
    if (digest := run.edition(serving.look.edition).digest) != history.edition.digest:
        yield f"The prompts have changed since the run's model was certified on those with the digest {digest}."
