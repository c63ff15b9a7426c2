"""Damage is named, and never served."""

import json
from pathlib import Path

import pytest
import toy
from helpers import run, substance

import autotune
from autotune.errors import RecordError
from autotune.predictor import Predictor
from autotune.services.watcher import Watcher
from autotune.storage import accounts


def last(result, pattern):
    return sorted(Path(result.path).glob(f"steps/{pattern}"))[-1]


def change_a_digit(path):
    path.write_bytes(path.read_bytes().replace(b"7", b"8", 1))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-30])


@pytest.mark.parametrize("damage", [change_a_digit, truncate, Path.unlink])
def test_a_damaged_model_is_not_served(damage, call, prompts):
    result = run(toy.config(prompts))
    autotune.load("toy").predictor.save(Path("exported"))
    damage(model := last(result, "*-trained/model/traces.json"))
    for command in (["predict", "toy", prompts], ["export", "toy", "--pyfunc", "model"]):
        status, out, err = call(*command)
        assert (status, out) == (1, "") and str(model) in err
    damage(next(Path("exported").glob("*/traces.json")))
    with pytest.raises(RecordError, match=r"traces\.json"):
        Predictor.load(Path("exported"))


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("*-queried/traces.parquet", ["export", "toy", "--traces", "t.jsonl"]),
        ("*-queried/asked.parquet", ["report", "toy"]),
        ("*-edition/validation.parquet", ["report", "toy"]),
        ("*-look/look.parquet", ["status", "toy"]),
        ("*-scored/record.parquet", ["status", "toy"]),
        ("*-plan/seal.json", ["status", "toy"]),
    ],
)
def test_a_truncated_file_is_named(pattern, command, call, prompts):
    truncate(path := last(run(toy.config(prompts, budget={"traces": 20})), pattern))
    status, _, err = call(*command)
    assert status == 1 and str(path) in err


def test_a_damaged_pool_stops_a_run_before_it_buys(prompts):
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"})
    truncate(last(run(config, "budget.traces=0"), "*-edition/pool.parquet"))
    with pytest.raises(RecordError, match=r"pool\.parquet is damaged"):
        autotune.resume("toy", ["budget.traces=99"], track=False)
    assert not toy.calls


def test_one_damaged_run_does_not_hide_the_others(call, prompts):
    truncate(path := last(run(toy.config(prompts, name="a")), "*-look/record.parquet"))
    run(toy.config(prompts, name="b"))
    status, out, _ = call("status")
    assert status == 0 and "damaged" in out and "certified" in out and str(path) in out
    listed = json.loads(call("status", "--json")[1])
    assert [(row["name"], row["certified"], "damage" in row) for row in listed] == [
        ("a", False, True),
        ("b", True, False),
    ]


def test_a_junk_trace_store_is_named_and_not_called_safe(call, prompts, home):
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"})
    home.mkdir()
    (home / "traces.db").write_text("junk " * 1000)
    status, _, err = call("plan", toy.write_toml("c.toml", config), "--pilot", 1)
    assert status == 1 and "traces.db is damaged" in err and "safe" not in err and not toy.calls


@pytest.mark.parametrize(
    ("name", "old", "new"), [("traces.db", b"recall", b"recoil"), ("accounts/toy.jsonl", b"0.01", b"0.00")]
)
def test_a_changed_reply_or_charge_is_named(name, old, new, prompts, home):
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:paid"}, budget={"usd": 5})
    autotune.plan(config, pilot=3)
    (home / name).write_bytes((home / name).read_bytes().replace(old, new))
    accounts._account_at.cache_clear()  # as in a new process
    with pytest.raises(RecordError, match=f"{name} is damaged"):
        autotune.plan(config, pilot=3)


def test_a_damaged_shard_of_an_unfinished_step_is_done_again(prompts, home, monkeypatch):
    class Interrupter(Watcher):
        def advanced(self, done, total):
            raise KeyboardInterrupt

    monkeypatch.setattr("autotune.steps.shards.WORTH_KEEPING", 0.0)
    with pytest.raises(KeyboardInterrupt):
        autotune.run(toy.config(prompts), watcher=Interrupter(), track=False)
    [shard] = home.glob("runs/toy/work/*/0.parquet")
    truncate(shard)
    assert substance(run(toy.config(prompts)).path) == substance(run(toy.config(prompts, name="undisturbed")).path)
