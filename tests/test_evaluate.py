"""`evaluate`, `predict` and `grade` on the user's own file."""

import csv
import io
import json
import sys
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import run
from scipy.stats import beta

import autotune
from autotune.commands.writing import write_rows
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.storage.run import Run

NEW = [row | {"id": i, "half": f"h{i % 2}"} for i, row in enumerate(toy.rows(300, start=9000))]


@pytest.fixture
def wrong(prompts):
    """The ids of the new rows that a half-taught run fails."""
    run(toy.config(prompts), "budget.traces=10")
    toy.write("new.jsonl", NEW)
    known = set(map(toy.number_of, toy.Memory.trained_on))
    return [row["id"] for row in NEW if row["answer"] not in known]


def test_the_error_on_a_file_with_trained_rows_apart(wrong, call):
    taught = sorted(set(toy.Memory.trained_on))[:4]
    toy.write(
        "new.jsonl",
        NEW + [{"question": text.upper().replace("KIND", "kind"), "answer": toy.number_of(text)} for text in taught],
    )
    found = json.loads(call("evaluate", "toy", "new.jsonl", "--by", "half", "--failures", "f.parquet", "--json")[1])
    assert (found["n"], found["error"], found["untrained_error"]) == (300, len(wrong) / 300, 1)
    assert found["error_bound"] == pytest.approx(beta.ppf(0.95, len(wrong) + 1, 300 - len(wrong)))
    assert (found["trained_on"]["n"], found["trained_on"]["error"]) == (4, 0)
    assert found["by"]["h1"]["n_wrong"] == sum(i % 2 for i in wrong)
    assert pl.read_parquet("f.parquet")["id"].to_list() == wrong
    assert "\ntrained on" in call("evaluate", "toy", "new.jsonl", "--by", "half")[1]

    mirror = MlflowMirror()
    parent = mirror.find(Run.open("toy"))
    [child] = mirror.client.search_runs(
        [parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    )
    assert child.data.metrics["error"] == found["error"] and autotune.audit("toy").passed


def test_evaluate_refuses_before_the_work(wrong, call):
    toy.Memory.generated = 0
    toy.write("bare.jsonl", [{"question": "kind 1"}])
    for arguments in (["bare.jsonl"], ["new.jsonl", "--by", "nope"], ["new.jsonl", "--failures", "new.jsonl"]):
        assert call("evaluate", "toy", *arguments)[0] == 2
    assert toy.Memory.generated == 0


@pytest.mark.parametrize("form", ["piped", "p.json", "p.csv", "p.parquet"])
def test_predictions_keep_their_columns_and_grade_truthfully(wrong, call, form, monkeypatch):
    _, out, _ = call("predict", "toy", "new.jsonl", *([] if form == "piped" else ["-o", form]))
    if form == "piped":
        first = json.loads(out.splitlines()[0])
        assert (
            first.keys() == {*NEW[0], "gold", "prompt", "response", "confident"} and first["gold"] == NEW[0]["answer"]
        )
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(out.encode())))
    graded = json.loads(call("grade", "-" if form == "piped" else form, "--json")[1])
    assert [i for i, row in enumerate(graded) if row["outcome"] != "correct"] == wrong
    if form != "piped":
        assert autotune.evaluate("toy", form, track=False).n_wrong == len(wrong)
        call("predict", "toy", form, "-o", "again.jsonl")
        assert sum(row["outcome"] != "correct" for row in autotune.grade("again.jsonl")) == len(wrong)


def test_predictions_with_no_gold_are_not_graded_against_themselves(wrong, call):
    toy.write("bare.jsonl", [{"question": row["question"], "note": "=1+1", "n": -5} for row in NEW])
    call("predict", "toy", "bare.jsonl", "-o", "p.csv")
    status, _, message = call("grade", "p.csv")
    assert status == 2 and "autotune evaluate" in message
    answers = autotune.load("toy").predict([row["question"] for row in NEW])
    for judge in (autotune.grade, partial(autotune.evaluate, "toy")):
        with pytest.raises(autotune.InputError):
            judge(answers)
    first = next(csv.DictReader(Path("p.csv").read_text("utf-8-sig").splitlines(keepends=True)))
    assert (first["note"], first["n"]) == ("'=1+1", "-5")
    write_rows([{"gold": "-x", "prompt": "q", "answer": "-x", "response": "Answer: -x"}], Path("p.csv"))
    assert autotune.grade("p.csv")[0]["outcome"] == "correct"


def test_rows_that_were_screened_and_left_do_not_narrow_the_bound():
    rote = {"kind": "python", "class": "toy:Rote"}
    rows = [row | {"answer": "none"} if i % 2 else row for i, row in enumerate(toy.rows(1000))]  # half are easy
    run(toy.config(toy.write("p.jsonl", rows), student=rote, epsilon=0.2, weak_size=250), "budget.traces=250")
    found = autotune.evaluate("toy", "p.jsonl", track=False)
    assert found.error < 0.4 < found.unseen.error < 0.6 and found.error_bound > 0.5
