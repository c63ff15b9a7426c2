"""Start-up, overheads and scale, through the command line unless a row says otherwise. Run it on an idle machine."""

import json
import os
import random
import sys
from pathlib import Path

import autotune
from autotune.method.records import Measured, Scored
from autotune.problems import Drawn
from autotune.storage.run import Run
from benchmarks.buying import buying, store
from benchmarks.common import COMMAND, ROOT, automaton, babi, in_fresh_homes, measured, run, timed

sys.path.insert(0, str(ROOT / "tests"))
import toy

Rows = list[tuple[str, str]]


def cost(*arguments: object) -> str:
    return "{:.1f} s, {:.2f} GB".format(*measured(*COMMAND, *arguments))


def demo(folder: Path, data: Path) -> Rows:
    return [("`--help`", f"{measured(*COMMAND, '--help')[0]:.2f} s"), ("`demo`", cost("demo"))]


def addition(folder: Path, data: Path) -> Rows:
    spent, result = cost("demo", "addition"), autotune.load("demo-addition-counterexample-0").result
    return [
        ("`demo addition`", f"{spent}; {result.stop_reason} at {result.error_bound:.2%} with {result.n_cot:,} traces")
    ]


def overhead(folder: Path, data: Path) -> Rows:
    """The table student's work is so slight that a run's whole time is counted as overhead."""
    rows, config = [], toy.write_toml(folder / "c.toml", automaton("counterexample", 0.01, 0))
    for name in ("new", "used"):
        started = folder / "started"
        started.touch()
        seconds, _ = measured(*COMMAND, "run", config, "--set", f"name={name}")
        opened = Run.open(name)
        first, last = (step.finished_at for step in (opened.journal.steps[0], opened.journal.steps[-1]))
        each = (last - first) / len(autotune.load(name).result.phases)
        waited = first - started.stat().st_mtime
        measured_at = opened.by_round[0, Measured].finished_at - started.stat().st_mtime
        rows.append(
            (
                f"a run in a {name} home",
                f"{waited:.1f} s to the first step, {measured_at:.1f} s to the end of the first round, "
                f"{each:.2f} s a phase, {seconds:.1f} s in all",
            )
        )
    return rows


def table(folder: Path, data: Path) -> Rows:
    tuned = autotune.load(run(automaton("uniform", 0.1, 0)).path)
    inputs = [prompt.input for prompt in Drawn(tuned.run.components.problem, "pool", 10**6).take(range(10**6))]
    model = tuned.run.model(tuned.result.model[0])
    return [
        (
            "`table` student, text in and out (API)",
            f"{1 / timed(lambda: model.greedy(inputs))[0]:.1f} million rollouts a second",
        )
    ]


def grade(folder: Path, data: Path) -> Rows:
    graded = data / "gsm8k" / "graded.jsonl"
    labels = [json.loads(line)["correct"] for line in graded.read_text().split("\n") if line]
    grade = autotune.grade  # imported now, outside the timing
    seconds, rows = timed(lambda: grade(graded, "number"))
    agreed = sum((row["outcome"] == "correct") == label for row, label in zip(rows, labels, strict=True))
    return [
        (
            "`grade`, GSM8K's published solutions (API)",
            f"{agreed:,} of {len(labels):,} labels, {len(labels) / seconds:,.0f} rows a second",
        )
    ]


def million(folder: Path, data: Path) -> Rows:
    """An epsilon that cannot be certified makes the run screen its whole pool."""
    rows = []
    for n in (10**5, 10**6):
        path = toy.write(folder / f"{n}.jsonl", toy.rows(n))
        config = toy.config(path, name=f"n{n}", epsilon=0.0001, split={"validation": 2000, "certificate": 4000})
        file = toy.write_toml(folder / "c.toml", config | {"student": {"kind": "python", "class": "toy:Wide"}})
        rows += [(f"`plan`, {n:,} prompts", cost("plan", file)), (f"`run`, {n:,} prompts", cost("run", file))]
        rows[-1] = (rows[-1][0], f"{rows[-1][1]}; {autotune.load(f'n{n}').result.n_student:,} screened")
    rows += [(f"`{command}` of that run", cost(command, f"n{n}")) for command in ("audit", "report")]
    return [*rows, ("its report", f"{(Run.open(f'n{n}').path / 'report.html').stat().st_size / 1e6:.2f} MB")]


def long_prompts(folder: Path, data: Path) -> Rows:
    """A million prompts of 1.5 KB: GSM8K's questions, several to a prompt, before one of the toy's."""
    lines = (data / "gsm8k" / "train.jsonl").read_text().split("\n")
    text, draw = " ".join(json.loads(line)["question"] for line in lines if line), random.Random(0)
    with (path := folder / "long.jsonl").open("w") as file:
        for row in toy.rows(10**6):
            start = draw.randrange(len(text) - 1450)
            print(json.dumps(row | {"question": f"{row['question']} {text[start : start + 1450]}"}), file=file)
    config = toy.write_toml(folder / "c.toml", toy.config(path, epsilon=0.01))
    return [(f"`{command}`, a million prompts of 1.5 KB", cost(command, config)) for command in ("plan", "run")]


def dask(folder: Path, data: Path) -> Rows:
    """One process against two workers, with one thread each. The pretrained student is scored, and not trained."""
    from benchmarks.speed import MERGED, trained

    if not MERGED.exists():
        trained(data)
    pretrained = babi(data, "pretrained", epsilon=0.99, split={"validation": 32, "certificate": 512})
    pretrained["student"]["model"] = str(MERGED)
    rows = []
    for what, config in (("`table`, `autotune` at 3%", automaton("autotune", 0.03, 0)), ("SmolLM2-135M", pretrained)):
        whole, looks, phases = [], [], []
        for n in (1, 2):
            file = toy.write_toml(
                folder / "c.toml", config | {"name": f"{config['name']}-{n}", "workers": {"count": n}}
            )
            code = f"import autotune; autotune.run({str(file)!r}, track=False)"
            whole.append(measured(sys.executable, "-c", code, env=os.environ | {"OMP_NUM_THREADS": "1"})[0])
            tuned = autotune.load(f"{config['name']}-{n}")
            looks.append(sum(step.seconds for step in tuned.run.journal.steps if isinstance(step.record, Scored)))
            phases.append((tuned.result.phases, tuned.result.n_wrong))
        assert phases[0] == phases[1]
        ratios = (f"{one / two:.2f}× ({one:.1f} s and {two:.1f} s)" for one, two in (whole, looks))
        rows.append((f"two Dask workers, {what}", "the whole run {}; its look {}; the same result".format(*ratios)))
    return rows


if __name__ == "__main__":
    in_fresh_homes(demo, addition, overhead, table, grade, million, long_prompts, buying, store, dask)
