"""The Python API with objects in the place of files and names."""

import subprocess
import sys

import datasets
import pandas as pd
import polars as pl
import pytest
import toy

import autotune
from autotune.config.user_objects import spec_of

ROWS = toy.rows(600)
FORMS = {"polars": pl.DataFrame, "pandas": pd.DataFrame, "datasets": datasets.Dataset.from_list, "dicts": list}


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_any_form_give_the_files_run_and_can_be_predicted(form):
    config = toy.config(toy.write("p.jsonl", ROWS), epsilon=0.2)
    result = autotune.run(config | {"prompts": FORMS[form](ROWS)}, track=False)
    assert result.prompts_digest == autotune.plan(config, {"name": "file"}).prompts_digest
    predictions = autotune.load(result.name).predict(FORMS[form](ROWS[:5]))
    assert [row["prompt"] for row in predictions] == [row["question"] for row in ROWS[:5]]
    with pytest.raises(autotune.InputError, match="1 of the rows are empty"):
        autotune.load(result.name).predict(FORMS[form]([{"question": "kind 1"}, {"question": None}]))
    graded = autotune.grade(FORMS[form]([{"answer": "1", "response": "Answer: 1"}]), lambda a, row: a == row["answer"])
    assert graded[0]["outcome"] == "correct"


def test_objects_overrides_and_the_functions_for_a_finished_run():
    calls = []

    def teach(prompt, sample):
        calls.append(prompt)
        return f"Answer: {toy.number_of(prompt)}"

    config = {"prompts": ROWS, "teacher": teach, "student": toy.Memory(), "verifier": lambda a, row: a == row["answer"]}
    first = autotune.run(config, {"epsilon": 0.2, "budget": {"traces": 5}}, track=False)
    result = autotune.run(config, {"epsilon": 0.2, "budget.traces": 500}, track=False)
    assert (first.stop_reason, result.certified) == ("budget", True) and len(calls) == len(set(calls)) == result.n_cot
    assert repr(result).startswith("autotune: Certified") and len(repr(result).splitlines()) < 10
    assert autotune.status("autotune") == result == autotune.status()[0]
    assert "Certified" in autotune.report("autotune", "r.html").read_text()
    assert autotune.export("autotune", traces="t.jsonl")["n_traces"] == result.n_cot
    assert {"status", "report", "export"} < set(dir(autotune))


def test_an_objects_name_follows_what_it_does_and_not_what_it_has_done():
    class Teacher:
        def __init__(self, model):
            self.model, self.calls = model, 0

        def __call__(self, prompt, sample):
            self.calls += 1

    def closure(model):
        return lambda prompt, sample: model

    used = Teacher("a")
    used("", 0)
    assert spec_of(used) == spec_of(Teacher("a")) != spec_of(Teacher("b"))
    assert spec_of(closure("a")) == spec_of(closure("a")) != spec_of(closure("b"))


def test_a_student_that_a_notebook_defined_serves_again_once_it_is_defined_again():
    imports = f"import sys; sys.path.append({toy.config('')['folder']!r}); import autotune, toy\n"
    definition = f"{imports}class Mine(toy.Memory): first_quota = 20\n"
    config = "{'prompts': toy.rows(600), 'teacher': {'kind': 'recorded'}, 'student': Mine, 'epsilon': 0.3}"
    subprocess.run([sys.executable, "-c", f"{definition}autotune.run({config}, track=False)"], check=True)
    again = f"{definition}assert autotune.load('autotune').predict(['kind 0'])[0]['answer'] == '0'"
    subprocess.run([sys.executable, "-c", again], check=True)
    with pytest.raises(autotune.InputError, match="Mine was given to this run as a Python object"):
        autotune.load("autotune").predict(["kind 0"])


DEFINED_IN_A_NOTEBOOK = """
from autotune.config.user_objects import spec_of
K, J = "a", 3
def helper(x): return [f"{x!r} {K}" for _ in range(J)], K
def teach(p: str, sample: int = 2): return [helper(q) + J for q in p if K], K
class S:
    size: int = 4
    def __init__(self): self.n = 0
    def generate(self, p): self.n += 1; return {K: J for _ in p}
print(spec_of(teach), spec_of(S()))
"""


def test_objects_keep_the_names_that_stored_runs_have_from_older_pythons(tmp_path):
    (tmp_path / "notebook.py").write_text(DEFINED_IN_A_NOTEBOOK)
    names = subprocess.check_output([sys.executable, "notebook.py"], text=True).split()
    assert names == ["__object__:teach_3f3fa55f4986ba8a", "__object__:S_0a0b3d15baa14738"]
