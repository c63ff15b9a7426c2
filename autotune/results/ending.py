"""What really kept a run from its target, and the one thing to do next.

The stop reason says only which limit was met last. A budget may have gone on replies that were all cut off, or have
bought a flawless model that too few prompts can certify. So the causes are looked for in order, the most basic first.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import polars as pl

from autotune.method import certificate
from autotune.method.bounds import upper_bound
from autotune.method.forecast import Forecast
from autotune.method.history import Certificate
from autotune.results.replies import last_rejected, with_gold
from autotune.results.wording import percent
from autotune.storage.run import Run
from autotune.types import Prompt
from autotune.verifiers import build_verifier, fitting_kind
from autotune.verifiers.grader import Grader

Limit = Literal["budget", "certificate size", "cut-off replies", "verifier", "teacher", "student", "prompts"]
_SAMPLE = 200  # rejected replies that another verifier is tried on


class Ending(NamedTuple):
    limit: Limit
    cause: str
    next_step: str


def ending_of(run: Run, expected: Forecast | None) -> Ending | None:
    """None for a run that is certified, or has not stopped."""
    history = run.history
    if not history.stop or history.stop.reason == "certified" or not (best := certificate.served(history)):
        return None
    causes: tuple[Callable[[Run, Certificate], Ending | None], ...] = (_too_few_to_certify, _failing_source, _unjudged)
    return next(filter(None, (cause(run, best) for cause in causes)), None) or _by_stop_reason(run, expected)


def _too_few_to_certify(run: Run, best: Certificate) -> Ending | None:
    look, n_wrong, config = best.look, best.scored.n_wrong, run.config
    error, is_hopeless = n_wrong / look.n_holdout, certificate.target(run.history) > config.epsilon
    is_small = run.history.stop and run.history.stop.reason == "certificate_too_small"
    if not (is_small or error <= config.epsilon / 2 or (is_hopeless and error < config.epsilon)):
        return None
    level, n = certificate.look_delta(config.delta, certificate.next_share(run.history)), look.n_holdout + 1
    while upper_bound(math.ceil(min(error, config.epsilon / 2) * n), n, level) > config.epsilon:
        n = math.ceil(n * 1.05)
    if config.prompts and config.prompts.holdout and not config.split.certificate:
        more = f"Bring the holdout to {n:,} prompts"
    elif config.split.certificate:
        more = f"Start a run with a new name and split.certificate = {n}"
    else:
        more = f"Bring the file to about {math.ceil(n * run.history.edition.n_prompts / look.n_holdout):,} prompts"
    cause = f"{look.n_holdout:,} held-out prompts are too few to certify {percent(config.epsilon)} for this model."
    return Ending("certificate size", cause, f"{more}, or set epsilon = {math.ceil(best.bound * 1000) / 1000:g}.")


def _failing_source(run: Run, best: Certificate) -> Ending | None:
    """Most of the prompts that were asked for got no trace."""
    history, source = run.history, run.config.source
    recent = history.rounds[history.changed_at :]
    n_kept, n_asked = (sum(getattr(round.queried, name) for round in recent) for name in ("n_kept", "n_asked"))
    is_failing = bool(history.stop and history.stop.reason == "source_failing")
    if not is_failing and (source.role != "teacher" or 2 * n_kept >= n_asked):
        return None
    trace_set, role = run.trace_set, source.role
    rejected = last_rejected(run, trace_set.tries.keys() - trace_set.bought.keys())
    if not is_failing and len(rejected) <= n_kept:  # the budget ran out before the others were answered
        return None
    outcome, count = rejected["outcome"].value_counts().sort("count", "outcome").row(-1) if len(rejected) else ("", 0)
    share = f"{count:,} of the {len(rejected):,} prompts that got no trace"
    replace = f"Give [{role}] another model, and run again: the run keeps what it has."
    if outcome == "cut_off":
        key = "student.max_new_tokens, under a new name" if source.is_the_student else f"{role}.max_tokens"
        return Ending("cut-off replies", f"The {role} ran out of tokens on {share}.", f"Raise {key}, and run again.")
    if outcome == "rejected":
        cause = f"The server turned away {share}."
        return Ending("teacher", cause, f"If that was for their length, lower {role}.max_tokens, and run again.")
    if outcome in ("wrong", "no_answer") and (kind := _better_verifier(run, rejected)):
        cause = f"The {run.config.verifier.kind} verifier rejects replies that the {kind} verifier accepts."
        return Ending("verifier", cause, f'Set verifier.kind = "{kind}", under a new name: the replies are reused.')
    if outcome == "no_answer":
        cause = f"The verifier finds no answer in the {role}'s reply to {share}."
        return Ending("verifier", cause, f'Ask for a last line "Answer: X" in {role}.template, and run again.')
    if outcome == "wrong":
        cause = f"The {role} disagrees with the gold answer on {share}."
        return Ending("teacher", cause, f"Compare the two in the examples; if gold is right, use a stronger {role}.")
    return Ending("teacher", f"The {role}'s reply was {outcome or 'missing'} on {share}.", replace)


def _better_verifier(run: Run, rejected: pl.DataFrame) -> str | None:
    rows = [row for row in with_gold(run, rejected.tail(_SAMPLE)) if row["gold"]]
    if not rows or run.config.verifier.runs_outside_code:
        return None
    kind = fitting_kind([row["gold"] for row in rows])
    if kind == (run.config.verifier.kind or "exact"):
        return None
    kind_to_try = "number" if kind == "math" else kind  # which needs no process of its own
    grader = Grader(build_verifier(run.config.with_verifier(kind_to_try).verifier, run.config.folder))
    prompts = [Prompt(row["key"], row["key"], "", row["gold"]) for row in rows]
    return kind if 2 * grader.of_replies(prompts, [row["text"] for row in rows]).count("correct") > len(rows) else None


def _unjudged(run: Run, best: Certificate) -> Ending | None:
    """Most of the student's failures are replies that never got a verdict."""
    scored, n = best.scored, best.look.n_holdout
    if scored.n_wrong and 2 * scored.n_faults >= scored.n_wrong:
        cause = f"The verifier gave no verdict on {scored.n_faults:,} held-out prompts, which count as wrong."
        return Ending("verifier", cause, "Raise verifier.timeout, and start a run with a new name.")
    is_trained = any(round.trained.n_examples for round in run.history.rounds)
    if is_trained and scored.n_cut_off and 2 * scored.n_cut_off * n >= scored.n_wrong * scored.n_eval:
        cause = f"{scored.n_cut_off:,} of the student's {scored.n_eval:,} replies were cut off, and count as wrong."
        return Ending("cut-off replies", cause, "Raise student.max_new_tokens, under a new name: traces are reused.")
    return None


def _by_stop_reason(run: Run, expected: Forecast | None) -> Ending:
    history, config = run.history, run.config
    assert history.stop
    reason, larger = history.stop.reason, "Try a larger student, under a new name: the traces are reused."
    if reason == "weak_learner_failed":
        cause = "The models of two phases in a row did not learn their prompts well enough to vote."
        return Ending("student", cause, "Raise weak_size, under a new name: the traces are reused.")
    if reason == "plateau" or (expected and not expected.is_in_reach):
        return Ending("student", "More traces have stopped lowering its error enough to get there.", larger)
    if reason == "pool_exhausted":
        return Ending("prompts", "The pool has no more prompts worth a trace.", "Add prompts, and run again.")
    if reason == "phases_done":
        where = "and run again" if run.components.curriculum.can_tighten else "under a new name"
        return Ending("budget", "It ran all its phases.", f"Raise phases, {where}.")
    source = config.source
    key, spent = (source.budget_key, history.total(source.count)) if history.allowance() == 0 else ("usd", None)
    enough = f" to about {spent + expected.traces_most:,.0f}" if spent and expected and expected.traces_most else ""
    return Ending("budget", f"budget.{key} is spent.", f"Raise it{enough}, and run again.")
