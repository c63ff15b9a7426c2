"""How often a schedule certifies a model or a share that is worse than epsilon, and what it buys for a sound one."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from autotune.method import certificate, thresholds
from autotune.method.bounds import upper_bound
from benchmarks.common import ROOT, options, run, show

sys.path.insert(0, str(ROOT / "tests"))
import toy
from simulated import GrowingFile, fire, is_false

SEEDS, EPSILON, DELTA, N_ROWS = range(200), 0.1, 0.2, 500
DRIFTING = [0.111, 0.091] * 15  # the error on each firing's new rows; on the whole file it stays at 10.1% or more
CASES = {  # the errors, and the traces that each firing may buy
    "one model; the new rows are harder and easier in turn": (DRIFTING, 0),
    "a new model at each firing": (DRIFTING, 32),
    "a sound model, until the second firing makes it just too bad": ([0.05, 0.152] + [0.101] * 28, 0),
}
SHARE_CASES = {  # the confidence, the errors, the traces that each firing may buy, and how much validation flatters
    "useless, 10.1% error": ("useless", [0.101] * 10, 32, 1),
    "useless, 10.1% error, validation flatters": ("useless", [0.101] * 10, 32, 3),
    "useless, one model, harder and easier rows in turn, validation flatters": ("useless", DRIFTING[:10], 0, 3),
    "good, 20% error": ("good", [0.2] * 10, 32, 1),
    "good, 20% error, validation flatters": ("good", [0.2] * 10, 32, 3),
    "good, one model, ever harder rows from 10.1%": ("good", [0.101 + 0.02 * i for i in range(10)], 0, 1),
    "two levels, the better at 10.1%, validation flatters": ("two levels", [0.202] * 10, 32, 3),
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


def share_life(
    seed: int, confidence: str, errors: list[float], n_traces: int, flattery: int
) -> tuple[bool, bool, float]:
    """Whether the policy ever certifies falsely, in either way; whether tuning would; and the share at the end."""
    ours = tuned = False
    for history, file in fire(seed, errors, n_traces, N_ROWS, confidence, flattery, epsilon=EPSILON, delta=DELTA):
        ours |= is_false(history, file)
        tuned = tuned or is_tuned_falsely(file, history.certificates[-1].look.members[-1])
    share = thresholds.certified_share(history)
    return ours, tuned, share.share if share else 0.0


def is_tuned_falsely(file: GrowingFile, model: int) -> bool:
    """Take the widest threshold whose bound on the certificate prompts, at the whole of delta, meets epsilon."""
    cuts = zip(*(column[::-10] for column in thresholds.curve(*file.scores(model, "certificate"))), strict=True)
    widest = next((cut for cut, n, n_wrong in cuts if upper_bound(n_wrong, n, DELTA) <= EPSILON), None)
    return widest is not None and file.error_above(widest) > EPSILON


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
    arguments = options(["false", "share", "year"])
    if "false" in arguments.only:
        rows = []
        for name, case in CASES.items():
            ours, renewed = zip(*(is_ever_false(seed, *case) for seed in SEEDS), strict=True)
            rows.append((name, sum(ours), sum(renewed)))
        show(f"Seeds of {len(SEEDS)} that are ever falsely certified", ["case", "policy", "fresh δ"], rows)
    if "share" in arguments.only:
        lives = []
        for name, share_case in SHARE_CASES.items():
            false, tuned, shares = zip(*(share_life(seed, *share_case) for seed in SEEDS), strict=True)
            lives.append((name, sum(false), sum(tuned), sum(map(bool, shares)), f"{statistics.median(shares):.0%}"))
        header = ["confidence and case", "policy", "tuned threshold", "end with a share", "median share"]
        show(f"Seeds of {len(SEEDS)} that ever have a false certificate of either kind", header, lives)
    if "year" in arguments.only:
        header = ["seed", "error at first", "at last", "traces bought", "nights certified"]
        show("365 firings", header, map(a_year, range(3)))


if __name__ == "__main__":
    main()
