"""Where the boosted methods depart from the paper: when they stop, how the quota moves, and what they screen."""

from dataclasses import replace

import numpy as np
import pytest
import toy
from helpers import automaton, run
from simulated import Simulated

import autotune
from autotune.method.records import Look, Measured, Plan, Queried, Ranked, Sampled, Trained
from autotune.steps.inputs import workbench_of
from autotune.storage.run import Run
from autotune.students.python import PythonStudent


def boosted(**settings):
    return Simulated(**{"method": "autotune"} | settings).prompts()


def play(simulated, err_j, *, own=0.5, vote=0.5, p_j=1.0, fitted=True, n_accepted=None):
    """Carry out the next round, with these results. One that falls short of its quota uses all its prompts."""
    plan = simulated.next()
    n = plan.quota if n_accepted is None else n_accepted
    cursor = plan.start + (plan.length if n < plan.quota else n)
    for record in (
        plan,
        Ranked(cursor - plan.start, 0, 0, 0, 0),
        Sampled(n, aborted=n < plan.quota, cursor=cursor),
        Queried(n, cursor, n, n, 0, n, 0, 0, 0, 0.0, 0.0, 0),
        Trained(plan.round, n_examples=1, fitted=fitted) if n or plan.train_more else Trained(plan.fallback),
        Measured(500, round(500 * vote), own, err_j, p_j, 500, 0, 0, 0),
    ):
        simulated.history.add(record)
    return plan


def test_a_run_stops_once_it_is_certified_unless_phases_is_given():
    early = run(automaton(method="autotune", epsilon=0.1, carry_over=True, name="early"))
    whole = run(automaton(method="autotune", epsilon=0.1, carry_over=True, phases=9))
    assert early.certified and len(early.phases) < 9 == len(whole.phases)
    assert autotune.audit(early.path, replay=50).failures == []


def test_algorithm_3_does_not_stop_for_a_good_vote_of_unreliable_models():
    for method, move in [("autotune", Look), ("autotune-stochastic", Plan)]:
        simulated = boosted(method=method)
        play(simulated, 0.09, own=0.09, vote=0.0)
        assert type(simulated.next()) is move


def test_the_quota_follows_err_j_both_ways():
    simulated = boosted()
    plans = [play(simulated, err_j) for err_j in (0.9, 0.6, 0.3, 0.25, 0.2, 0.01, 0.01, 0.01, 0.01)]
    assert [plan.phase for plan in plans] == [0, 0, 0, 0, 1, 2, 3, 4, 5]
    assert [plan.quota for plan in plans] == [32, 32, 64, 64, 192, 154, 77, 39, 32]


def test_a_late_learner_is_not_given_up_on():
    simulated = boosted()
    assert [play(simulated, 0.95).phase for _ in range(7)] == [0] * 6 + [1]
    assert simulated.history.rounds[5].n_traces == 1024


def test_an_unfitted_weak_learner_trains_on_for_as_long_as_that_helps():
    simulated = boosted()
    plans = [play(simulated, error, own=error, fitted=False) for error in (0.9, 0.6, 0.59, 0.4, 0.2, 0.2)]
    assert [plan.quota for plan in plans] == [32, 0, 0, 32, 0, 52]
    assert [plan.base for plan in plans] == [-1, 0, 1, 2, 3, -1]


def test_a_fresh_learner_trains_more_on_its_own_phase_alone(prompts, monkeypatch):
    train = PythonStudent.train
    monkeypatch.setattr(PythonStudent, "train", lambda *arguments: replace(train(*arguments), fitted=False))
    result = run(toy.config(prompts, method="autotune", phases=3, weak_size=4))
    rounds = Run.open(result.path).history.rounds
    assert [(r.plan.train_more, r.trained.n_examples) for r in rounds[:4]] == [(False, 4), (True, 4)] * 2
    assert autotune.audit(result.path).failures == []


@pytest.mark.parametrize(("own", "err_j", "phase"), [(0.05, 0.3, 2), (0.1, 0.3, 1), (0.05, 0.9, 1)])
def test_a_model_that_passes_alone_ends_its_phase_while_the_potential_has_room(own, err_j, phase):
    simulated = boosted()
    play(simulated, 0.2, own=0.2)
    play(simulated, err_j, own=own, p_j=0.5)
    assert simulated.next().phase == phase


@pytest.mark.parametrize(("n_accepted", "phase"), [(0, 2), (25, 1)])
def test_a_phase_ends_once_p_j_is_shown_to_be_negligible(n_accepted, phase):
    simulated = boosted()
    play(simulated, 0.1, p_j=0.01)
    assert play(simulated, 0.1, p_j=0.01, n_accepted=n_accepted).length < 10**5 / 9 / 8
    assert simulated.next().phase == phase


def test_a_greedy_model_answers_a_repeated_prompt_once():
    opened = Run.open(run(automaton(method="autotune", phases=3, weak_size=200, problem={"length": 3})).path)
    round = opened.history.rounds[1]
    ranks = opened.by_round[1, Ranked].table("ranks")
    shards = (ranks["position"] - round.plan.start) // round.plan.rank_shard_size
    assert 0 < round.ranked.n_student <= len(set(zip(shards, ranks["key"], strict=True))) < len(ranks) / 2

    batch = workbench_of(opened).batch(opened.prompts("validation").take(range(100)))
    opened.components.curriculum.rule.vote(batch, (0, 0, 0))
    assert np.array_equal(batch.n_rollouts, np.ones(100))
