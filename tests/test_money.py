"""A paid teacher: never over budget, never bought twice."""

import random
import shutil
import signal
import time
from email.utils import formatdate

import polars as pl
import pytest
import toy
from fake_openai import KEY
from helpers import cli, free_port, run, untracked_process, wait_until

import autotune
from autotune.errors import InputError, SourceError
from autotune.flows.export import export_traces
from autotune.plugins import fingerprint
from autotune.sources.wire import retry_after
from autotune.storage.notes import all_traces
from autotune.storage.run import Run

ONE_SHOT = ("method=uniform", "phases=1")


@pytest.fixture
def config(server, prompts, monkeypatch):
    monkeypatch.setattr("autotune.sources.live.BACKOFF", (0.01,) * 9)
    return toy.config(prompts, teacher=server.settings(concurrency=8))


def outcomes(result):
    return dict(all_traces(Run.open(result.path)).group_by("outcome").len().collect().iter_rows())


@pytest.mark.parametrize("seed", range(4))
def test_under_faults_the_bill_stays_within_the_cap_and_our_record(seed, server, config):
    server.faults(seed, ["429", "500", "503", "hang", "drop", "text", "null", "no_usage", "length", "no_choices"], 0.4)
    cap = 0.2 + 0.07 * seed
    result = run(config, *ONE_SHOT, "weak_size=400", f"budget.usd={cap}", "teacher.timeout=0.7")
    assert result.stop_reason in ("budget", "certified")
    assert cap / 4 < server.bill <= result.usd + 1e-12 <= cap + 1e-12
    assert result.n_paid == server.billed.total() == result.n_cot
    assert max(server.billed.values()) <= 2
    assert autotune.audit(result.path).failures == []


def test_a_spent_budget_is_used_up_and_raising_it_goes_on(server, config):
    first = run(config, "budget.usd=0.04")
    assert first.stop_reason == "budget" and 0.04 - 0.013 < first.usd <= 0.04
    second = run(config, "budget.usd=5")
    assert second.certified and second.usd == pytest.approx(server.bill)
    assert max(server.billed.values()) == 1


def test_nothing_is_bought_again(server, config, prompts):
    config |= {"method": "uniform", "phases": 1, "weak_size": 40}
    first = run(config)
    assert run(config).as_dict() == first.as_dict()
    again = run(
        config,
        "name=b",
        "student.class=toy:Dunce",
        "teacher.concurrency=3",
        "teacher.usd_per_mtok.input=20",
        "teacher.max_tokens=999",
    )
    assert (again.n_cot, again.n_paid, again.usd) == (40, 0, 0) and again.usd_standalone > first.usd
    assert run(config, "name=c", "method=counterexample").n_paid == 0
    toy.write(prompts, toy.rows(3001))
    assert run(config, "name=d").n_paid <= 2
    assert server.billed.total() <= 42
    assert run(config, "name=e", "teacher.model=other").n_paid == 40
    assert run(config, "name=f", "teacher.temperature=0.3").n_paid == 40


def test_raising_max_tokens_buys_only_what_was_cut_off(server, config):
    config |= {"method": "uniform", "phases": 1, "weak_size": 30}
    server.behave = lambda n: "length" if n % 3 == 0 and n < 30 else "ok"
    assert outcomes(run(config, "teacher.attempts=1")) == {"kept": 20, "cut_off": 10}
    assert run(config, "name=same", "teacher.attempts=1").n_paid == 0
    assert run(config, "name=longer", "teacher.attempts=1", "teacher.max_tokens=400").n_paid == 10


def test_a_run_whose_replies_were_all_cut_off_goes_on_with_a_higher_limit(server, config):
    failed = run(config, "teacher.max_tokens=10")
    assert failed.stop_reason == "source_failing" and "Raise max_tokens" in failed.notes[-1]
    result = run(config)
    assert result.certified and autotune.audit(result.path).failures == []


def test_every_reply_has_an_outcome_and_only_verified_ones_are_learned(server, config, tmp_path):
    kinds = [
        "reasoning_content",
        "reasoning",
        "inline",
        "hidden",
        "wrong",
        "null",
        "length",
        "refusal",
        "drop",
        "too_long",
    ]
    server.behave = lambda n: kinds[n % 10]
    result = run(config, *ONE_SHOT, "weak_size=20", "teacher.attempts=1")
    assert outcomes(result) == {"kept": 8} | dict.fromkeys(
        ["wrong", "no_answer", "cut_off", "refused", "failed", "rejected"], 2
    )
    assert (result.n_cot, len(toy.Memory.trained_on)) == (18, 8)
    assert "did not send, in 2 replies" in " ".join(result.notes)
    export_traces(Run.open(result.path), tmp_path / "t.jsonl")
    traces = [row[-1]["content"] for row in pl.read_ndjson("t.jsonl")["messages"].to_list()]
    assert sum(trace.startswith("<think>\nDeep thought.\n</think>\nAnswer: ") for trace in traces) == 6


def test_the_request_is_what_the_config_says(server, config):
    run(
        config,
        *ONE_SHOT,
        "weak_size=1",
        "teacher.system=Be brief",
        "teacher.template=Q: {prompt} {x}",
        "teacher.extra.top_k=3",
    )
    [body] = server.bodies
    assert (body["top_k"], body["max_tokens"], body["messages"][0]) == (
        3,
        200,
        {"role": "system", "content": "Be brief"},
    )
    assert body["messages"][1]["content"].startswith("Q: What is") and body["messages"][1]["content"].endswith("? {x}")


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("quota", "empty"),
        ("unknown_model", "does not serve"),
        ("revoked", "refuses the key"),
        ("bad_field", "temperature"),
        ("503", "still not serving"),
    ],
)
def test_a_hopeless_server_stops_the_run_with_the_cause_and_nothing_lost(how, cause, server, config):
    server.behave = lambda n: how
    with pytest.raises(SourceError, match=cause):
        run(config)
    assert len(server.times) <= {"503": 80, "bad_field": 16}.get(how, 8)
    server.behave = lambda n: "ok"
    result = run(config)
    assert result.certified and result.n_paid == result.n_cot == server.billed.total()


def test_a_server_that_reports_more_than_was_reserved_halts_the_run(server, config):
    server.behave = lambda n: "overrun"
    for _ in range(2):
        with pytest.raises(SourceError, match="halted"):
            run(config, "teacher.concurrency=1")
    assert server.billed.total() == 1
    assert autotune.load("toy").result.usd == pytest.approx(server.bill)


def test_a_request_that_never_connected_is_free(server, config, monkeypatch):
    monkeypatch.setattr("autotune.sources.server.Server.probe", lambda self: None)
    with pytest.raises(SourceError, match="No connection"):
        run(config, f"teacher.base_url=http://127.0.0.1:{free_port()}/v1")
    result = autotune.load("toy").result
    assert (result.n_paid, result.usd) == (0, 0)


def test_retry_after_and_the_rate_limit_are_obeyed(server, config):
    server.behave = lambda n: "wait 1" if n == 0 else "ok"
    run(config, *ONE_SHOT, "weak_size=6", "teacher.concurrency=1", "teacher.requests_per_minute=600")
    assert server.times[1] - server.times[0] >= 1 and server.times[-1] - server.times[1] >= 0.4
    assert retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}) == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["teacher.base_url=https://paid.invalid/v1"], "has no budget"),
        (["teacher.usd_per_mtok=", "budget.usd=1"], "needs prices"),
        (
            ["teacher.base_url=https://paid.invalid/v1", "budget.usd=1", "teacher.api_key_env=UNSET_KEY"],
            "UNSET_KEY is not set",
        ),
        (["teacher.api_key_env=UNSET_KEY"], "refuses the key"),
        (["teacher.extra.n=4"], "must not set n"),
    ],
)
def test_what_could_overspend_is_refused_before_any_request(overrides, cause, server, config, home):
    with pytest.raises(InputError, match=cause):
        run(config, *overrides)
    assert not server.times and not (home / "runs" / "toy").exists()


def test_kills_send_at_most_the_requests_in_flight_again(server, config):
    config |= {"method": "uniform", "phases": 1, "weak_size": 300}
    server.delay, rng = 0.03, random.Random(0)
    for _ in range(3):
        process, goal = untracked_process(config), len(server.times) + rng.randint(20, 70)
        wait_until(lambda: len(server.times) >= goal)  # noqa: B023
        process.kill()
        process.wait()
    result = run(config)
    assert result.n_cot == len(server.billed) == 300
    assert server.billed.total() <= 300 + 3 * 8
    assert result.usd >= server.bill and result.n_paid >= server.billed.total()


def test_ctrl_c_keeps_what_has_arrived_while_others_hang(server, config):
    config |= {"method": "uniform", "phases": 1, "weak_size": 20}
    server.behave = lambda n: "hang_long" if n in (0, 1) else "ok"
    process = untracked_process(config)
    wait_until(lambda: len(server.times) == 20)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    process.wait(20)
    assert run(config).n_paid == server.billed.total() == 22


def test_two_runs_at_once_share_each_reply(server, config):
    config |= {"method": "uniform", "phases": 1, "weak_size": 200}
    server.delay = 0.05
    processes = [untracked_process(config | {"name": name}) for name in "ab"]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert sum(autotune.load(name).result.n_paid for name in "ab") == server.billed.total() == 200
    assert all(autotune.audit(name).passed for name in "ab")


def test_a_comparison_shares_one_dollar_budget(server, config):
    results = autotune.compare(config, ["uniform", "counterexample"], 2, ["budget.usd=0.1"], track=False)
    assert 0.05 < server.bill == pytest.approx(sum(result.usd for result in results))
    assert server.bill <= 0.1


def test_the_key_reaches_no_file_and_no_output(server, config, home):
    server.behave = lambda n: "text" if n < 3 else "ok" if n < 10 else "revoked"
    done = cli("run", toy.write_toml("c.toml", config), status=1)
    assert "[key]" in done.stderr and KEY not in done.stderr + done.stdout
    server.behave = lambda n: "ok"
    assert "[key]" in " ".join(all_traces(Run.open(run(config).path)).collect()["cause"])
    assert [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_plan_spends_nothing_and_a_pilots_traces_are_reused(server, config):
    estimate = autotune.plan(config, ["budget.usd=2"])
    assert (estimate.n_prompts, estimate.usd_most, server.times) == (3000, 2, [])
    with pytest.raises(InputError, match="does not list the model"):
        autotune.plan(config, ["teacher.model=typo"])
    server.behave = lambda n: "wrong" if n < 2 else "ok"
    pilot = autotune.plan(config, pilot=10).pilot
    assert (pilot["accuracy"], pilot["usd"]) == (0.8, pytest.approx(server.bill))
    result = run(config)
    assert result.n_paid == result.n_cot - 10


class TestBatches:
    @pytest.fixture
    def config(self, config):
        return config | {
            "method": "uniform",
            "phases": 1,
            "weak_size": 20,
            "teacher": config["teacher"] | {"batch": True},
        }

    def test_a_resume_collects_the_batch_that_is_out(self, server, config):
        server.batch_end = "in_progress"
        process = untracked_process(config)
        wait_until(lambda: server.batches)
        process.kill()
        process.wait()
        server.batch_end = "completed"
        result = run(config, "teacher.batch=false")
        assert (len(server.batches), result.n_cot, server.billed.total()) == (1, 20, 20)
        assert result.usd == pytest.approx(server.bill)

    def test_a_submission_whose_answer_was_lost_is_found_again(self, server, config):
        server.behave = lambda n: "drop"
        assert (run(config).n_cot, len(server.batches)) == (20, 1)

    def test_what_an_expired_batch_never_ran_is_sent_again(self, server, config):
        server.batch_end, server.batch_share = "expired", 0.6
        result = run(config)
        assert len(server.batches) > 2 and result.n_paid == server.billed.total() == len(server.billed) == 20

    def test_the_budget_holds(self, server, config):
        result = run(config, "budget.usd=0.03")
        assert result.stop_reason == "budget" and 0 < server.bill == pytest.approx(result.usd) and result.usd <= 0.03


def test_a_mistyped_model_can_be_put_right_until_traces_are_bought(server, config):
    server.behave = lambda n: "unknown_model"
    with pytest.raises(SourceError):
        run(config, "teacher.model=typo")
    server.behave = lambda n: "ok"
    assert run(config).certified and autotune.audit("toy").passed
    with pytest.raises(InputError, match="model was 'teacher'"):
        run(config, "teacher.model=other")


def interrupt_a_query(server, config):
    server.behave = lambda n: "ok" if n < 10 else "quota"
    with pytest.raises(SourceError):
        run(config, "teacher.concurrency=1", "budget.usd=0.03")
    server.behave = lambda n: "ok"
    return Run.open("toy").path


def test_an_unfinished_query_keeps_its_account_under_another_home(server, config, home, monkeypatch):
    folder = shutil.move(interrupt_a_query(server, config), "moved")
    monkeypatch.setenv("AUTOTUNE_HOME", "another")
    hidden = home.rename("hidden")
    with pytest.raises(InputError, match="trace store is not here"):
        autotune.resume(folder, track=False)
    hidden.rename(home)
    assert autotune.resume(folder, track=False).usd == pytest.approx(server.bill)
    assert server.bill <= 0.03 and max(server.billed.values()) == 1


def test_a_budget_lowered_in_the_middle_of_a_query_ends_a_sound_run(server, config):
    interrupt_a_query(server, config)
    assert run(config, "budget.usd=0").n_cot == server.billed.total() == 10
    assert autotune.audit("toy").failures == []


def test_a_budget_raised_before_the_halted_round_has_ended_counts(server, config, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toy.Memory, "train", lambda *_: 1 / 0)
        run(config, "budget.usd=0.02")
    assert run(config, "budget.usd=5").certified


def test_a_finished_comparison_sends_nothing_when_run_again(server, config):
    server.behave, sent = lambda n: "wrong", []
    for _ in range(2):
        autotune.compare(config, ["uniform", "counterexample"], 2, ["budget.usd=5"], track=False)
        sent.append(len(server.times))
    assert sent[0] == sent[1]


def test_a_lone_prompt_that_is_refused_does_not_block_the_run(server, config):
    server.behave = lambda n: "ok" if n < 32 else "bad_field"
    assert outcomes(run(config, *ONE_SHOT, "weak_size=33")) == {"kept": 32, "rejected": 1}


def test_a_functions_replies_follow_the_constants_that_it_names(tmp_path):
    def of(module, text):
        (tmp_path / f"{module}.py").write_text(f"{text}\ndef ask(): return MODEL\ndef teach(p, s): return ask()")
        return fingerprint(f"{module}:teach", tmp_path)

    assert of("m1", "MODEL = 'weak'") == of("m2", 'OTHER = 1\nMODEL = "weak"  # a') != of("m3", "MODEL = 'strong'")
