"""Store a home of today's format: `python tests/formats/make.py NAME`. Never replace that of a released one.

Its runs are stopped in each of the ways that a later version has to go on from.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import toy
from fake_openai import KEY, STORED_PORT, FakeOpenAI
from helpers import automaton, run

import autotune

FIELDS = ("stop_reason", "n_cot", "n_paid", "usd", "n_student", "n_eval", "n_wrong", "error_bound", "phases")


def config(name, rows, **changes):
    return toy.config(toy.write(Path(f"{name}.jsonl").absolute(), rows), name=name, folder=str(Path.cwd())) | changes


def free_runs():
    teacher = {"kind": "python", "function": "toy:teacher"}
    hesitant = {"kind": "python", "class": "toy:Hesitant"}
    run(config("retries", toy.rows(3000), epsilon=0.02, teacher=teacher, student=hesitant), "budget.traces=36")
    run(config("certified", toy.rows(1500), epsilon=0.1))
    run(config("tightened", toy.rows(1500), epsilon=0.4), "weak_size=6")
    run(config("tightened", toy.rows(1500), epsilon=0.03), "weak_size=6", "budget.traces=38")
    hard = toy.rows(1000, kinds=range(40, 80))
    run(config("grown", hard, epsilon=0.1), "budget.traces=16")
    run(config("grown", hard + toy.rows(1500, start=1000, kinds=[40]), epsilon=0.1), "budget.traces=16")
    families = [row | {"family": f"f{i % 300}"} for i, row in enumerate(toy.rows(1200))]
    run(config("grouped", families, epsilon=0.2, method="autotune"), "prompts.group=family", "budget.traces=20")
    respelled = [row | {"question": spell(row["question"])} for row in toy.rows(400) for spell in (str, str.lower)]
    run(config("respelled", respelled, epsilon=0.2))
    with patch.object(toy.Memory, "train", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        run(config("interrupted", toy.rows(600), epsilon=0.2))
    reference = {"kind": "builtin", "coverage": 4}
    run(automaton(name="reference", folder=str(Path.cwd()), reference=reference), "budget.rollouts=100")


def paid_runs(server):
    def paid(name, start, usd, **teacher):
        rows = toy.rows(800, start=start)
        return config(name, rows, epsilon=0.1, teacher=server.settings(concurrency=1, **teacher), budget={"usd": usd})

    autotune.plan(paid("paid", 10_000, 0.06), pilot=3)
    server.behave = lambda n: {5: "drop", 7: "wrong", 9: "reasoning"}.get(n, "ok")
    run(paid("paid", 10_000, 0.06))
    autotune.compare(paid("compared", 20_000, 0.05), ["uniform", "counterexample"], track=False)
    last = len(server.times) + 10
    server.behave = lambda n: "ok" if n < last else "quota"
    with suppress(autotune.AutoTuneError):
        run(paid("halted", 30_000, 0.05))
    server.behave, server.batch_end = (lambda n: "ok"), "in_progress"
    with patch.object(server, "batch", side_effect=lambda name: os.kill(os.getpid(), 2)), suppress(KeyboardInterrupt):
        run(paid("batched", 40_000, 1.0, batch=True))


def main(archive_path):
    with tempfile.TemporaryDirectory() as folder, FakeOpenAI(STORED_PORT) as server:
        os.chdir(folder)
        os.environ |= {"AUTOTUNE_HOME": str(home := Path(folder, "home")), "OPENAI_API_KEY": KEY}
        free_runs()
        paid_runs(server)
        results = [autotune.load(path).result for path in sorted(home.glob("runs/*"))]
        (home / "results.json").write_text(json.dumps({r.name: {f: getattr(r, f) for f in FIELDS} for r in results}))
        (home / "server.json").write_text(json.dumps({"files": server.files, "batches": server.batches}))
        (home / "prompts").mkdir()
        for prompts in Path(folder).glob("*.jsonl"):
            shutil.move(prompts, home / "prompts")
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(home.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main(Path(__file__).absolute().with_name(f"{sys.argv[1]}.tar.xz"))
