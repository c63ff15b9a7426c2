"""How a run reports on itself: to the terminal, to Prefect and to MLflow."""

from datetime import datetime
from typing import NamedTuple

from autotune.errors import warn
from autotune.storage.run import Run


class TaskCall(NamedTuple):
    task_key: str
    name: str
    started: datetime
    ended: datetime
    has_failed: bool


class Watcher:
    """Told how a run is getting on. This one passes on warnings, and ignores the rest."""

    def flow_began(self) -> None:
        """Some steps may have been done before, while Prefect's server was starting."""

    def ran_untracked(self, call: TaskCall) -> None:
        """A task was called as a plain function."""

    def began(self, run: Run, step: str) -> None: ...

    def advanced(self, done: int, total: int) -> None: ...

    def finished(self, run: Run) -> None:
        """A step has been added to the run's journal."""

    def ended(self, run: Run, error: BaseException | None) -> None:
        """The flow is about to return, or to raise this."""

    def warned(self, text: str) -> None:
        """Something that the user should know now, and not only at the end."""
        warn(text)
