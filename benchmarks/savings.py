"""Traces to a certified error: the default method against the better of two baselines."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune.cli import plots
from autotune.cli.output import percent
from autotune.flows.compare import by_method
from autotune.storage.result import Result
from autotune.storage.run import Run
from benchmarks.common import (
    IMAGES,
    Settings,
    addition,
    automaton,
    babi,
    in_parallel,
    median,
    options,
    show,
    spread,
    tighten,
)

OURS = "counterexample"


class Row(NamedTuple):
    seeds: range  # the defaults were fixed on others
    epsilons: Sequence[float]  # one run is taken through these in turn
    config: Callable[[str, float, int], Settings]  # from a method, the first epsilon and a seed


def capped(traces: int, *arguments: object, **problem: float) -> Settings:
    config = automaton(*arguments, **problem)
    return config | {"name": f"{config['name']}-at{traces}", "budget": {"traces": traces}}


def pretrained(data: Path, method: str, epsilon: float, seed: int) -> Settings:
    split = {"validation": 500, "certificate": 800}  # the default for 5%: a file's split cannot grow later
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
        "addition": Row(range(10, 13), [0.01, 0.002], addition),
        "babi": Row(range(10, 11), [0.1, 0.07], partial(pretrained, data)),
    }


def measure(row: Row, jobs: int) -> list[list[Result]]:
    """For each run, its result at each epsilon."""

    def runs(*methods: str) -> list[list[Result]]:
        configs = [row.config(method, row.epsilons[0], seed) for method in methods for seed in row.seeds]
        return in_parallel(partial(tighten, epsilons=row.epsilons), configs, jobs)

    found = runs(OURS, "uniform")
    # With nothing solved at the start there is nothing to filter out, and `filter-once` would repeat `uniform`.
    solves_any = any(Run.open(run[0].path).history.rounds[0].measured.error < 1 for run in found)
    return found + runs("filter-once") if solves_any else found


def report(name: str, results: Sequence[Result]) -> None:
    groups, costs = by_method(results), ("n_cot", "n_solved", "n_student", "seconds")
    lines = [
        (
            method,
            f"{sum(run.certified for run in runs)}/{len(runs)}",
            percent(median(runs, "error")),
            *(spread(runs, cost) for cost in costs),
        )
        for method, runs in groups.items()
    ]
    saving = min(median(runs, "n_cot") for method, runs in groups.items() if method != OURS)
    saving /= median(groups[OURS], "n_cot")
    verdict = f"{saving:.1f} times fewer traces" if all(r.certified for r in results) else "not all were certified"
    header = ["method", "certified", "error", "traces", "own traces", "screening rollouts", "seconds"]
    show(f"{name} at {percent(results[0].epsilon)}: {verdict}", header, lines)


def main() -> None:
    arguments = options(rows(Path()))
    for name in arguments.only:
        by_epsilon = list(zip(*measure(rows(arguments.data)[name], arguments.jobs), strict=True))
        for results in by_epsilon:
            report(name, results)
        plots.save(plots.comparison(by_epsilon[-1]), IMAGES / f"savings-{name}.png")


if __name__ == "__main__":
    main()
