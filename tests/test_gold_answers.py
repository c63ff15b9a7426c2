"""A pretrained student learns the pool's gold answers beside its traces, and wrong gold is seldom paid for."""

from collections import Counter
from dataclasses import replace
from statistics import median

import pytest
import toy
from helpers import automaton, run
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune.config.students import PythonConfig
from autotune.errors import RunWarning
from autotune.method.records import Plan
from autotune.prompts.enlarging import used_prompts
from autotune.steps.examples import bare_answer
from autotune.steps.sampling import accept
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.students.huggingface import HuggingFaceStudent
from autotune.students.python import PythonStudent
from autotune.students.recipe import EncodedExample, plan_steps
from autotune.types import Prompt
from autotune.verifiers.simple import Exact


@pytest.fixture
def shown(monkeypatch):
    """The toy student stands in for a pretrained one. Gives the questions whose bare answers it is shown."""
    questions, train = [], PythonStudent.train

    def watching(self, training_run, folder):
        for example in training_run.answers:
            question = example.input[0]["content"].removesuffix("\nAnswer only.")
            assert example.targets == (f"Answer: {toy.number_of(question)}",)
            questions.append(question)
        return train(self, training_run, folder)

    monkeypatch.setattr(PythonConfig, "learns_gold_answers", True)
    monkeypatch.setattr(PythonStudent, "train", watching)
    return questions


def side(result, name):
    return Run.open(result.path).editions[-1].table(name)["prompt"].to_list()


def test_each_gold_answer_is_learned_once_and_none_is_held_out(prompts, shown):
    result = run(toy.config(prompts))
    assert result.certified and "gold answers" in repr(result)
    assert len(shown) == result.n_gold > 16 * toy.Memory.first_quota
    assert shown == side(result, "pool")[: len(shown)]
    assert autotune.audit(result.path).failures == []


@pytest.mark.parametrize("grouping", [(), ("prompts.group=family",)])
def test_learned_answers_stay_out_of_an_enlarged_certificate_and_leave_room_for_it(prompts, shown, grouping):
    toy.write(prompts, [row | {"family": f"f{i // 2}"} for i, row in enumerate(toy.rows(9000))])
    config = toy.config(prompts, student={"kind": "python", "class": "toy:Dunce"}, weak_size=400, phases=1)
    before = run(config, "epsilon=0.4", *grouping)
    assert before.n_gold > before.n_student and before.n_gold < len(side(before, "pool"))
    assert used_prompts(Run.open(before.path))["canonical_id"].n_unique() >= before.n_gold
    after = run(config, "epsilon=0.03", *grouping)
    assert after.n_holdout > before.n_holdout
    assert not set(shown) & {*side(after, "certificate"), *side(after, "validation")}
    assert autotune.audit(after.path).failures == []


def test_neither_a_round_without_traces_nor_an_enlargement_moves_the_place_in_the_pool(prompts, shown):
    toy.write(prompts, toy.rows(12_000))
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:always_wrong"}, epsilon=0.1)
    assert run(config).n_gold == 0
    before = run(config, "teacher.function=toy:teacher")
    after = run(config, "teacher.function=toy:teacher", "epsilon=0.02")
    assert after.n_holdout > before.n_holdout and after.n_gold > before.n_gold
    assert shown == side(after, "pool")[: after.n_gold]


def test_a_round_that_gets_few_traces_learns_as_few_gold_answers(prompts, shown):
    teacher = {"kind": "python", "function": "toy:one_in_four"}
    result = run(toy.config(prompts, teacher=teacher, phases=1, weak_size=40))
    n_kept = Run.open(result.path).history.total("n_kept")
    assert 0 < n_kept < 40 and len(shown) == result.n_gold == 16 * n_kept


def test_evaluate_counts_a_learned_answer_as_trained_on(prompts, shown):
    result = run(toy.config(prompts))
    assert autotune.evaluate(result.path, prompts, track=False).trained_on.n == len({*shown, *toy.Memory.trained_on})


def test_an_unlabelled_prompt_has_no_answer_to_learn(prompts, shown):
    toy.write(prompts, toy.rows(600))
    logs = toy.write("logs.jsonl", [{"question": row["question"]} for row in toy.rows(2000, start=10_000)])
    teacher = {"kind": "python", "function": "toy:teacher"}
    config = toy.config(prompts, teacher=teacher, weak_size=64, split={"certificate": 100})
    rounds = Run.open(run(config, f"prompts.unlabelled={logs}").path).history.rounds
    assert not any(round.plan.doubts_reasoning for round in rounds)
    assert shown and set(shown) <= {row["question"] for row in toy.rows(600)}


@pytest.mark.parametrize(
    "change",
    [
        {"method": "uniform"},
        {"method": "autotune"},
        {"verifier": {"kind": "python", "function": "toy:check"}},
        {"teacher": None, "reference": {"kind": "python", "function": "toy:teacher"}},
    ],
)
def test_baselines_references_and_a_users_verifier_learn_no_gold(prompts, shown, change):
    with pytest.warns(RunWarning, match="student.gold_answers has no effect"):
        assert run(toy.config(prompts, epsilon=0.2, **change)).n_gold == 0 == len(shown)


def test_right_answers_that_the_student_is_unsure_of_are_bought_too(prompts, shown, monkeypatch):
    def bluffed_and_taught():
        return [prompt for prompt in set(toy.Memory.trained_on) if int(toy.number_of(prompt)) % 2 == 0]

    config = toy.config(prompts, student={"kind": "python", "class": "toy:Bluffer"})
    monkeypatch.setattr(PythonConfig, "learns_gold_answers", False)
    assert run(config, "name=failures").certified and not bluffed_and_taught()
    monkeypatch.setattr(PythonConfig, "learns_gold_answers", True)
    result = run(config)
    assert result.certified and 0 < len(bluffed_and_taught()) <= 0.5 * result.n_cot
    assert len(bluffed_and_taught()) == Run.open(result.path).history.total("n_unsure")
    assert autotune.audit(result.path, replay=200, run_code=True).failures == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats(0, 1), min_size=1, max_size=60), st.integers(1, 20))
def test_the_least_sure_right_answers_take_at_most_half_of_the_failures_places(confidences, quota):
    """None stands for a failure."""
    places, zeros = range(len(confidences)), [0] * len(confidences)
    ranks = tables.table(
        "ranks",
        **dict.fromkeys(("position", "id", "key"), places),
        **dict.fromkeys(("consulted", "n_rollouts", "n_checks", "n_cut_off"), zeros),
        rank=[int(confidence is not None) for confidence in confidences],
        faulted=[False] * len(confidences),
        confidence=confidences,
    )
    plan = Plan(0, 0, 0, quota=quota, judges=(0,), accept=(1.0, 0.0), doubts_reasoning=True)
    failures = [i for i in places if confidences[i] is None][:quota]
    chosen = accept(0, plan, ranks)["position"].to_list()
    bought = sorted(confidences[i] for i in chosen if i not in failures)
    unsure = sorted(confidence for confidence in confidences if confidence is not None and confidence < 0.9)
    is_telling = bool(unsure) and median(confidence for confidence in confidences if confidence is not None) >= 0.5
    assert bought == (unsure[: len(failures) // 2] if is_telling else [])
    assert len(chosen) == min(quota, len(failures) + len(bought)) and chosen == sorted(set(chosen))


def test_a_chat_keeps_its_turns_and_is_asked_in_the_last():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is {x} odd?"}]
    example = bare_answer(Prompt(0, 0, chat, "yes"), Exact())
    assert example.input == [chat[0], {"role": "user", "content": "Is {x} odd?\nAnswer only."}]
    assert chat[1]["content"] == "Is {x} odd?"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(16, 3000), st.integers(0, 300), st.integers(0, 500))
def test_traces_are_used_up_and_training_ends_on_them(n_fresh, n_earlier, n_answers):
    traces = [EncodedExample([i], [[1] * 12], 1.0, i < n_fresh) for i in range(n_fresh + n_earlier)]
    answers = [EncodedExample([-1 - i], [[1] * 4], 1.0, True) for i in range(n_answers)]
    steps = plan_steps(traces, answers, HuggingFaceStudent.recipe, 0, is_warm=False)
    showings = [example for step in steps for example in step.batch]
    counts = Counter(example.prompt[0] for example in showings)
    [passes] = {counts[i] for i in range(n_fresh)}
    assert passes == 8 if n_fresh <= 512 else passes == 2 if n_fresh > 1365 else 2 < passes < 8
    assert all(counts[-1 - i] == 1 for i in range(n_answers))
    assert all(example.weight == (3 if example.prompt[0] < 0 else 1) for example in showings)
    assert all(example.prompt[0] >= 0 for example in showings[-(passes * n_fresh // 2) :])
    assert all(example.prompt[0] >= 0 for step in steps if step.is_closing for example in step.batch)
    assert all(0 < step.lr_factor <= 1 for step in steps)


def test_a_real_model_trains_on_them_for_as_long_as_it_is_told_to(prompts, tiny_lm, monkeypatch):
    monkeypatch.setattr(HuggingFaceStudent, "recipe", replace(HuggingFaceStudent.recipe, fitted_loss=1e9))
    student = {"kind": "huggingface", "model": str(tiny_lm), "max_new_tokens": 4}
    config = toy.config(prompts, student=student, weak_size=16, split={"validation": 8, "certificate": 8}, epsilon=0.5)
    assert run(config, "budget.traces=16", "student.gold_answers=true").n_gold == 16 * 16
    result = run(config, "budget.traces=32")
    rounds = Run.open(result.path).history.rounds
    assert [(round.n_gold, round.trained.steps) for round in rounds[1:]] == [(256, (256 + 8 * 16) // 8), (0, 32)]


def test_a_sure_failure_waits_once_the_teacher_disputes_gold(monkeypatch):
    config = automaton(epsilon=0.1, seed=3) | {"problem": {"name": "automaton", "mislabelled": 0.05}}
    doubting = run(config)
    assert autotune.audit(doubting.path, replay=500).failures == []
    monkeypatch.setattr("autotune.curricula.wrong_gold.MOST_DISPUTED", 1)
    trusting = run(config, "name=trusting")
    assert doubting.certified and doubting.n_uncovered < 0.6 * trusting.n_uncovered


def test_gold_that_the_teacher_agrees_with_is_not_doubted():
    assert not any(round.plan.doubts_gold for round in Run.open(run(automaton()).path).history.rounds)
