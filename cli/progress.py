"""A line for each round as it ends, and on a terminal a bar for the step in hand."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from autotune.cli.output import working
from autotune.cli.summaries import sides
from autotune.method.records import Edition, Measured, Plan, Scored
from autotune.results.notes import prompt_notes
from autotune.results.wording import at_most, dollars, duration, percent, printable
from autotune.services.watcher import Watcher
from autotune.storage.run import Run


class Display(Watcher):
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[left]}"))
        self.bar = Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal)
        self.task = self.bar.add_task("starting", total=None, left="")
        self.step, self.began_at, self.said_at = "working", time.monotonic(), time.monotonic()

    def began(self, run: Run, step: str) -> None:
        plan, self.began_at = run.history.open_round.get(Plan), time.monotonic()
        self.step = f"{run.config.name}: {f'phase {plan.phase}, ' if isinstance(plan, Plan) else ''}{step}"
        self.bar.reset(self.task, description=self.step, total=1, left="")

    def advanced(self, done: int, total: int) -> None:
        now = time.monotonic()
        left = f"{done:,}/{total:,}" + (
            f", {duration((now - self.began_at) * (total - done) / done)} left" if done else ""
        )
        self.bar.update(self.task, completed=done, total=total, left=left)
        if not self.console.is_terminal and now - self.said_at > 30:
            self._say(f"{self.step}: {left}")

    def finished(self, run: Run) -> None:
        history, name = run.history, run.config.name
        match history.records[-1]:
            case Edition() as edition:
                self._say("\n".join([f"{name}: prompts: {sides(edition)}", *prompt_notes(edition)]))
            case Measured() as measured:
                count, unit = run.config.source.count, run.config.source.budget_key
                spent = f"{history.total(count):,} {unit}" + (
                    f", {dollars(usd)}" if (usd := history.total("usd")) else ""
                )
                phase = history.rounds[-1].plan.phase
                self._say(f"{name}: phase {phase}: error {percent(measured.error)}, {spent}{_time_left(run)}")
            case Scored() as scored:
                self._say(f"{name}: look {len(history.certificates)}: error at most {at_most(scored.error_bound)}")

    def warned(self, text: str) -> None:
        self._say(text)

    def _say(self, text: str) -> None:
        self.console.print(printable(text))
        self.said_at = time.monotonic()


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


@contextmanager
def display() -> Iterator[Display]:
    shown = Display()
    with working(), shown.bar:
        try:
            yield shown
        except KeyboardInterrupt:
            shown.console.print(
                "Interrupted. What was finished or bought is kept: the same command goes on from there."
            )
            raise
