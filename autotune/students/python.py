"""The user's own class as a student. docs/extending.md lists the methods that it needs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.config.user_code import load_object
from autotune.errors import AutoTuneError, InputError
from autotune.types import Evidence, Floats, Input, Rollouts, Seeds, TrainingResult, TrainingRun


@contextmanager
def _no_exit() -> Iterator[None]:
    """It would end the command with no result, and perhaps with the status of a success."""
    try:
        yield
    except SystemExit as error:
        raise AutoTuneError(f"The student's code called sys.exit({error.code!r}). Mend it, and run again.") from error


@dataclass(frozen=True)
class PythonModel:
    get_instance: Callable[[], Any]  # called at each use: only a few models stay in memory
    evidence: Evidence | None

    @_no_exit()
    def greedy(self, inputs: Sequence[Input]) -> Rollouts:
        return _rollouts(self.get_instance().generate(list(inputs)), len(inputs))

    @_no_exit()
    def sample(self, inputs: Sequence[Input], seeds: Seeds, avoid: Sequence[Sequence[str]] = ()) -> Rollouts:
        repeated = [prompt for prompt in inputs for _ in range(seeds.shape[1])]
        if self.evidence is None:  # it is deterministic: each text has probability 1
            return self.greedy(repeated)._replace(log_probs=np.zeros(seeds.size))
        return _rollouts(self.get_instance().sample(repeated, seeds.ravel().tolist()), seeds.size)

    @_no_exit()
    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        return np.array(self.get_instance().log_probs(list(inputs), list(traces)))


def _rollouts(texts: Any, expected: int) -> Rollouts:
    if not isinstance(texts, list) or len(texts) != expected or not all(isinstance(text, str) for text in texts):
        raise AutoTuneError(f"The student must return a list of {expected} strings, and returned {texts!r:.200}.")
    return Rollouts(texts, cut_off=np.zeros(expected, bool))


class PythonStudent:
    def __init__(self, spec: str, folder: Path) -> None:
        self.cls = load_object(spec, folder)
        missing = [name for name in ("generate", "train", "save", "load") if not hasattr(self.cls, name)]
        if missing:
            raise InputError(f"{spec} cannot be a student: add the methods {', '.join(missing)} (docs/extending.md).")
        self.shard_size: int = getattr(self.cls, "shard_size", 256)
        self.first_quota: int = getattr(self.cls, "first_quota", 32)
        self.retries: int = getattr(self.cls, "retries", 0) if hasattr(self.cls, "sample") else 0
        if not isinstance(self.retries, int) or self.retries < 0:
            raise InputError(f"{spec}.retries must be a whole number of samples, and is {self.retries!r}.")
        models_in_memory = getattr(self.cls, "models_in_memory", 4)
        self._cached_instance = lru_cache(maxsize=models_in_memory)(self._new_instance)

    def load(self, folder: Path | None) -> PythonModel:
        return PythonModel(partial(self._cached_instance, folder), "samples" if hasattr(self.cls, "sample") else None)

    @_no_exit()
    def train(self, training_run: TrainingRun, folder: Path) -> TrainingResult:
        instance = self._new_instance(training_run.start)
        instance.train(list(training_run.examples), training_run.seed % 2**32)
        instance.save(folder)
        return TrainingResult()

    def _new_instance(self, folder: Path | None) -> Any:
        instance = self.cls() if isinstance(self.cls, type) else copy.deepcopy(self.cls)  # of the untrained student
        if folder:
            instance.load(folder)
        return instance
