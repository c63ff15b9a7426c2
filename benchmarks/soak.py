"""Kill runs at seeded random moments until they finish, and compare each with one that was left alone."""

import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import ROOT, Settings, in_parallel, options, run, show

sys.path.insert(0, str(ROOT / "tests"))
from helpers import automaton, n_steps, substance, untracked_process

from autotune.storage.run import Run, runs_folder

CASES = [  # each with its number of kills
    (automaton(name="counterexample", epsilon=0.005), 15),
    (automaton(name="uniform", method="uniform", epsilon=0.01), 15),
    (automaton(name="filter-once", method="filter-once", epsilon=0.01), 10),
    (automaton(name="autotune", method="autotune", epsilon=0.1), 15),
    (automaton(name="autotune.RL", method="autotune", epsilon=0.1, reference={"kind": "builtin"}), 15),
    (automaton(name="stochastic", method="autotune-stochastic", epsilon=0.3, problem={"slip": 0.005}), 20),
    (
        {
            "name": "transformer",
            "epsilon": 0.1,
            "phases": 2,
            "problem": {"name": "addition"},
            "student": {"kind": "transformer"},
        },
        10,
    ),
]


def soak(config: Settings) -> tuple[str, int, bool]:
    """Kills are spread over the run's steps. Each comes a random part of the next step's length after one ends."""
    n_kills, rng, folder = config.pop("kills"), random.Random(config["name"]), runs_folder() / config["name"]
    calm = Run.open(run(config | {"name": f"{config['name']} undisturbed"}).path)
    steps, killed = calm.journal.steps, 0
    for goal in sorted(rng.choices(range(1, len(steps) - 3), k=n_kills)):
        process, goal = untracked_process(config), max(goal, n_steps(folder))
        while process.poll() is None and (n_steps(folder) < goal or not is_held(folder, process.pid)):
            time.sleep(0.002)
        time.sleep(rng.random() * steps[min(goal, len(steps) - 1)].seconds)
        process.kill()
        killed += process.wait() == -9 and n_steps(folder) < len(steps)
    return config["name"], killed, substance(run(config).path) == substance(calm.path)


def is_held(folder: Path, pid: int) -> bool:
    """Whether the process has got as far as the run. Taking the lock to find out would turn the run away."""
    with suppress(psutil.Error):
        return any(file.path == str(folder / "lock") for file in psutil.Process(pid).open_files())
    return False


def main() -> None:
    arguments = options()
    with tempfile.TemporaryDirectory() as home:
        os.environ["AUTOTUNE_HOME"] = home
        rows = in_parallel(soak, [config | {"kills": kills} for config, kills in CASES[::-1]], arguments.jobs)
    show(f"{sum(row[1] for row in rows)} kills", ["run", "kills", "identical"], rows)
    sys.exit(not all(row[2] for row in rows))


if __name__ == "__main__":
    main()
