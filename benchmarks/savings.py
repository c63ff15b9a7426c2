"""Traces to a certified error: the default method against the better of two baselines."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune.commands import plots
from autotune.results.result import Result
from autotune.results.wording import percent
from autotune.storage.run import Run
from benchmarks.common import (
    IMAGES,
    Settings,
    addition,
    automaton,
    babi,
    in_parallel,
    median,
    median_and_range,
    options,
    show,
    tighten,
)
from benchmarks.variants import varied

OURS = "counterexample"


class Row(NamedTuple):
    seeds: range  # the defaults were fixed on others
    epsilons: Sequence[float]  # one run is taken through these in turn
    config: Callable[[str, float, int], Settings]  # from a method, the first epsilon and a seed
    favours: Sequence[str] = ()  # variants that may suit `uniform` better than the defaults do


def capped(traces: int, *arguments: object, **problem: float) -> Settings:
    config = automaton(*arguments, **problem)
    return config | {"name": f"{config['name']}-at{traces}", "budget": {"traces": traces}}


def babi_with_retries(data: Path, method: str, epsilon: float, seed: int) -> Settings:
    split = {"validation": 500, "certificate": 800}  # so that the runs can be tightened as far as 5%
    return babi(data, f"babi-{method}-{seed}", method=method, epsilon=epsilon, seed=seed, split=split)


def rows(data: Path) -> dict[str, Row]:
    five = range(10, 15)
    return {
        "automaton-1": Row(five, [0.01], automaton),
        "automaton-0.1": Row(five, [0.001], automaton),
        "flat": Row(five, [0.01], partial(automaton, zipf=0.0)),
        "mostly-wrong": Row(five, [0.01], partial(capped, 300, zipf=0.0, states=100)),
        "mislabelled": Row(five, [0.1], partial(automaton, mislabelled=0.05)),
        "mislabelled-1": Row(five, [0.01], partial(capped, 1000, mislabelled=0.05)),
        "addition": Row(range(10, 13), [0.01, 0.002], addition, ["gentle recipe"]),
        "babi-retries": Row(range(10, 11), [0.1], partial(babi_with_retries, data)),
    }


def measure(row: Row, jobs: int) -> dict[str, list[list[Result]]]:
    """For each contender and seed, the result at each epsilon."""

    def runs(method: str, variant: str = "") -> list[list[Result]]:
        configs = [varied(row.config(method, row.epsilons[0], seed), variant) for seed in row.seeds]
        return in_parallel(partial(tighten, epsilons=row.epsilons), configs, jobs)

    found = {method: runs(method) for method in (OURS, "uniform")}
    # With nothing solved at the start there is nothing to filter out, and `filter-once` would repeat `uniform`.
    if any(Run.open(run[0].path).history.rounds[0].measured.error < 1 for run in found["uniform"]):
        found["filter-once"] = runs("filter-once")
    return found | {f"uniform, {variant}": runs("uniform", variant) for variant in row.favours}


def report(name: str, groups: dict[str, list[Result]]) -> list[Result]:
    """Print one epsilon's table. Gives our results and the best baseline's."""
    lines = [
        (
            contender,
            f"{sum(run.certified for run in runs)}/{len(runs)}",
            percent(median(runs, "error")),
            *(median_and_range(runs, cost) for cost in ("n_cot", "n_solved", "n_student", "seconds")),
        )
        for contender, runs in groups.items()
    ]
    ours, *baselines = groups.values()
    best = min(baselines, key=partial(median, field="n_cot"))
    saving, results = median(best, "n_cot") / median(ours, "n_cot"), ours + best
    verdict = f"{saving:.1f} times fewer traces" if all(r.certified for r in results) else "not all were certified"
    header = ["method", "certified", "error", "traces", "own traces", "screening rollouts", "seconds"]
    show(f"{name} at {percent(ours[0].epsilon)}: {verdict}", header, lines)
    return results


def main() -> None:
    arguments = options(rows(Path()))
    for name in arguments.only:
        row = rows(arguments.data)[name]
        found = measure(row, arguments.jobs)
        for i in range(len(row.epsilons)):
            results = report(name, {contender: [run[i] for run in runs] for contender, runs in found.items()})
        plots.save(plots.comparison(results), IMAGES / f"savings-{name}.png")


if __name__ == "__main__":
    main()
