"""Learning from rollouts: what the default method spends, against `uniform`."""

from functools import partial
from pathlib import Path

import autotune
from autotune.results.result import Result
from autotune.results.wording import percent
from benchmarks.boosted import SEEDS, n_certified
from benchmarks.common import Settings, automaton, in_parallel, median, median_and_range, options, pretrained, run, show
from benchmarks.grading import grade

METHODS = ("counterexample", "uniform")
BUDGETS = {"counterexample": 666, "uniform": 2000}


def with_uncovered(method: str, seed: int, share: float) -> Settings:
    config = automaton(method, 0.01, seed, coverage=64)
    if not share:
        return config
    return config | {"name": f"{config['name']} uncovered", "reference": config["reference"] | {"uncovered": share}}


def on_the_automaton(jobs: int) -> None:
    rows = []
    for share in (0, 1 / 3):
        found = {m: in_parallel(run, [with_uncovered(m, seed, share) for seed in SEEDS], jobs) for m in METHODS}
        for method, runs in found.items():
            saving = median(found["uniform"], "n_comp") / median(runs, "n_comp")
            costs = median_and_range(runs, "n_comp"), f"{saving:.1f}"
            rows.append((percent(share), method, *costs, percent(median(runs, "error")), n_certified(runs)))
    show("Coverage 64, at 1%", ["uncovered", "method", "n_comp", "saving", "error", "certified"], rows)


def from_self(data: Path, method: str, seed: int) -> Settings:
    """As examples/babi-self.toml has it."""
    config = pretrained(data, "babi", f"self-{method}-{seed}", method=method, seed=seed, epsilon=0.15, teacher=None)
    student = config["student"] | {"template": "{prompt}\nAnswer in one word.", "max_new_tokens": 12}
    reference = {"kind": "self", "rollouts": 8}
    return config | {"student": student, "reference": reference, "budget": {"rollouts": BUDGETS[method]}}


def run_and_grade(config: Settings, data: Path) -> tuple[Result, float]:
    result = run(config)
    return result, grade(autotune.load(result.path).predictor, data / "babi" / "test.parquet").error


def on_babi(data: Path, jobs: int) -> None:
    configs = [from_self(data, method, seed) for seed in SEEDS[:2] for method in METHODS]
    found = in_parallel(partial(run_and_grade, data=data), configs, jobs)
    rows = [
        (config["seed"], config["method"], f"{result.n_comp:,}", percent(error), f"{result.seconds:.0f}")
        for config, (result, error) in zip(configs, found, strict=True)
    ]
    show("bAbI from `self`", ["seed", "method", "rollouts, with screening", "test error", "seconds"], rows)


def main() -> None:
    arguments = options(["automaton", "babi"])
    if "automaton" in arguments.only:
        on_the_automaton(arguments.jobs)
    if "babi" in arguments.only:
        on_babi(arguments.data, arguments.jobs)


if __name__ == "__main__":
    main()
