"""A line for each step that is worth one, for the terminal and for Prefect's log."""

import math

from autotune.method.records import Calibrated, Edition, Measured, Scored, ThresholdScored
from autotune.method.thresholds import certified_share
from autotune.results.wording import at_most, dollars, duration, percent, sides
from autotune.storage.run import Run


def line_of(run: Run) -> str | None:
    """For the step that has just been added."""
    history = run.history
    match history.records[-1]:
        case Edition() as edition:
            return f"prompts: {sides(edition)}"
        case Measured() as measured:
            last, source = history.rounds[-1], run.config.source
            if not last.plan.quota and not last.trained.n_examples:
                when = "on the changed prompts" if last.plan.round else "before training"
                return f"{when}: error {percent(measured.error)}"
            what = f"phase {last.plan.phase}" if last.plan.quota else "with more training"
            usd = f", {dollars(spent)}" if (spent := history.total("usd")) else ""
            bought = f"{history.total(source.count):,} {source.budget_key}{usd}"
            return f"{what}: error {percent(measured.error)}, {bought}{_time_left(run)}"
        case Scored() as scored:
            return f"on the certificate prompts: error at most {at_most(scored.error_bound)}"
        case Calibrated(thresholds=()):
            return "on the validation prompts: no threshold of confidence is likely to meet the target"
        case ThresholdScored():
            if share := certified_share(history):
                return f"on the surest {percent(share.share)} of them: error at most {at_most(share.error_bound)}"
            return "on the certificate prompts: no threshold of confidence meets the target"
    return None


def _time_left(run: Run) -> str:
    """At the pace of the last round, and for as many more as k, or the fall in error so far, suggests."""
    rounds = run.history.rounds_on_edition
    last, earlier = rounds[-1], rounds[len(rounds) // 2]
    if k := getattr(run.components.curriculum, "k", None):
        n_left = k - 1 - len(last.plan.voters)
    elif last.plan.max_passing_error and 0 < last.plan.max_passing_error < last.measured.error < earlier.measured.error:
        fall = math.log(earlier.measured.error / last.measured.error) / (last.plan.round - earlier.plan.round)
        n_left = math.ceil(math.log(last.measured.error / last.plan.max_passing_error) / fall)
    else:
        return ""
    seconds = n_left * sum(step.seconds for step in run.journal.steps[-5:])
    return f", about {duration(seconds)} left" if seconds >= 5 else ""
