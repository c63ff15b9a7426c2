"""Several methods and seeds on one config."""

import json
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from autotune.commands.launch import launch
from autotune.config import Config
from autotune.config.loading import ConfigSource, Overrides, load_config
from autotune.errors import InputError
from autotune.results.result import Result
from autotune.services.tracking import Tracking
from autotune.services.watcher import Watcher
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, runs_folder
from autotune.storage.spending import open_account

METHODS = ("uniform", "autotune", "counterexample")


def compare(
    config: ConfigSource,
    methods: Sequence[str] = METHODS,
    seeds: int = 1,
    overrides: Overrides = (),
    *,
    equal_traces: int | None = None,
    watcher: Watcher | None = None,
    track: bool = True,
) -> list[Result]:
    """Each run is named CONFIG-METHOD-SEED and resumes like any other. They get equal shares of the dollar budget.

    With `equal_traces`, each gets that many traces (or reference rollouts), and their errors are what is compared.
    """
    base, methods = load_config(config, overrides), list(dict.fromkeys(methods))
    if seeds < 1 or not methods:
        raise InputError("A comparison needs at least one method and one seed.")
    name, shared = base.name, [f"budget.account={json.dumps(base.account)}"]
    if equal_traces is not None:
        name, shared = f"{name}-at{equal_traces}", [*shared, f"budget.{base.source.budget_key}={equal_traces}"]
    configs = [
        load_config(base, [*shared, f"method={method}", f"seed={seed}", f"name={name}-{method}-{seed}"])
        for seed in range(base.seed, base.seed + seeds)
        for method in methods
    ]
    with home_of_config(config, base), Tracking() as tracking:
        runs = {own.name: Run(runs_folder() / own.name).refresh() for own in configs}
        results, wanting = dict[str, Result](), configs
        while wanting:  # what the runs that finish leave of their shares goes to the others, again in equal shares
            share = _equal_share(base, [runs[own.name] for own in wanting])
            for own in wanting:
                results[own.name] = launch(runs[own.name], own, tracking if track else None, watcher, usd_share=share)
                vars(runs[own.name].components).pop("student", None)  # its memory is needed for the next
            short = [own for own in wanting if share is not None and results[own.name].stop_reason == "budget"]
            wanting = short if len(short) < len(wanting) else []
    return list(results.values())


def _equal_share(config: Config, runs: Sequence[Run]) -> float | None:
    """The highest level to which the budget can bring each of these runs' spending. Some may be above it already."""
    if config.budget.usd is None:
        return None
    account = open_account(config)
    spent = sorted(account.spent_by(run.history.configured.run_id) if run.history.records else 0.0 for run in runs)
    left = config.budget.usd - account.spent
    return min((left + sum(spent[:n])) / n for n in range(1, len(spent) + 1))


class MedianAndRange(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> MedianAndRange:
        return cls(statistics.median(values), min(values), max(values))


def by_method(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {method: [r for r in results if r.method == method] for method in dict.fromkeys(r.method for r in results)}
