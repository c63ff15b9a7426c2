"""Where the paper's own algorithms beat `uniform`, which has the same student and the same certificate."""

from collections.abc import Sequence
from pathlib import Path

from autotune.results.result import Result
from autotune.results.wording import percent
from benchmarks.common import (
    Settings,
    addition,
    automaton,
    babi,
    in_parallel,
    median,
    median_and_range,
    options,
    run,
    show,
)

SEEDS = range(10, 15)  # the defaults were chosen on others
SETTINGS: dict[str, Settings] = {"carry_over": {"carry_over": True}}
CASES = {  # the cost, and for each row: the method, epsilon and coverage
    "carry-over": ("n_cot", [("autotune, carry_over", 0.01, 0)]),
    "tight": ("n_cot", [("autotune", 0.001, 0)]),
    "reference": ("n_comp", [("autotune, carry_over", 0.01, coverage) for coverage in (16, 64, 128)]),
}


def contender(label: str, epsilon: float, seed: int, coverage: int) -> Settings:
    """A label is a method, which may be followed by a comma and a key of `SETTINGS`."""
    method, _, key = label.partition(", ")
    config = automaton(method, epsilon, seed, coverage)
    return config | SETTINGS[key] | {"name": f"{config['name']} {key}"} if key else config


def n_certified(results: Sequence[Result]) -> str:
    return f"{sum(result.certified for result in results)}/{len(results)}"


def against_uniform(label: str, epsilon: float, coverage: int, cost: str, jobs: int) -> list[object]:
    ours, theirs = (
        in_parallel(run, [contender(each, epsilon, seed, coverage) for seed in SEEDS], jobs)
        for each in (label, "uniform")
    )
    return [
        label,
        percent(epsilon),
        coverage or "",
        median_and_range(ours, cost),
        median_and_range(theirs, cost),
        f"{median(theirs, cost) / median(ours, cost):.2f}",
        median_and_range(ours, "n_student"),
        f"{n_certified(ours)} and {n_certified(theirs)}",
    ]


def neural(data: Path) -> dict[str, Settings]:
    """Algorithm 1 with the automatic quota."""
    return {
        "addition": addition("autotune", 0.05, SEEDS[0]),
        "babi": babi(data, "babi-autotune", method="autotune", epsilon=0.2, carry_over=True, seed=SEEDS[0]),
    }


def show_one(name: str, result: Result) -> None:
    row = [result.stop_reason, percent(result.error_bound), len(result.phases), result.n_cot, result.n_student]
    header = ["stop", "bound", "phases", "traces", "screening rollouts", "seconds"]
    show(f"Algorithm 1 on {name}", header, [[*row, f"{result.seconds:.0f}"]])


def main() -> None:
    arguments = options([*CASES, *neural(Path())])
    for name in arguments.only:
        if name not in CASES:
            show_one(name, run(neural(arguments.data)[name]))
            continue
        cost, rows = CASES[name]
        header = ["method", "ε", "coverage", cost, "uniform's", "saving", "screening rollouts", "certified"]
        show(name, header, [against_uniform(*row, cost, arguments.jobs) for row in rows])


if __name__ == "__main__":
    main()
