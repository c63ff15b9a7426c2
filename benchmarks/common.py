"""What the benchmarks share. Their runs are kept under .benchmarks/, so that each resumes where it stopped."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import autotune
from autotune.method.records import Stop
from autotune.results.result import Result, result_of
from autotune.storage.journal import Journal
from autotune.storage.run import Run, runs_folder
from benchmarks.variants import in_force

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".benchmarks"
IMAGES = ROOT / "docs" / "img"
COMMAND = [sys.executable, "-P", "-m", "autotune.cli"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Settings = dict[str, Any]
QUICK_RECIPE = {"passes": 2, "retries": 8}  # for the benchmarks that are not about the recipe


def options(parts: Iterable[str] = (), **numbers: tuple[int, str]) -> argparse.Namespace:
    """Each of `numbers` is a further option: its default, and its help."""
    parser, parts = argparse.ArgumentParser(), list(parts)
    parser.add_argument(
        "--data",
        type=lambda path: Path(path).resolve(),
        default=ROOT / "examples" / "data",
        help="as examples/make_data.py builds it",
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, where time is not measured")
    for name, (default, meaning) in numbers.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=meaning)
    os.environ["AUTOTUNE_HOME"] = str(WORK / "home")
    return parser.parse_args()


def automaton(method: str, epsilon: float, seed: int, coverage: int = 0, **problem: float) -> Settings:
    """With `coverage`, traces come from the built-in reference."""
    name = "-".join(map(str, ["automaton", method, epsilon, seed, coverage, *(f"{k}={v}" for k, v in problem.items())]))
    return {
        "name": name,
        "method": method,
        "epsilon": epsilon,
        "seed": seed,
        "problem": {"name": "automaton", **problem},
        "student": {"kind": "table"},
        "reference": {"kind": "builtin", "coverage": coverage} if coverage else None,
    }


def addition(method: str, epsilon: float, seed: int) -> Settings:
    problem = {"problem": {"name": "addition"}, "student": {"kind": "transformer"}}
    return {"name": f"addition-{method}-{seed}", "method": method, "epsilon": epsilon, "seed": seed, **problem}


def pretrained(data: Path, data_set: str, name: str, **changes: Any) -> Settings:
    student = {"kind": "huggingface", "model": SMOL, "max_new_tokens": 48}
    prompts = {"path": str(data / data_set / "train.parquet")}
    return {"name": name, "prompts": prompts, "teacher": {"kind": "recorded"}, "student": student} | changes


def babi(data: Path, name: str, **changes: Any) -> Settings:
    config = pretrained(data, "babi", name, **changes)
    return config | {"student": config["student"] | QUICK_RECIPE}


def run(config: Settings) -> Result:
    return autotune.run(config, track=False)


def tighten(config: Settings, epsilons: Sequence[float]) -> list[Result]:
    """One run that goes on to each epsilon in turn, and its result as it stood at each. Costs count from its start."""
    folder = runs_folder() / config["name"]
    with in_force(config.pop("variant", "")):
        for epsilon in epsilons[len(stops(folder)) :]:
            run(config | {"epsilon": epsilon})
    return stops(folder)[: len(epsilons)]


def stops(folder: Path) -> list[Result]:
    replayed, results = Run(folder), {}
    for step in Journal(folder).read_on():
        replayed.journal.steps.append(step)
        replayed.absorb(step)
        if isinstance(step.record, Stop):
            results[replayed.config.epsilon] = result_of(replayed)
    return list(results.values())


def in_parallel(work: Callable[[Settings], Any], configs: Sequence[Settings], jobs: int) -> list[Any]:
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    distinct = {config["name"]: config for config in configs}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(distinct, pool.map(work, distinct.values()), strict=True))
    return [results[config["name"]] for config in configs]


def median(results: Sequence[Result], field: str) -> float:
    return statistics.median(getattr(result, field) for result in results)


def median_and_range(results: Sequence[Result], field: str) -> str:
    values = [getattr(result, field) for result in results]
    extremes = f" ({min(values):,.0f}–{max(values):,.0f})" if min(values) < max(values) else ""
    return f"{median(results, field):,.0f}{extremes}"


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def measured(*command: Any, **options: Any) -> tuple[float, float]:
    """A command's seconds, and the peak memory in GB of it and its children together."""
    import psutil

    started, peak = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    watched = psutil.Process(process.pid)
    while process.returncode is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (watched, *watched.children(recursive=True))))
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    assert process.returncode == 0, command
    return time.perf_counter() - started, peak / 1e9


def in_fresh_homes(*parts: Callable[[Path, Path], list[tuple[str, str]]]) -> None:
    """Run those that `--only` names. Each gets a scratch folder, with the home in it, and the data's folder."""
    by_name = {part.__name__: part for part in parts}
    arguments = options(by_name)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["AUTOTUNE_HOME"] = str(Path(scratch, "home"))
            show(name, ["what", "measured"], by_name[name](Path(scratch), arguments.data))
