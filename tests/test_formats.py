"""Homes that released versions made open, audit and resume."""

import json
import tarfile

import filelock
import polars as pl
import pytest
import toy
from fake_openai import KEY, STORED_PORT, FakeOpenAI
from helpers import ROOT, run

import autotune
from autotune.storage.run import Run

HERE = f"folder={ROOT / 'tests'}"


def unpack(name, home):
    with tarfile.open(ROOT / f"tests/formats/{name}.tar.xz") as archive:
        archive.extractall(home, filter="data")
    return json.loads((home / "results.json").read_text())


@pytest.fixture(params=["1-interrupted", "2", "3"])
def stored(home, request):
    return unpack(request.param, home)


only_format_1 = pytest.mark.parametrize("stored", ["1-interrupted"], indirect=True)


@pytest.fixture
def server(home, stored, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "port.lock"), FakeOpenAI(STORED_PORT) as fake:
        vars(fake).update(json.loads((home / "server.json").read_text()))
        yield fake
        fake.shutdown()


def run_again(name, home, *overrides):
    return run(Run.open(name).config, HERE, f"prompts.path={home / 'prompts' / name}.jsonl", *overrides)


@pytest.mark.parametrize("archive", ["1", "1-interrupted", "2", "3"])
def test_each_run_opens_as_it_was_and_passes_its_audit(archive, home):
    for name, expected in unpack(archive, home).items():
        found = autotune.load(name).result.as_dict()  # which may have gained fields
        for now, then in zip([found, *found["phases"]], [expected, *expected.pop("phases")], strict=True):
            assert {field: now[field] for field in then} == then
        report = autotune.audit(name, replay=10)
        assert report.failures == [] and "other code made them" in report.unchecked[0]


@pytest.mark.parametrize("name", ["certified", "retries", "grouped"])
def test_a_stored_model_answers_as_it_did_on_its_certificate_prompts(name, stored):
    tuned = autotune.load(autotune.resume(name, [HERE], track=False).path)
    rows = tuned.run.editions[-1].table("certificate")
    answers = [row["answer"] for row in tuned.predict(rows["prompt"].to_list())]
    assert (pl.Series(answers) != rows["answer"]).sum() == stored[name]["n_wrong"]


def test_the_trace_store_still_serves(home):
    n_more = 0
    for name, expected in unpack("1", home).items():
        n_more += autotune.resume(name, [HERE, "budget.traces=2000"], track=False).n_cot - expected["n_cot"]
        assert autotune.audit(name).failures == []
    assert n_more > 0 and not toy.calls


@pytest.mark.parametrize("name", ["retries", "tightened", "grouped", "interrupted", "certified", "respelled"])
def test_a_run_goes_on_with_the_split_that_it_has(name, stored, home):
    result = run_again(name, home, "budget.traces=2000")
    assert result.n_cot >= stored[name]["n_cot"] and result.stop_reason != "budget"
    [edition] = Run.open(name).editions
    toy.write(path := home / "more.jsonl", [*map(json.loads, (home / f"prompts/{name}.jsonl").open())][1:])
    run_again(name, home, f"prompts.path={path}", "budget.traces=2000")
    assert Run.open(name).editions[-1].table("sides").equals(edition.table("sides"))
    assert autotune.audit(name).failures == []


def test_a_reference_run_goes_on(stored):
    assert autotune.resume("reference", ["budget.rollouts=9999"], track=False).certified
    assert autotune.audit("reference").failures == []


@pytest.mark.parametrize("name", ["paid", "halted", "batched", "compared-uniform-0"])
def test_a_paid_run_goes_on_and_buys_nothing_again(name, stored, server):
    trace_set = Run.open(name).trace_set
    held = [trace_set.inputs[key] for key in trace_set.bought]
    result = autotune.resume(name, [HERE, "budget.usd=5"], track=False)
    assert len(pl.read_parquet(f"{result.path}/steps/*-queried/traces.parquet")) >= result.n_cot
    assert result.certified and max(server.billed.values()) == 1
    assert not any(asked.startswith(prompt) for asked in server.billed for prompt in held)
    if name != "batched":  # whose reservations give way to its bill
        assert result.usd == pytest.approx(stored[name]["usd"] + server.bill)
    assert autotune.audit(name).failures == []


@only_format_1
def test_a_renewed_delta_is_noted_and_going_on_scores_the_whole_file(stored):
    assert "covers only the newer rows" in autotune.audit("grown").notes[0]
    assert "covers only the newer rows" in autotune.load("grown").result.notes[0]
    assert not autotune.load("grown").result.certified
    result = autotune.resume("grown", [HERE], track=False)
    assert (result.certified, result.n_holdout, result.look_delta) == (False, 468, 0.05 / 6)
    assert autotune.audit("grown").failures == []


@only_format_1
def test_spellings_on_two_sides_of_a_stored_split_are_noted(stored):
    assert "in another spelling" in autotune.audit("respelled").notes[0]
    assert autotune.audit("certified").notes == []


@only_format_1
def test_the_better_model_of_a_tightened_run_is_served(stored):
    assert autotune.load("tightened").predictor.members == (5,)
