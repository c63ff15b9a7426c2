"""Several methods and seeds on one config."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from autotune.config import Config
from autotune.config_file import ConfigSource, load_config
from autotune.errors import InputError
from autotune.flows.launch import launch
from autotune.flows.services import Services
from autotune.storage.result import Result, result_of
from autotune.storage.run import Run, runs_folder
from autotune.tasks.job import Watcher

METHODS = ("uniform", "autotune", "counterexample")


def compare(
    config: ConfigSource,
    methods: Sequence[str] = METHODS,
    seeds: int = 1,
    overrides: Sequence[str] = (),
    *,
    equal_traces: int | None = None,
    watcher: Watcher | None = None,
    track: bool = True,
) -> list[Result]:
    """Each run is named CONFIG-METHOD-SEED and resumes like any other. They share the config's dollar budget.

    With `equal_traces`, each gets that many traces (or reference rollouts), and their errors are what is compared.
    """
    base, methods = load_config(config, overrides), list(dict.fromkeys(methods))
    if seeds < 1 or not methods:
        raise InputError("A comparison needs at least one method and one seed.")
    if equal_traces is not None:
        base = load_config(base, [f"budget.{'rollouts' if base.reference else 'traces'}={equal_traces}"])
        base = base.model_copy(update={"name": f"{base.name}-at{equal_traces}"})
    configs = [
        load_config(base, [f"method={method}", f"seed={seed}", f"name={base.name}-{method}-{seed}"])
        for seed in range(base.seed, base.seed + seeds)
        for method in methods
    ]
    runs = [Run(runs_folder() / own.name) for own in configs]
    results = []
    with Services() as services:
        for run, own in zip(runs, configs, strict=True):
            results.append(launch(run, _within_budget(own, run, runs), services if track else None, watcher))
            vars(run.parts).pop("student", None)  # its memory is needed for the next
    return results


def _within_budget(config: Config, run: Run, runs: Sequence[Run]) -> Config:
    """A run may spend what the others have left."""
    if config.budget.usd is None:
        return config
    others = [result_of(other) for other in runs if other is not run and other.refresh().history.records]
    left = max(0.0, config.budget.usd - sum(other.usd for other in others))
    return config.model_copy(update={"budget": config.budget.model_copy(update={"usd": left})})


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


def by_method(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {method: [r for r in results if r.method == method] for method in dict.fromkeys(r.method for r in results)}
