"""The exception tree. The command line maps it onto exit statuses."""


class AutoTuneError(Exception):
    """A fault, with a message written for the user. Exit status 1."""


class InputError(AutoTuneError):
    """A config, file or argument that cannot be used. Exit status 2."""


class SourceError(AutoTuneError):
    """A teacher or reference that cannot go on. What it delivered is in the trace store."""


class RecordError(AutoTuneError):
    """A run folder that is damaged, or was written by a later version."""


class RunWarning(UserWarning):
    """Something that the user should know while a run is still going on."""
