"""Make the fixture of today's format: `python tests/formats/make.py`. Never replace that of a released one."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import toy
from helpers import automaton, run

from autotune.storage.journal import FORMAT

with tempfile.TemporaryDirectory() as folder:
    os.environ["AUTOTUNE_HOME"] = str(home := Path(folder, "home"))
    shutil.copy(toy.__file__, folder)
    prompts = toy.write(Path(folder, "prompts.jsonl"), toy.rows(400))
    config = toy.config(
        prompts, epsilon=0.2, method="uniform", folder=folder, teacher={"kind": "python", "function": "toy:teacher"}
    )
    shutil.rmtree(run(config, "name=fills-the-store", "phases=1", "weak_size=400").path)
    boosted = automaton(method="autotune", epsilon=0.3, weak_size=40, folder=folder, problem={"prompts": 1000})
    results = [run(config, "budget.traces=10"), run(boosted, "budget.traces=60")]
    fields = ("stop_reason", "n_cot", "n_student", "n_eval", "n_wrong", "error_bound", "phases")
    (home / "results.json").write_text(json.dumps({r.name: {f: getattr(r, f) for f in fields} for r in results}))
    with tarfile.open(Path(__file__).with_name(f"{FORMAT}.tar.xz"), "w:xz") as archive:
        for name in ("runs", "traces.db", "results.json"):
            archive.add(home / name, name)
