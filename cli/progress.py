"""A line for each round as it ends, and on a terminal a bar for the step in hand."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from autotune.cli.output import working
from autotune.method.records import Plan
from autotune.results.progress import line_of
from autotune.results.wording import duration, printable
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
        self.step = (
            f"{run.config.name}: {f'phase {plan.phase}, ' if isinstance(plan, Plan) and plan.quota else ''}{step}"
        )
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
        if line := line_of(run):
            self._say(f"{run.config.name}: {line}")

    def warned(self, text: str) -> None:
        self._say(text)

    def _say(self, text: str) -> None:
        self.console.print(printable(text))
        self.said_at = time.monotonic()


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
