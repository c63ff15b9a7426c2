"""What a run that is not certified tells its owner."""

from dataclasses import replace

import pytest
import toy
from helpers import automaton, run

import autotune
from autotune.commands.report import render
from autotune.method import forecast as forecasting
from autotune.method.history import History
from autotune.method.records import Measured, Scored
from autotune.results.result import from_record
from autotune.storage.run import Run


def python(function):
    return {"kind": "python", "function": f"toy:{function}"}


def ending(result):
    assert result.next_step in repr(result) and not result.certified
    return result.stop_reason, result.limit, f"{result.cause} {result.next_step}"


def test_a_spent_budget_names_its_key_and_how_far_to_raise_it(prompts):
    config = toy.config(prompts, epsilon=0.03, budget={"traces": 40})
    result = run(config, "weak_size=4")
    reason, limit, text = ending(result)
    assert (reason, limit) == ("budget", "budget")
    assert text == f"budget.traces is spent. Raise it to about {40 + result.forecast.traces_most}, and run again."
    assert run(config, "weak_size=4", f"budget.traces={40 + result.forecast.traces_most}").certified


def test_a_flawless_model_on_too_few_prompts_is_not_told_to_raise_the_budget(prompts):
    genius = {"kind": "python", "class": "toy:Genius"}
    config = toy.config(toy.write("p.jsonl", toy.rows(160)), student=genius, budget={"traces": 0}, epsilon=0.02)
    result = run(config)
    reason, limit, text = ending(result)
    assert (result.n_wrong, reason, limit) == (0, "certificate_too_small", "certificate size")
    assert "budget" not in text and run(config, text.rpartition("set ")[2].rstrip(".").replace(" ", "")).certified
    n_prompts = int(text.split("about ")[1].split()[0].replace(",", ""))
    assert run(config, "name=b", f"prompts.path={toy.write('more.jsonl', toy.rows(n_prompts))}").certified


@pytest.mark.parametrize(
    ("behaviour", "limit", "words"),
    [("length", "cut-off replies", "Raise teacher.max_tokens"), ("wrong", "teacher", "disagrees with the gold answer")],
)
@pytest.mark.parametrize("traces", [12, 1000])
def test_replies_that_fail_are_the_limit_whatever_stopped_the_run(paid, server, behaviour, limit, words, traces):
    server.behave = lambda n: behaviour
    result = run(paid, f"budget.traces={traces}")
    assert ending(result)[:2] == ("budget" if traces == 12 else "source_failing", limit) and words in ending(result)[2]
    assert ("mistaken" in repr(result)) == (behaviour == "wrong" and traces > 12)
    if traces > 12:
        gold = toy.number_of(result.notes[-1])
        assert f"gold is '{gold}'" in result.notes[-1] and f"Gold: {gold}." in render(Run.open("toy"))


def test_a_verifier_that_rejects_right_replies_is_named_with_the_one_that_fits():
    rows = [row | {"answer": f"{row['answer']}.0"} for row in toy.rows(900)]
    result = run(toy.config(toy.write("p.jsonl", rows), teacher=python("teacher")), "verifier.kind=exact")
    assert ending(result)[:2] == ("source_failing", "verifier") and 'verifier.kind = "number"' in result.next_step


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({}, ("plateau", "student"), "larger student"),
        ({"phases": 1}, ("phases_done", "budget"), "Raise phases"),
        ({"method": "autotune", "weak_size": 20}, ("weak_learner_failed", "student"), "Raise weak_size"),
    ],
)
def test_a_student_that_does_not_learn(prompts, changes, expected, words):
    result = run(toy.config(prompts, student={"kind": "python", "class": "toy:Dunce"}, **changes))
    assert ending(result)[:2] == expected and words in result.next_step
    assert changes or "out of reach" in repr(result)


def test_a_pool_that_is_used_up():
    rows = [row | {"reasoning": ""} if i % 100 else row for i, row in enumerate(toy.rows(1500))]
    assert ending(run(toy.config(toy.write("p.jsonl", rows))))[:2] == ("pool_exhausted", "prompts")


@pytest.mark.parametrize(("field", "limit"), [("n_cut_off", "cut-off replies"), ("n_faults", "verifier")])
def test_failures_that_got_no_verdict_are_not_blamed_on_the_budget(prompts, field, limit):
    opened = Run.open(run(toy.config(prompts), "budget.traces=5").path)
    last = opened.history.certificates[-1]
    assert isinstance(last.scored, Scored) and from_record(opened).limit == "budget"
    opened.history.certificates[-1] = replace(last, scored=replace(last.scored, **{field: last.scored.n_wrong}))
    assert from_record(opened).limit == limit


@pytest.mark.parametrize("method", ["uniform", "counterexample"])
def test_the_forecast_covers_what_the_run_goes_on_to_need(method):
    cuts = []
    for seed in range(2):
        result = run(
            automaton(name=f"s{seed}", method=method, seed=seed, epsilon=0.02, problem={"states": 16, "symbols": 24})
        )
        history = History()
        for record in Run.open(result.path).history.records:
            history.add(record)
            if isinstance(record, Measured) and (n_bought := history.total("n_cot")) > result.n_cot / 4:
                cuts.append((forecasting.forecast(history), result.n_cot - n_bought))
    covered = [made.traces_least <= n <= (made.traces_most or 0) for made, n in cuts if made and n]
    assert len(covered) > 3 and sum(covered) >= 0.7 * len(covered)


def test_plan_goes_by_the_runs_curve_and_its_real_prices(paid):
    worst = autotune.plan(paid)
    result = run(paid, "epsilon=0.03", "weak_size=4", "budget.traces=40")
    estimate = autotune.plan(paid, ["epsilon=0.03", "weak_size=4"])
    assert estimate.forecast == result.forecast == forecasting.forecast(Run.open("toy").history)
    assert (estimate.traces_least, estimate.traces_most) == (result.forecast.traces_least, result.forecast.traces_most)
    assert estimate.usd_per_trace == pytest.approx(result.usd / 40) and estimate.usd_most < worst.usd_most / 10


def test_the_report_opens_with_the_setting_and_shows_which_kinds_fail():
    rows = [row | {"task": "rare" if int(row["reasoning"][12:-1]) > 3 else "<b>usual"} for row in toy.rows(3000)]
    page = render(Run.open(run(toy.config(toy.write("p.jsonl", rows)), "budget.traces=10").path))
    opening, kinds = page.partition("<h2>")[0], page.partition("Which prompts fail")[2]
    assert all(words in opening for words in ("toy:Memory", "recorded", "p.jsonl", "100% error", "from 20", "Raise it"))
    assert kinds.index("by task") < kinds.index("rare") < kinds.index("&lt;b&gt;usual")
    assert "Ranks" not in page and "err_j" not in page and "standalone" not in page


def test_the_forecast_does_not_run_across_a_change_that_moved_the_error(prompts):
    config = toy.config(prompts, epsilon=0.03, weak_size=4)
    assert run(config, "budget.traces=40").forecast
    toy.write(prompts, toy.rows(3000) + toy.rows(3000, start=3000, kinds=range(40, 100)))
    assert run(config, "budget.traces=41").forecast is None
