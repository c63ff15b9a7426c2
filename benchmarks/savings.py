"""Traces to a certified error: the default method against the better of two baselines."""

from collections.abc import Callable
from pathlib import Path

from autotune.cli import plots
from autotune.cli.output import percent
from autotune.flows.compare import by_method
from benchmarks.common import IMAGES, Settings, automaton, babi, in_parallel, median, options, run, show, spread

METHODS = ("counterexample", "uniform", "filter-once")


def addition(method: str, epsilon: float, seed: int) -> Settings:
    problem = {"problem": {"name": "addition"}, "student": {"kind": "transformer"}}
    return {
        "name": f"addition-{method}-{epsilon}-{seed}",
        "method": method,
        "epsilon": epsilon,
        "seed": seed,
        **problem,
    }


def capped(config: Settings, traces: int) -> Settings:
    return config | {"name": f"{config['name']}-at{traces}", "budget": {"traces": traces}}


# Each row: its seeds, and its config for a method and a seed. The defaults were fixed on other seeds.
ROWS: dict[str, tuple[range, Callable[[str, int, Path], Settings]]] = {
    "automaton-1": (range(10, 15), lambda m, seed, _: automaton(m, 0.01, seed)),
    "automaton-0.1": (range(10, 15), lambda m, seed, _: automaton(m, 0.001, seed)),
    "flat": (range(10, 15), lambda m, seed, _: automaton(m, 0.01, seed, zipf=0.0)),
    "mostly-wrong": (range(10, 15), lambda m, seed, _: capped(automaton(m, 0.01, seed, zipf=0.0, states=100), 300)),
    "mislabelled": (range(10, 15), lambda m, seed, _: automaton(m, 0.1, seed, mislabelled=0.05)),
    "mislabelled-1": (range(10, 15), lambda m, seed, _: capped(automaton(m, 0.01, seed, mislabelled=0.05), 1000)),
    "addition-1": (range(10, 13), lambda m, seed, _: addition(m, 0.01, seed)),
    "addition-0.2": (range(10, 13), lambda m, seed, _: addition(m, 0.002, seed)),
    "babi": (range(10, 11), lambda m, seed, data: babi(data, f"babi-{m}-{seed}", method=m, epsilon=0.1, seed=seed)),
}


def main() -> None:
    arguments = options(ROWS)
    for name in arguments.only:
        seeds, config_of = ROWS[name]
        results = in_parallel(
            run, [config_of(m, seed, arguments.data) for seed in seeds for m in METHODS], arguments.jobs
        )
        groups = by_method(results)
        rows = [
            (
                m,
                f"{sum(r.certified for r in runs)}/{len(runs)}",
                percent(median(runs, "error")),
                *(spread(runs, f) for f in ("n_cot", "n_student", "seconds")),
            )
            for m, runs in groups.items()
        ]
        saving = min(median(groups[m], "n_cot") for m in METHODS[1:]) / median(groups[METHODS[0]], "n_cot")
        verdict = f"{saving:.1f} times fewer traces" if all(r.certified for r in results) else "not all were certified"
        show(f"{name}: {verdict}", ["method", "certified", "error", "traces", "screening rollouts", "seconds"], rows)
        plots.save(plots.comparison(results), IMAGES / f"savings-{name}.png")


if __name__ == "__main__":
    main()
