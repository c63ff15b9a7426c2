"""The certificate of whole runs, on files that change."""

import json
import random
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import automaton, run

import autotune
from autotune import draws
from autotune.commands.export import export_pyfunc
from autotune.method.bounds import upper_bound
from autotune.prompts.identifiers import canonical_ids
from autotune.services.watcher import Watcher
from autotune.storage.run import Run


def error_on(name, rows):
    answers = autotune.load(name).predict([row["question"] for row in rows])
    return sum(found["answer"] != row["answer"] for found, row in zip(answers, rows, strict=True)) / len(rows)


def side(name, edition=-1):
    return set(Run.open("toy").editions[edition].table(name)["prompt"])


def test_easy_new_rows_do_not_certify_a_file_that_the_model_gets_wrong():
    hard = toy.rows(3000)
    config = toy.config(toy.write("p.jsonl", hard), budget={"traces": 16})
    assert not run(config).certified
    toy.write("p.jsonl", rows := hard + toy.rows(4000, start=3000, kinds=[0]))
    result = run(config)
    assert not result.certified and result.n_holdout == len(side("certificate"))
    assert result.error_bound > error_on("toy", rows) > 0.1
    assert result.error_bound == upper_bound(result.n_wrong, result.n_holdout, result.look_delta)
    assert autotune.audit("toy").failures == []


@pytest.mark.parametrize("method", ["counterexample", "autotune"])
def test_a_sound_model_is_only_scored_on_each_nights_new_rows(method, prompts):
    first = run(config := toy.config(prompts, method=method, epsilon=0.1, carry_over=True))
    for night in range(1, 31):
        toy.write(prompts, toy.rows(3000 + 3 * night))
        result = run(config)
        assert (result.certified, result.n_cot, result.look_delta) == (True, first.n_cot, first.look_delta)
    assert result.n_holdout == len(side("certificate")) > first.n_holdout
    assert 0 < result.n_eval - first.n_eval <= (result.n_holdout - first.n_holdout) * len(result.model)
    assert result.n_eval == sum(phase["n_eval"] for phase in result.phases)
    assert result.phases[: len(first.phases)] == first.phases  # or MLflow's points would have to be replaced
    assert autotune.audit("toy", replay=50, run_code=True).failures == []


def test_a_certificate_that_new_rows_break_is_said_to_be_spent(prompts):
    first = run(toy.config(prompts))
    toy.write(prompts, toy.rows(3000) + toy.rows(1000, start=3000, kinds=range(40, 44)))
    with pytest.warns(UserWarning, match="share of delta is spent"):
        second = run(toy.config(prompts), f"budget.traces={first.n_cot}")
    assert (second.certified, second.model, second.prompts_changed) == (False, first.model, False)
    third = run(toy.config(prompts))
    assert third.certified and third.look_delta < first.look_delta and third.n_holdout == len(side("certificate"))


def test_the_result_predict_and_export_speak_of_one_model(prompts):
    loose = run(toy.config(prompts, epsilon=0.3, weak_size=8))
    tight = run(toy.config(prompts, epsilon=0.02, weak_size=8, budget={"traces": loose.n_cot + 24}))
    assert loose.certified and tight.stop_reason == "budget" and tight.error < loose.error / 2
    certified_on = side("certificate")
    held_out = [row for row in toy.rows(3000) if row["question"] in certified_on]
    assert error_on("toy", held_out) == tight.error
    export_pyfunc(autotune.load("toy"), Path("model"))
    [card], [saved] = Path("model").rglob("README.md"), Path("model").rglob("predictor.json")
    assert f"**{tight.error_bound:.2%}**, which does **not** meet the target of 2.00%" in card.read_text()
    assert json.loads(saved.read_text())["members"] == tight.model


SPELLINGS = (str, str.upper, lambda q: q.replace(" is", "  is"), lambda q: q.rstrip("?"), lambda q: f"{q[:-1]} ?!")


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_student_that_memorises_is_not_certified_by_other_spellings(as_chat):
    def prompt(text):
        return [{"role": "system", "content": "Hi."}, {"role": "user", "content": text}] if as_chat else text

    rows = [row | {"question": prompt(spell(row["question"]))} for row in toy.rows(600) for spell in SPELLINGS]
    result = run(toy.config(toy.write("p.jsonl", rows), epsilon=0.1), "student.class=toy:Rote")
    assert (result.error, result.n_holdout) == (1.0, 120) and result.n_cot > 300
    assert autotune.audit("toy").failures == []


def test_a_held_out_prompt_is_not_learned_from_the_pool_or_owned_traces_in_another_spelling(prompts):
    shouted = [row | {"question": row["question"].replace("What", "WHAT")} for row in toy.rows(3000)]
    files = {"path": prompts, "holdout": toy.write("h.jsonl", shouted[:300]), "owned": toy.write("o.jsonl", shouted)}
    run(toy.config(prompts) | {"prompts": files})
    learned = {prompt.upper() for prompt in toy.Memory.trained_on}
    assert learned and not learned & {prompt.upper() for prompt in side("certificate") | side("validation")}


def test_with_groups_validation_the_bound_and_the_claim_all_count_groups():
    """Most rows are in a few large groups, and easy. Most groups are small, and hard."""
    easy = [row | {"family": f"big{i % 100}"} for i, row in enumerate(toy.rows(9000, kinds=[0]))]
    hard = [row | {"family": f"small{i}"} for i, row in enumerate(toy.rows(1000, start=9000, kinds=range(1, 90)))]
    config = toy.config(toy.write("p.jsonl", easy + hard), method="uniform", budget={"traces": 16})
    result = run(config, "prompts.group=family")
    assert result.error > 0.4 and result.phases[-1]["error"] == pytest.approx(result.error, abs=0.15)
    assert "each value of family counting once" in result.population


def test_too_few_prompts_are_announced_before_buying_and_the_run_aims_at_what_it_can_certify():
    class Listener(Watcher):
        def warned(self, text):
            heard.append((text, len(toy.calls)))

    heard, teacher = [], {"kind": "python", "function": "toy:teacher"}
    config = toy.config(toy.write("p.jsonl", toy.rows(1000, kinds=range(5))), epsilon=0.001, teacher=teacher)
    assert "aims at 1.83%" in autotune.plan(config).notes[0]
    result = autotune.run(config, watcher=Listener(), track=False)
    assert "aims at 1.83%" in heard[0][0] and heard[0][1] == 0
    assert (result.stop_reason, result.n_wrong) == ("certificate_too_small", 0) and result.n_cot <= 32
    looser = run(config, "epsilon=0.02")
    assert (looser.stop_reason, looser.n_cot, looser.error_bound) == ("certified", result.n_cot, result.error_bound)
    assert autotune.audit("toy").failures == []


def test_a_small_file_gives_more_than_a_fifth_if_that_certifies_epsilon():
    config = toy.config(toy.write("p.jsonl", toy.rows(1000, kinds=range(5))), epsilon=0.01)
    estimate, result = autotune.plan(config), run(config)
    assert result.certified and 368 <= result.n_holdout == estimate.n_certificate and not estimate.notes


@pytest.mark.parametrize("reads_files", [True, False])
def test_a_tighter_epsilon_enlarges_the_certificate_with_prompts_that_were_never_used(reads_files):
    config = toy.config(toy.write("p.jsonl", toy.rows(30_000)), epsilon=0.2)
    assert run(config).n_holdout == 500
    result = run(config, "epsilon=0.005") if reads_files else autotune.resume("toy", ["epsilon=0.005"], track=False)
    assert result.certified and result.n_holdout == 8000
    assert side("certificate", 0) < side("certificate") and not side("certificate") & set(toy.Memory.trained_on)
    assert run(config, "epsilon=0.005").as_dict() == result.as_dict()
    old, toy.Memory.trained_on = side("certificate"), []
    toy.write("p.jsonl", toy.rows(40_000))
    run(config, "epsilon=0.005")
    assert old < side("certificate") and len(side("certificate") - old) == pytest.approx(8000 / 3, rel=0.1)
    assert autotune.audit("toy").failures == []


def test_a_pool_that_has_been_screened_gives_nothing_to_the_certificate():
    config = toy.config(toy.write("p.jsonl", toy.rows(8000)), epsilon=0.2, method="uniform", weak_size=7000)
    run(config)
    assert run(config, "epsilon=0.01").n_holdout == 500


@pytest.mark.parametrize("method", ["counterexample", "autotune", "autotune-stochastic"])
def test_a_looser_epsilon_continues_the_same_run(method):
    config = automaton(method=method, epsilon=0.1, weak_size=10, budget={"traces": 30})
    tight = run(config)
    prompts = [" ".join(f"{random.Random(i + j).randrange(12):02}" for j in range(8)) for i in range(50)]
    answers = autotune.load("run").predict(prompts)
    loose = run(config, f"epsilon={tight.error_bound + 0.001}", "budget.traces=999")
    assert not tight.certified and (loose.certified, loose.n_cot) == (True, tight.n_cot)
    assert autotune.load("run").predict(prompts) == [row | {"confident": True} for row in answers]
    assert autotune.audit("run").failures == []


def test_certificate_prompts_that_were_trained_on_count_as_wrong_or_are_refused(prompts):
    rows, files = toy.rows(3400), {"path": prompts, "holdout": "h.jsonl"}
    toy.write("h.jsonl", rows[3000:])
    first = run(config := toy.config(prompts, epsilon=0.2) | {"prompts": files})
    toy.write("h.jsonl", rows[3000:] + rows[:3])
    second = run(config)
    assert (second.n_holdout, second.n_wrong) == (403, first.n_wrong + 3) and autotune.audit("toy").failures == []
    toy.write("h.jsonl", rows[3000:] + rows[:200])
    with pytest.raises(autotune.InputError, match="200 of the 600 prompts"):
        run(config)


def test_many_groups_that_one_prompt_joins_are_refused():
    rows = [row | {"family": str(i)} for i, row in enumerate(toy.rows(900))]
    rows += [rows[0] | {"family": str(i)} for i in range(300)]
    with pytest.raises(autotune.InputError, match=r"300 groups are joined .* item 0,"):
        run(toy.config(toy.write("p.jsonl", rows)), "prompts.group=family")


def test_the_rule_for_spellings_is_that_of_stored_runs():
    spellings = pl.Series(["Sort: 1 2 34?", " sort :1  2\n34 。", "Sort: 1 23 4?", "Sort: 1 2 34)"])
    first, second, *others = canonical_ids(spellings, ignore_spelling=True)
    assert first == second == draws.hash64(b"SORT:1_2_34") and first not in others
