"""A run that is started again every night, and the operator who looks at it."""

import json
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import COMMAND, cli, run
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.errors import InputError
from autotune.flows.schedule import firing
from autotune.results import home as listing
from autotune.services.watcher import Watcher
from autotune.storage import deltas, tables
from autotune.storage.run import Run


@pytest.fixture
def fire(prompts, home, monkeypatch):
    monkeypatch.setattr(autotune, "run", partial(autotune.run, track=False), raising=False)
    config = toy.write_toml("toy.toml", toy.config(prompts))
    return lambda: firing.fn(str(config), str(home))


def append(path, *rows):
    with Path(path).open("a") as file:
        file.writelines(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def test_a_few_bad_new_rows_are_set_aside_and_many_are_not(fire, prompts):
    assert fire().name == "Certified"
    good, old = toy.rows(30, start=5000), toy.rows(1)[0]
    bad = ['{"question": "cut', "[]", {"question": "kind 1"}, {"answer": "1"}, {"question": "kind 2", "answer": "two"}]
    append(
        prompts, *good[:10], *bad, old | {"answer": "777"}, *good[10:], *[{"question": "q", "answer": a} for a in "12"]
    )
    for _ in range(2):
        assert fire().name == "Certified"
        result = autotune.status("toy")
        assert (result.n_prompts, result.last_firing.state, result.last_firing.n_set_aside) == (3030, "completed", 7)
    assert "row 3011: broken JSON" in repr(result) and autotune.audit("toy").passed
    with pytest.raises(InputError, match="row 3011"):
        run("toy.toml")
    append(prompts, *({"question": f"kind {i}"} for i in range(100, 150)))
    with pytest.raises(InputError, match="too many to set aside"):
        fire()


def test_bad_rows_that_were_accepted_do_not_block_the_firing_after_a_crash(fire, prompts, monkeypatch):
    fire()
    append(prompts, *toy.rows(500, start=5000), *[{"answer": "1"}] * 45)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toy.Memory, "generate", lambda self, prompts: 1 / 0)
        fire()
    fire()
    assert autotune.status("toy").last_firing.n_set_aside == 45


def test_a_half_written_file_stops_a_firing_and_a_shortened_one_can_be_restored(fire, prompts):
    fire()
    whole = prompts.read_text()
    prompts.write_text(whole[: len(whole) // 8].rstrip("\n}"))
    with pytest.raises(InputError, match="may be half written"):
        fire()
    toy.write(prompts, toy.rows(380))
    fire()
    assert Run.open("toy").history.edition.enlarged_from < 1
    prompts.write_text(whole)
    fire()
    assert autotune.status("toy").n_prompts == 3000 and autotune.audit("toy").failures == []


def test_status_leads_with_a_firing_that_failed_or_was_killed(fire, prompts, home, call):
    prompts.rename("away")
    with pytest.raises(InputError):
        fire()
    assert "has made no run: InputError: There is no file" in call("status")[1]
    Path("away").rename(prompts)
    fire()
    assert "last firing" in call("status", "toy")[1] and "FAILED" not in call("status", "toy")[1]
    prompts.unlink()
    with pytest.raises(InputError):
        fire()
    assert "FAILED. InputError: There is no file" in call("status", "toy")[1].splitlines()[0]
    assert "firing failed" in call("status")[1]
    (home / "schedules/toy.firing.json").write_text('{"started_at": "2027-01-01T02:00:00+00:00"}')
    assert "was killed" in autotune.status("toy").last_firing.failure
    (home / "schedules/toy.firing.json").write_text(
        '{"started_at": "2027-01-01", "state": "completed", "is_served": true}'
    )
    assert "not served" in call("status")[1]


def test_status_shows_whether_a_process_is_at_work(prompts):
    class Interrupter(Watcher):
        def began(self, run, step):
            assert autotune.status("toy").is_running and "At work" in repr(autotune.status()[0])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        autotune.run(toy.config(prompts), watcher=Interrupter(), track=False)
    assert "no process is at work" in repr(autotune.status("toy"))


def test_a_listing_parses_no_stopped_run_and_notices_a_change(prompts, home, monkeypatch):
    first = run(toy.config(prompts), "budget.traces=20")
    shutil.copytree(first.path, home / "runs/copy", copy_function=shutil.copy)
    with monkeypatch.context() as patch:
        patch.setattr(listing, "Run", None)
        assert [(result.n_cot, result.other_runs) for result in autotune.status()] == [(20, ["toy"]), (20, ["copy"])]
    assert run(toy.config(prompts)) == autotune.status()[1]
    with monkeypatch.context() as patch:
        patch.setattr(listing, "from_record", lambda run: replace(first, certified=True))
        listing.remember(Run.open(home / "runs/copy"))
    assert autotune.audit("copy").failures[0]["file"] == "result.json"
    next(Path(first.path).glob("steps/*-queried/record.parquet")).write_bytes(b"x")
    assert "damaged" in autotune.status()[1].damage


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.parquet"))


def test_only_what_changed_is_stored_and_reads_as_a_whole_copy_would(monkeypatch):
    monkeypatch.setattr(deltas, "BLOCK_ROWS", 700)
    monkeypatch.setattr("autotune.storage.run.BLOCK_ROWS", 700)
    rows, sizes = toy.rows(6000), []
    for night in range(4):
        rows = rows[20:] + toy.rows(60, start=10_000 * (night + 1), kinds=range(40 + night, 41 + night))
        config = toy.config(toy.write("p.jsonl", rows), epsilon=0.03)
        result = run(config)
        with monkeypatch.context() as patch:
            patch.setattr(deltas, "MIN_ROWS", 10**9)
            whole = run(config, "name=whole")
        assert (result.phases, result.error_bound) == (whole.phases, whole.error_bound)
        sizes.append(size(Run.open("toy").editions[-1].folder))
    ours, theirs = (Run.open(name).editions[-1] for name in ("toy", "whole"))
    assert all(ours.table(name).equals(theirs.table(name)) for name in ("pool", "certificate", "sides"))
    assert max(sizes[1:]) < sizes[0] / 5 and autotune.audit("toy", replay=50).failures == []


@given(st.lists(st.lists(st.integers(0, 12), min_size=1), min_size=2, max_size=5))
def test_any_series_of_tables_survives_being_stored_as_changes(series):
    frames = [
        tables.table("sides", canonical_id=[*ids, *range(50, 350)], side=["pool"] * (len(ids) + 300)) for ids in series
    ]
    table = deltas.Table("sides", frames[0].lazy(), len(frames[0]))
    for frame in frames[1:]:
        table = table.after(deltas.Delta(*table.changes_to(frame)))
        assert table.collect().equals(frame) and pl.concat(table.blocks()).equals(frame)


UNRULY = """
import os, sys, atexit, toy
os.write(1, b"at import")
atexit.register(print, "at exit")

class Noisy(toy.Memory):
    def generate(self, prompts):
        os.write(1, b"raw")
        os.system("echo child")
        return super().generate(prompts)

class Exits(toy.Memory):
    def generate(self, prompts):
        sys.exit(0)

class Raises(toy.Memory):
    def generate(self, prompts):
        raise ValueError(prompts[0])

def hangs(answer, row):
    while True:
        pass
"""


def test_the_users_code_cannot_fake_a_success_break_json_steer_the_terminal_or_stall(monkeypatch):
    Path("unruly.py").write_text(UNRULY)
    Path("quits.py").write_text("raise SystemExit(0)")
    monkeypatch.setenv("PYTHONPATH", toy.config("")["folder"])
    rows = [row | {"question": f"\x1b[2J{row['question']}"} for row in toy.rows(600)]
    config = toy.write_toml("c.toml", toy.config(toy.write("p.jsonl", rows), folder="."))
    assert json.loads(cli("plan", config, "--set", "student.class=unruly:Noisy", "--json").stdout)["n_prompts"] == 600
    assert "sys.exit(0)" in cli("plan", config, "--set", "student.class=unruly:Exits", status=1).stderr
    assert "SystemExit" in cli("plan", config, "--set", "student.class=quits:Any", status=2).stderr
    hangs = 'verifier={kind="python", function="unruly:hangs", timeout=1}'
    assert "row 1: " in cli("plan", config, "--set", hangs, status=2).stderr
    raised = subprocess.run([*COMMAND, "plan", config, "--set", "student.class=unruly:Raises"], capture_output=True)
    assert raised.returncode == 1 and rb"ValueError: \x1b[2J" in raised.stderr and b"\x1b" not in raised.stderr
