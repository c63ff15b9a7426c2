"""What a user should be told beside a run's numbers."""

from collections import Counter
from collections.abc import Collection, Iterator

from autotune.method import certificate
from autotune.method.history import History
from autotune.method.records import Configured, Edition
from autotune.method.thresholds import certified_share
from autotune.prompts.layout import Layout
from autotune.results.replies import last_rejected, with_gold
from autotune.results.wording import OUTCOMES
from autotune.storage.run import Run

RENEWED = "This bound covers only the newer rows, which no earlier look had scored, and not the whole file."


def notes(run: Run) -> list[str]:
    history = run.history
    found = [*certificate_notes(history), *prompt_notes(history.edition), *_source(run), *_student(run)]
    found += _no_share(history)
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


def _no_share(history: History) -> Iterator[str]:
    if history.stop and history.calibrations and not certified_share(history):
        yield (
            "No share of the prompts could be certified either: too few of the model's surest answers are right, for "
            "this many certificate prompts. A better model, or a larger split.certificate, would help."
        )


def prompt_notes(edition: Edition) -> Iterator[str]:
    yield from Layout.recorded(edition.layout).notes()
    if edition.n_unscorable:
        yield f"{edition.n_unscorable:,} certificate prompts were once on another side, and count as wrong."
    if edition.n_left_out:
        yield (
            f"{edition.n_left_out:,} rows were left out: prompts that the holdout also has or that would have changed "
            "sides of the split, and owned traces that are repeated, held out or fail the verifier."
        )


def _source(run: Run) -> Iterator[str]:
    history, role = run.history, run.config.source.role
    is_failing = history.stop and history.stop.reason == "source_failing"
    if is_failing or history.total("n_uncovered"):
        trace_set = run.trace_set
        yield from _rejected(
            run, trace_set.tries.keys() - trace_set.bought.keys() if is_failing else trace_set.uncovered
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


def _rejected(run: Run, keys: Collection[int]) -> Iterator[str]:
    if (replies := last_rejected(run, keys)).is_empty():
        return
    role, counts = run.config.source.role, replies["outcome"].value_counts().sort("count", "outcome", descending=True)
    causes = ", ".join(f"{n:,} {OUTCOMES[outcome]}" for outcome, n in counts.iter_rows())
    advice = {
        "wrong": "Either the reply or the gold answer is mistaken.",
        "cut_off": f"With a higher {role}.max_tokens, only those are bought again."
        if run.config.source.may_cost_money
        else None,
    }.get(counts["outcome"][0])
    listed = "`autotune export RUN --uncovered FILE` lists those that were given up on."
    yield " ".join(filter(None, [f"{len(replies):,} prompts got no trace from the {role}: {causes}.", advice, listed]))
    for row in with_gold(run, replies.filter(outcome=counts["outcome"][0]).tail(3)):
        said = (
            f"it answered {row['answer']!r:.80}"
            if row["answer"]
            else f"it ended {row['cause'] or row['text'][-120:]!r}"
        )
        gold = "" if row["gold"] is None else f"gold is {row['gold']!r:.80}, and "
        yield f"  {row['prompt']!r:.100}: {gold}{said}."


def _student(run: Run) -> Iterator[str]:
    history = run.history
    trainings = [round.trained for round in history.rounds if round.trained.n_examples]
    if trainings and (last := trainings[-1]).n_too_long:
        yield f"{last.n_too_long:,} of {last.n_examples:,} examples exceed student.context_length: they were left out."
    yield from {f"In training, {trained.note}." for trained in trainings if trained.note}
    if (best := certificate.served(history)) and best.scored.n_cut_off:
        scored = best.scored
        if scored.n_cut_off / scored.n_eval >= 0.25 * scored.n_wrong / best.look.n_holdout > 0 and trainings:
            yield (
                f"{scored.n_cut_off:,} of the student's {scored.n_eval:,} replies at the last look were cut off, and "
                "count as wrong. The limit is a cause of the error: raise student.max_new_tokens, under a new name."
            )
    if n_faults := int(history.total("n_faults")):
        yield f"The verifier timed out or failed on {n_faults:,} prompts. They count as wrong, and were not bought."
