"""A paid teacher: never over budget, never bought twice."""

import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path

import pytest
import toy
from fake_openai import KEY
from helpers import cli, free_port, one_round, outcomes, run, untracked_process, wait_until

import autotune
from autotune.commands.export import export_traces
from autotune.config.user_code import fingerprint
from autotune.errors import InputError, SourceError
from autotune.sources.paid.chat_api import retry_after
from autotune.storage.run import Run

ONE_SHOT = ("method=uniform", "phases=1")


FAULTS = ["429", "500", "503", "busy", "hang", "drop", "text", "empty", "error_in_200", "billed_408", "no_usage"]


@pytest.mark.parametrize("seed", range(5))
def test_under_faults_kills_prices_and_concurrent_runs_the_bill_is_capped_and_nothing_is_lost(seed, server, paid, home):
    rng = random.Random(seed)
    server.faults(seed, [*FAULTS, "priority"], rate=rng.choice([0.1, 0.3]))
    server.delay, server.states_cost, server.markup = 0.01, *rng.choice([(False, 1), (True, 0.5), (True, 3)])
    if server.markup > 1:  # until a reply has stated the real prices, nothing can know what a fault costs
        server.behave = lambda n, later=server.behave: later(n) if n > 1 else "ok"
    cap, teacher = rng.uniform(0.2, 0.5), paid["teacher"] | {"timeout": 0.7}
    configs = [
        paid
        | one_round(150)
        | {"name": name, "seed": seed, "teacher": teacher, "budget": {"usd": cap, "account": "toy"}}
        for name, seed in (("a", 0), ("b", rng.randrange(2)))
    ]
    processes, goal = list(map(untracked_process, configs)), rng.randint(10, 30)
    wait_until(lambda: len(server.times) >= goal or processes[0].poll() is not None)
    processes[0].send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
    for process in processes:
        process.wait(120)
    if rng.random() < 0.5:
        for path in home.glob("traces.db*"):
            path.unlink()

    def finish(*overrides):
        for config in configs:
            with suppress(SourceError):  # faults in a row
                run(config, *overrides)
        results = [autotune.load(config["name"]).result for config in configs]
        assert server.bill <= sum(result.usd for result in results) + 1e-9
        return results

    assert cap / 5 < sum(result.usd for result in finish()) <= cap + 1e-9
    server.behave = lambda n: "ok"
    for result in finish("budget.usd=50", "phases=9", "budget.traces=200"):
        assert result.n_uncovered == 0 and outcomes(result).keys() <= {"kept", "deferred"} and result.stop_reason
        assert autotune.audit(result.path).failures == []


def test_a_spent_budget_is_used_up_and_raising_it_goes_on(server, paid):
    first = run(paid, "budget.usd=0.04")
    assert first.stop_reason == "budget" and 0.04 - 0.013 < first.usd <= 0.04
    second = run(paid, "budget.usd=5")
    assert second.certified and second.usd == pytest.approx(server.bill)
    assert max(server.billed.values()) == 1


def test_nothing_is_bought_again(server, paid, prompts):
    paid |= {"method": "uniform", "phases": 1, "weak_size": 40}
    first = run(paid)
    assert run(paid).as_dict() == first.as_dict()
    again = run(
        paid,
        "name=b",
        "student.class=toy:Dunce",
        "teacher.concurrency=3",
        "teacher.usd_per_mtok.input=20",
        "teacher.max_tokens=999",
    )
    assert (again.n_cot, again.n_paid, again.usd) == (40, 0, 0) and again.usd_standalone > first.usd
    assert run(paid, "name=c", "method=counterexample").n_paid == 0
    toy.write(prompts, toy.rows(3001))
    assert run(paid, "name=d").n_paid <= 2
    assert server.billed.total() <= 42
    assert run(paid, "name=e", "teacher.model=other").n_paid == 40
    assert run(paid, "name=f", "teacher.temperature=0.3").n_paid == 40


def test_raising_max_tokens_buys_only_what_was_cut_off(server, paid):
    paid |= {"method": "uniform", "phases": 1, "weak_size": 30}
    server.behave = lambda n: "length" if n % 3 == 0 and n < 30 else "ok"
    assert outcomes(run(paid, "teacher.attempts=1")) == {"kept": 20, "cut_off": 10}
    assert run(paid, "name=same", "teacher.attempts=1").n_paid == 0
    assert run(paid, "name=longer", "teacher.attempts=1", "teacher.max_tokens=400").n_paid == 10


def test_a_run_whose_replies_were_all_cut_off_goes_on_with_a_higher_limit(server, paid):
    failed = run(paid, "teacher.max_tokens=10")
    assert failed.stop_reason == "source_failing" and "Raise teacher.max_tokens" in failed.next_step
    result = run(paid)
    assert result.certified and autotune.audit(result.path).failures == []


def test_every_reply_has_an_outcome_and_only_verified_ones_are_learned(server, paid):
    kinds = ["ok", "hidden_with_steps", "reasoning", "hidden", "wrong", "null", "length", "refusal", "too_long", "ok"]
    server.behave = lambda n: kinds[n % 10]
    result = run(paid | one_round(20), "teacher.attempts=1", "teacher.concurrency=1")
    rejects = ["hidden", "wrong", "no_answer", "cut_off", "refused", "rejected"]
    assert outcomes(result) == {"kept": 8} | dict.fromkeys(rejects, 2)
    assert (result.n_cot, len(toy.Memory.trained_on)) == (18, 8)
    assert "did not send, in 4 replies" in " ".join(result.notes)


def test_the_request_is_what_the_config_says(server, paid):
    run(
        paid,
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


def test_a_request_that_never_connected_is_free(server, paid, monkeypatch):
    monkeypatch.setattr("autotune.sources.paid.server.Server.probe", lambda self: [])
    with pytest.raises(SourceError, match="No connection"):
        run(paid, f"teacher.base_url=http://127.0.0.1:{free_port()}/v1")
    result = autotune.load("toy").result
    assert (result.n_paid, result.usd) == (0, 0)


def test_retry_after_and_the_rate_limit_are_obeyed(server, paid):
    server.behave = lambda n: "wait 1" if n == 0 else "ok"
    run(paid, *ONE_SHOT, "weak_size=6", "teacher.concurrency=1", "teacher.requests_per_minute=600")
    assert server.times[1] - server.times[0] >= 1 and server.times[-1] - server.times[1] >= 0.4
    assert retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}) == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["teacher.base_url=https://paid.invalid/v1", "budget.usd="], "has no budget"),
        (["budget.usd="], "has no budget"),
        (["teacher.usd_per_mtok=", "budget.usd=1"], "needs prices"),
        (
            ["teacher.base_url=https://paid.invalid/v1", "budget.usd=1", "teacher.api_key_env=UNSET_KEY"],
            "UNSET_KEY is not set",
        ),
        (["teacher.api_key_env=UNSET_KEY"], "refuses the key"),
        (["teacher.extra.n=4"], "must not set n"),
    ],
)
def test_what_could_overspend_is_refused_before_any_request(overrides, cause, server, paid, home):
    with pytest.raises(InputError, match=cause):
        run(paid, *overrides)
    assert not server.times and not (home / "runs" / "toy").exists()


def test_kills_send_at_most_the_requests_in_flight_again(server, paid):
    paid |= {"method": "uniform", "phases": 1, "weak_size": 300}
    server.delay, rng = 0.03, random.Random(0)
    for _ in range(3):
        process, goal = untracked_process(paid), len(server.times) + rng.randint(20, 70)
        wait_until(lambda: len(server.times) >= goal)  # noqa: B023
        process.kill()
        process.wait()
    result = run(paid)
    assert result.n_cot == len(server.billed) == 300
    assert server.billed.total() <= 300 + 3 * 8
    assert result.usd >= server.bill and result.n_paid >= server.billed.total()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_waits_for_the_replies_in_flight(number, server, paid):
    server.behave = lambda n: "hang" if n >= 12 else "ok"
    process = untracked_process(paid | one_round(40))
    wait_until(lambda: len(server.times) == 20)
    process.send_signal(number)
    assert process.wait(20) != 0 and len(server.times) == 20
    assert export_traces(Run.open("toy"), Path("t.jsonl")) == 20
    server.behave = lambda n: "ok"
    assert run(paid | one_round(40)).n_paid == server.billed.total() == 40


def test_the_second_signal_does_not_wait(server, paid):
    server.behave = lambda n: "hang_long" if n in (10, 11) else "ok"
    process = untracked_process(paid | one_round(20))
    wait_until(lambda: len(server.times) == 20)
    for _ in range(2):
        time.sleep(0.7)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
    process.wait(5)
    result = run(paid | one_round(20))
    assert (result.n_paid, result.n_unconfirmed) == (server.billed.total(), 2) == (22, 2)


@pytest.mark.parametrize("pattern", ["traces.db*", "traces.db-wal", "accounts/*", "runs/toy/purchases/*/*"])
def test_a_file_that_is_lost_after_a_kill_loses_no_money_and_no_reply(pattern, server, paid, home):
    config, server.delay = paid | one_round(400) | {"budget": {"usd": 0.4}}, 0.02
    process = untracked_process(config)
    wait_until(lambda: len(server.times) >= 100)
    process.kill()
    process.wait()
    assert [path.unlink() for path in home.glob(pattern)]
    result = run(config)
    assert 0.2 < server.bill <= result.usd <= 0.4 and server.billed.total() - len(server.billed) <= 8


@pytest.mark.parametrize("at_once", ["processes", "threads"])
@pytest.mark.parametrize("kind", ["openai", "python"])
def test_two_runs_at_once_buy_each_reply_once(at_once, kind, server, paid, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(log := Path("calls.log").absolute()))
    teacher, server.delay = paid["teacher"] if kind == "openai" else {"kind": kind, "function": "toy:slow"}, 0.05
    configs = [paid | one_round(150) | {"name": name, "teacher": teacher} for name in "ab"]
    if at_once == "threads":
        list(ThreadPoolExecutor(2).map(run, configs))
    else:
        assert [process.wait(120) for process in list(map(untracked_process, configs))] == [0, 0]
    assert (server.billed.total() if kind == "openai" else len(log.read_text().splitlines())) == 150
    assert all(autotune.audit(name).passed and autotune.load(name).result.n_cot == 150 for name in "ab")


def test_another_verifier_and_a_second_try_at_temperature_0_buy_nothing_again(server, paid):
    server.faults(0, ["wrong"], 0.2)
    config = paid | one_round(30) | {"teacher": paid["teacher"] | {"temperature": 0}}
    first = run(config)
    assert first.n_uncovered > 0 and run(config, "name=b", "verifier.kind=number").n_cot == 30
    assert server.billed.total() == 30


def test_one_budget_covers_pilots_the_run_and_every_comparison(server, paid):
    config = paid | {"budget": {"usd": 0.2}, "epsilon": 0.01}
    spent = autotune.plan(config, pilot=10).pilot["usd"] + run(config, "seed=7", "budget.traces=20").usd
    results = autotune.compare(config, ["uniform"], 2, ["seed=1"], track=False)
    assert all(0.05 < result.usd <= (0.2 - spent) / 2 for result in results)
    results += autotune.compare(config, ["counterexample", "filter-once"], 1, ["seed=3"], track=False)
    autotune.resume(results[0].name, track=False)
    with suppress(InputError):
        autotune.plan(config, ["seed=7"], pilot=200)
    assert 0.18 < server.bill == pytest.approx(autotune.load("toy").result.usd_account) and server.bill <= 0.2


def test_what_one_run_of_a_comparison_leaves_goes_to_the_others(server, paid):
    results = autotune.compare(paid, ["uniform", "counterexample"], 1, ["budget.usd=0.2", "seed=1"], track=False)
    assert results[1].certified and results[1].usd < 0.1 < results[0].usd and server.bill <= 0.2


def test_a_config_file_has_one_home_from_any_folder(server, paid, monkeypatch, tmp_path):
    monkeypatch.delenv("AUTOTUNE_HOME")
    for name in ("project", "first", "second"):
        Path(name).mkdir()
    path, found = toy.write_toml(tmp_path / "project/toy.toml", paid | {"budget": {"usd": 0.04}}), set()
    monkeypatch.chdir(tmp_path / "first")
    autotune.plan(path)
    for name in ("second", "first", "project"):
        monkeypatch.chdir(tmp_path / name)
        found |= {run(path).path, autotune.load("toy").result.path}
    assert found == {str(tmp_path / "first/.autotune/runs/toy")} and server.bill <= 0.04
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "given"))
    assert run(path).path == str(tmp_path / "given/runs/toy")


def test_a_home_from_before_there_were_links_is_found(paid, monkeypatch, tmp_path):
    (folder := tmp_path / "configs").mkdir()
    path = toy.write_toml(folder / "toy.toml", paid)
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / ".autotune"))
    first = run(path)
    monkeypatch.delenv("AUTOTUNE_HOME")
    monkeypatch.chdir(folder)
    assert run(path).path == first.path


def test_the_trace_store_can_lie_apart_from_the_runs(server, paid, home, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STORE", "local")
    assert run(paid).n_paid > run(paid, "name=b").n_paid == 0
    assert Path("local/traces.db").exists() and not list(home.glob("traces.*"))


def test_the_key_reaches_no_file_and_no_output(server, paid, home):
    server.behave = lambda n: "text" if n < 1 else "ok" if n < 10 else "revoked"
    done = cli("run", toy.write_toml("c.toml", paid), status=1)
    assert "[key]" in done.stderr and KEY not in done.stderr + done.stdout
    server.behave = lambda n: "ok"
    assert run(paid).certified
    assert [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_plan_spends_nothing_and_a_pilots_traces_are_reused(server, paid):
    estimate = autotune.plan(paid, ["budget.usd=2"])
    assert (estimate.n_prompts, estimate.usd_most, server.times) == (3000, 2, [])
    with pytest.raises(InputError, match="does not list the model"):
        autotune.plan(paid, ["teacher.model=typo"])
    server.behave = lambda n: "wrong" if n < 2 else "ok"
    pilot = autotune.plan(paid, pilot=10).pilot
    assert (pilot["accuracy"], pilot["usd"]) == (0.8, pytest.approx(server.bill))
    result = run(paid)
    assert result.n_paid == result.n_cot - 10


def interrupt_a_query(server, paid):
    server.behave = lambda n: "ok" if n < 10 else "quota"
    with pytest.raises(SourceError):
        run(paid, "teacher.concurrency=1", "budget.usd=0.03")
    server.behave = lambda n: "ok"
    return Run.open("toy").path


def test_an_unfinished_query_can_be_moved_to_another_home(server, paid, home, monkeypatch):
    folder = shutil.move(interrupt_a_query(server, paid), "moved")
    monkeypatch.setenv("AUTOTUNE_HOME", "another")
    shutil.rmtree(home)
    assert autotune.resume(folder, track=False).usd == pytest.approx(server.bill)
    assert server.bill <= 0.03 and max(server.billed.values()) == 1


def test_a_budget_lowered_in_the_middle_of_a_query_ends_a_sound_run(server, paid):
    interrupt_a_query(server, paid)
    assert run(paid, "budget.usd=0").n_cot == server.billed.total() == 10
    assert autotune.audit("toy").failures == []


def test_a_budget_raised_before_the_halted_round_has_ended_counts(server, paid, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toy.Memory, "train", lambda *_: 1 / 0)
        run(paid, "budget.usd=0.02")
    assert run(paid, "budget.usd=5").certified


def test_a_finished_comparison_sends_nothing_when_run_again(server, paid):
    server.behave, sent = lambda n: "wrong", []
    for _ in range(2):
        autotune.compare(paid, ["uniform", "counterexample"], 2, ["budget.usd=5"], track=False)
        sent.append(len(server.times))
    assert sent[0] == sent[1]


def test_a_functions_replies_follow_the_constants_that_it_names(tmp_path):
    def of(module, text):
        (tmp_path / f"{module}.py").write_text(f"{text}\ndef ask(): return MODEL\ndef teach(p, s): return ask()")
        return fingerprint(f"{module}:teach", tmp_path)

    assert of("m1", "MODEL = 'weak'") == of("m2", 'OTHER = 1\nMODEL = "weak"  # a') != of("m3", "MODEL = 'strong'")
