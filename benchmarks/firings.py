"""A year of a schedule in small: what 100 firings add to the disk and to the audit, and `status` of 200 runs."""

import json
import sys
from pathlib import Path

from autotune.commands.launch import launch
from autotune.config.loading import load_config
from autotune.services.tracking import Tracking
from autotune.storage.run import Run, runs_folder
from benchmarks.common import COMMAND, ROOT, in_fresh_homes, measured, run

sys.path.insert(0, str(ROOT / "tests"))
import toy

Rows = list[tuple[str, str]]


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def nights(folder: Path, data: Path) -> Rows:
    """Each prompt is one of the toy's, and two of GSM8K's questions. Prefect and MLflow stay up between firings."""
    lines = (data / "gsm8k" / "train.jsonl").read_text().split("\n")
    texts = [json.loads(line)["question"] for line in lines if line]
    rows = [
        row | {"question": f"{row['question']} {texts[i % len(texts)]} {texts[i * 7919 % 7001]}"}
        for i, row in enumerate(toy.rows(110_000))
    ]
    path, home, found = toy.write(folder / "p.jsonl", rows[:100_000]), folder / "home", []
    config = load_config(toy.config(path, epsilon=0.01))
    for nights in ([0], range(1, 101)):
        with Tracking() as tracking:
            for night in nights:
                with path.open("a") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows[99_900 + 100 * night :][:100] if night)
                launch(Run(runs_folder() / "toy"), config, tracking, None)
        found.append((megabytes(home / "runs"), megabytes(home), measured(*COMMAND, "audit", "toy")[0]))
    names = ("the run's folder, MB", "the whole home, MB", "`audit`, s")
    return [
        (name, f"{first:.1f} to {last:.1f}: {last / first:.2f}×")
        for name, first, last in zip(names, *found, strict=True)
    ]


def status(folder: Path, data: Path) -> Rows:
    """Twenty files, and ten seeds on each."""
    for i in range(200):
        path = toy.write(folder / "p.jsonl", toy.rows(3000, start=i // 10 * 3000))
        run(toy.config(path, name=f"run{i}", seed=i))
    return [("`status` of 200 runs", f"{measured(*COMMAND, 'status')[0]:.1f} s")]


if __name__ == "__main__":
    in_fresh_homes(nights, status)
