"""The exception tree. The command line maps it onto exit statuses."""

import warnings
from collections.abc import Sequence
from typing import Any


class AutoTuneError(Exception):
    """A fault, with a message written for the user. Exit status 1."""


class InputError(AutoTuneError):
    """A config, file or argument that cannot be used. Exit status 2."""


class SourceError(AutoTuneError):
    """A teacher or reference that cannot go on. What it delivered is in the trace store."""


class HiddenReasoningError(SourceError):
    """A teacher that sends bare answers, and bills for the reasoning behind them."""

    replies: Sequence[Any] = ()  # of the wave that showed it


class RecordError(AutoTuneError):
    """A run folder that is damaged, or was written by a later version."""


class RunWarning(UserWarning):
    """Something that the user should know while a run is still going on."""


def warn(text: str) -> None:
    warnings.warn(text, RunWarning, stacklevel=2)
