"""How often a schedule ever certifies a model that is worse than epsilon, and what it buys for a sound one."""

import os
import sys
import tempfile
from pathlib import Path

from autotune.method import certificate
from autotune.method.bounds import upper_bound
from benchmarks.common import ROOT, options, run, show

sys.path.insert(0, str(ROOT / "tests"))
import toy
from simulated import fire

SEEDS, EPSILON, DELTA, N_ROWS = range(200), 0.1, 0.2, 500
DRIFTING = [0.111, 0.091] * 15  # the error on each firing's new rows; on the whole file it stays at 10.1% or more
CASES = {  # the errors, and the traces that each firing may buy
    "one model; the new rows are harder and easier in turn": (DRIFTING, 0),
    "a new model at each firing": (DRIFTING, 32),
    "a sound model, until the second firing makes it just too bad": ([0.05, 0.152] + [0.101] * 28, 0),
}


def is_ever_false(seed: int, errors: list[float], n_traces: int) -> tuple[bool, bool]:
    """Under the policy; and under a fresh delta for each firing's new rows, with the same models."""
    ours = renewed = False
    for history, file in fire(seed, errors, n_traces, N_ROWS, epsilon=EPSILON, delta=DELTA):
        n_wrong = file.failed(history.rounds[-1].trained.model, "certificate")[-N_ROWS:].sum() if history.rounds else 0
        if file.error > EPSILON:
            ours |= certificate.is_certified(history)
            renewed |= upper_bound(n_wrong, N_ROWS, certificate.look_delta(DELTA, 1)) <= EPSILON
    return ours, renewed


def a_year(seed: int) -> tuple[int, str, str, int, int]:
    """Real runs: three rows a night are added to 3,000, after a student has been certified at 5%."""
    with tempfile.TemporaryDirectory() as folder:
        rows, path = toy.rows(3000 + 3 * 365, start=10_000 * seed), Path(folder, "prompts.jsonl")
        config, os.environ["AUTOTUNE_HOME"] = toy.config(path, seed=seed), folder
        results = [run(config | {"prompts": {"path": toy.write(path, rows[: 3000 + 3 * n])}}) for n in range(366)]
    first, last = results[0], results[-1]
    n_certified = sum(result.certified for result in results[1:])
    return seed, f"{first.error:.1%}", f"{last.error:.1%}", last.n_cot - first.n_cot, n_certified


def main() -> None:
    arguments = options(["false", "year"])
    if "false" in arguments.only:
        rows = []
        for name, case in CASES.items():
            ours, renewed = zip(*(is_ever_false(seed, *case) for seed in SEEDS), strict=True)
            rows.append((name, sum(ours), sum(renewed)))
        show(f"Seeds of {len(SEEDS)} that are ever falsely certified", ["case", "policy", "fresh δ"], rows)
    if "year" in arguments.only:
        header = ["seed", "error at first", "at last", "traces bought", "nights certified"]
        show("365 firings", header, map(a_year, range(3)))


if __name__ == "__main__":
    main()
