"""Where a reference's rollouts go, and expert iteration."""

import math
import random
from collections import Counter
from itertools import product

import numpy as np
import pytest
import toy
from helpers import automaton, run
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune import draws
from autotune.config.students import TransformerConfig
from autotune.method.allocation import tries_for_reference, tries_for_student
from autotune.method.records import Queried
from autotune.storage.run import Run
from autotune.students.avoiding import fork_of
from autotune.students.transformer import TransformerStudent
from autotune.types import Example, TrainingRun

REPLIES = list(product((0, 1), repeat=3))


class Climber(toy.Memory):
    """It can find, by sampling, only the next number up from those that it knows."""

    def sample(self, prompts, seeds):
        reach, numbers = 10 + 7 * len(self.traces), map(toy.number_of, prompts)
        return [
            f"Answer: {number}" if int(number) < reach and random.Random(seed).random() < 0.7 else text
            for text, number, seed in zip(self.generate(prompts), numbers, seeds, strict=True)
        ]


@pytest.fixture
def config(tmp_path):
    path = toy.write(tmp_path / "few.jsonl", toy.rows(500, kinds=range(16)))
    config = toy.config(path, teacher=None, epsilon=0.1, student=Climber)
    return config | {"reference": {"kind": "self", "rollouts": 4}}


def states_by_prompt(result):
    states = {}
    for (_, kind), step in Run.open(result.path).by_round.items():
        for key, state in step.table("asked").select("key", "state").rows() if kind is Queried else ():
            states.setdefault(key, []).append(state)
    return states


@pytest.mark.parametrize("method", ["counterexample", "uniform"])
def test_what_an_early_student_fails_is_offered_to_a_later_one(config, method):
    result = run(config, f"method={method}", "weak_size=300")
    assert any(states[0] != "kept" and states[-1] == "kept" for states in states_by_prompt(result).values())
    assert result.certified and autotune.audit(result.path).failures == []


def test_a_students_own_rollouts_are_its_screening_and_the_budget_holds(config):
    result = run(config, "budget.rollouts=40")
    assert (result.n_student, result.n_reference, result.stop_reason) == (0, 40, "budget")
    assert run(config).certified and autotune.audit(result.path).failures == []


def test_a_stronger_student_gets_more_tries_at_what_it_fails():
    tries = [tries_for_student(accuracy / 20) for accuracy in range(21)]
    assert tries == sorted(tries) and 1 < tries[0] == tries[8] < 8 < tries[18]


@pytest.mark.parametrize("coverage", [1, 4, 64, 1000])
def test_a_covered_prompt_is_seldom_put_off(coverage):
    assert (1 - 1 / coverage) ** tries_for_reference(coverage) <= 1 / 20


def test_uncovered_prompts_are_put_off_before_they_have_had_all_their_rollouts():
    result = run(automaton(reference={"kind": "builtin", "coverage": 16, "uncovered": 0.3}))
    states = Counter(state for own in states_by_prompt(result).values() for state in own)
    assert result.certified and states["put_off"] > 0
    assert result.n_reference <= states.total() * tries_for_reference(16)
    assert autotune.audit(result.path).failures == []


@given(st.sets(st.sampled_from(REPLIES), min_size=1, max_size=6), st.floats(0.05, 0.95))
def test_avoiding_replies_leaves_the_others_their_odds(avoided, p):
    def log_probs(reply):
        return [math.log(p if token else 1 - p) for token in reply]

    def steered(reply, fork):
        chance = 1.0
        for token in reply:
            odds = [q * math.exp(fork[t].log_weight if t in fork else 0) for t, q in enumerate((1 - p, p))]
            if not odds[token]:
                return 0.0
            chance, fork = chance * odds[token] / sum(odds), fork[token].then if token in fork else {}
        return chance

    root = fork_of([(list(reply), log_probs(reply)) for reply in avoided])
    due = np.array([(reply not in avoided) * math.exp(sum(log_probs(reply))) for reply in REPLIES])
    assert [steered(reply, root) for reply in REPLIES] == pytest.approx(due / due.sum(), abs=1e-2)


def test_a_student_that_is_sure_of_a_wrong_reply_writes_another(tmp_path):
    student = TransformerStudent(TransformerConfig(kind="transformer", passes=60), seed=0)
    examples = [Example("Which?", (text,), 1, True) for text in ["Answer: a"] * 15 + ["Answer: b"]]
    student.train(TrainingRun(examples, None, 0, tmp_path), tmp_path)
    model, seeds = student.load(tmp_path), draws.mix(0, np.arange(20))[None]
    plain, steered = model.sample(["Which?"], seeds), model.sample(["Which?"], seeds, [["Answer: a"]])
    assert Counter(plain.texts).most_common(1)[0][0] == "Answer: a" and "Answer: a" not in steered.texts
    i = steered.texts.index("Answer: b")
    assert steered.log_probs[i] == pytest.approx(model.log_probs(["Which?"], ["Answer: b"])[0], abs=1e-2)


def test_eta_counts_each_prompt_once_and_a_floor_can_be_set():
    result = run(
        automaton(reference={"kind": "self", "coverage": 10**6}, problem={"length": 4}, budget={"rollouts": 900})
    )
    last = Counter(states[-1] for states in states_by_prompt(result).values())
    assert result.n_uncovered == last["uncovered"] + last["put_off"] > 0
    assert result.eta == result.n_uncovered / (result.n_uncovered + last["kept"])
