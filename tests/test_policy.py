"""The certificate's policy and the curricula, as functions of a history."""

import pytest
from simulated import Simulated, fire

from autotune.errors import AutoTuneError
from autotune.method import certificate
from autotune.method.bounds import upper_bound
from autotune.method.records import Edition, Look, Plan, Stop

FIRST, SECOND = 0.05 / 2, 0.05 / 6  # shares of delta
PASSES, FAILS = 20, 45  # failures among 500, at epsilon = 10%


def looked_at(n_wrong, **settings):
    """A run that has no budget, and has stopped after one look at the untrained student."""
    run = Simulated(lambda model, side: n_wrong, budget={"traces": 0}, **settings)
    return run.prompts().run()


def night(run, n_wrong, n_certificate=501):
    run.failures = lambda model, side: n_wrong
    return run.prompts(n_certificate).run()


@pytest.mark.parametrize(
    ("nights", "certified", "level"),
    [
        ([PASSES], True, FIRST),
        ([PASSES, PASSES, PASSES], True, FIRST),
        ([PASSES, FAILS], False, FIRST),
        ([FAILS, FAILS, FAILS], False, FIRST),
        ([PASSES, FAILS, PASSES], False, FIRST),  # the share is spent, and validation says nothing new
        ([FAILS, PASSES], True, SECOND),  # validation has improved, as when gold answers are put right
    ],
)
def test_delta_is_spent_on_candidates_and_not_on_firings(nights, certified, level):
    run = looked_at(nights[0])
    for n_wrong in nights[1:]:
        night(run, n_wrong)
    best = certificate.served(run.history)
    assert (certificate.is_certified(run.history), best.look.look_delta) == (certified, level)
    assert (best.bound <= 0.1, run.history.stop.reason == "certified") == (certified, certified)
    assert best.look.n_holdout == run.history.edition.n_certificate


def test_a_spent_share_is_replaced_once_the_certificate_side_has_grown():
    run = night(night(looked_at(PASSES), FAILS), PASSES, n_certificate=625)
    assert certificate.is_certified(run.history) and certificate.served(run.history).look.look_delta == SECOND


@pytest.mark.parametrize(
    ("nights", "changes_prompts", "level"),
    [
        ([FAILS], False, FIRST),  # a first look's bound holds for any epsilon
        ([FAILS], True, SECOND),
        ([PASSES, FAILS], False, SECOND),
        ([PASSES], True, FIRST),
    ],
)
def test_a_looser_epsilon_does_not_revive_a_share_that_has_failed(nights, changes_prompts, level):
    run = looked_at(nights[0])
    for n_wrong in nights[1:]:
        night(run, n_wrong)
    run.configure(epsilon=0.2)
    (run.prompts(502) if changes_prompts else run).run()
    assert run.history.stop.reason == "certified" and certificate.served(run.history).look.look_delta == level


def test_a_share_that_misses_a_tighter_epsilon_is_not_carried():
    run = night(looked_at(PASSES).configure(epsilon=0.05).run(), 20, n_certificate=620)
    assert upper_bound(20, 620, FIRST) <= 0.05 and not certificate.is_certified(run.history)


@pytest.mark.parametrize(("failures", "best"), [((115, 30), 1), ((30, 115), 0), ((30, 29), 0), ((30, 25), 1)])
def test_the_lowest_bound_is_served(failures, best):
    run = Simulated(epsilon=0.01).prompts()
    run.round(run.next(), n_wrong=500)
    for model, n_wrong in enumerate(failures):
        run.score(certificate.conclude(run.history, (model,), "budget"), n_wrong)
    assert certificate.served(run.history).look.members == (best,)
    assert certificate.conclude(run.history, (1,), "budget") == Stop("budget", look=best)


def test_the_model_served_before_competes_on_the_changed_prompts():
    errors = {-1: 100}
    run = Simulated(lambda model, side: errors.get(model, 110 if side == "certificate" else 90), budget={"traces": 0})
    run.prompts().run().configure(budget={"traces": 32}).prompts(510).run()
    best = certificate.served(run.history).look
    assert (best.members, best.n_holdout, len(run.history.certificates)) == ((-1,), 510, 3)


def test_a_bound_on_earlier_prompts_certifies_nothing():
    history = looked_at(PASSES).prompts(501).history
    assert certificate.served(history) and not certificate.is_certified(history)


@pytest.mark.parametrize(("n", "target"), [(500, 0.01), (368, 0.01), (367, upper_bound(0, 367, FIRST))])
def test_a_run_aims_at_the_tightest_error_that_it_can_certify(n, target):
    run = Simulated(lambda model, side: 0 if model > 1 else 50, epsilon=0.01).prompts(n)
    assert certificate.target(run.history) == target
    reason = run.run().history.stop.reason
    assert (reason, run.history.total("n_cot")) == ("certified" if n > 367 else "certificate_too_small", 48)


def test_a_flawless_model_is_certified_when_its_prompts_become_enough():
    run = Simulated(lambda model, side: 0, epsilon=0.01).prompts(300).run().prompts(368).run()
    assert run.history.stop.reason == "certified" and len(run.history.rounds) == 1


@pytest.mark.parametrize(
    ("settings", "n_certificate", "n_pool", "n_spare", "expected"),
    [
        ({"epsilon": 0.01}, 500, 99_000, 25_000, 4000),  # tightened
        ({"epsilon": 0.01}, 500, 99_000, 1000, 1500),
        ({"epsilon": 0.07}, 500, 99_000, 25_000, 500),  # too little to be worth it
        ({"epsilon": 0.01}, 600, 1900, 750, 600),  # a fifth of the file can certify it
        ({"epsilon": 0.01}, 200, 300, 250, 450),  # only more than a fifth can
        ({"epsilon": 0.001}, 200, 300, 250, 200),  # nothing can
        ({"epsilon": 0.01, "split": {"certificate": 200}}, 200, 99_000, 25_000, 200),
        ({"epsilon": 0.01, "prompts": {"path": "p", "holdout": "h"}}, 200, 99_000, 25_000, 200),
    ],
)
def test_when_the_certificate_side_is_enlarged(settings, n_certificate, n_pool, n_spare, expected):
    config, share = Simulated(**settings).history.config, n_certificate / (n_pool + 500 + n_certificate)
    edition = Edition(0, "", "", 0, n_pool, 500, n_certificate, thresholds=(share, 0.5))
    assert certificate.enlarged_size(config, edition, FIRST, n_spare) == expected


@pytest.mark.parametrize("traces_a_firing", [0, 32])
def test_firings_seldom_certify_a_model_just_worse_than_epsilon(traces_a_firing):
    lives = (fire(seed, [0.111, 0.091] * 5, traces_a_firing, delta=0.2) for seed in range(60))
    assert 0 < sum(any(certificate.is_certified(history) for history, _ in life) for life in lives) <= 0.2 * 60


def test_a_sound_model_costs_nothing_in_a_year_of_small_firings():
    *_, (history, _) = fire(0, [0.03] * 366, traces_a_firing=32, n_rows=1)
    assert (history.total("n_cot"), certificate.next_share(history)) == (0, 2)
    assert [stop.reason for stop in history.stops] == ["certified"] * 366


def after(rounds, **settings):
    """The next move, after rounds with these results."""
    run = Simulated(**settings).prompts()
    for result in rounds:
        run.round(run.next(), **result if isinstance(result, dict) else {"n_wrong": result})
    return run.next()


UNFITTED, EMPTY = {"n_wrong": 300, "fitted": False}, {"n_wrong": 300, "n_served": 0}
WEAK = {"n_wrong": 300, "err_j": 0.6}


@pytest.mark.parametrize(
    ("settings", "rounds", "kind", "expected"),
    [
        ({}, [], Plan, {"quota": 0, "phase": 0}),
        ({}, [20], Look, {"members": (-1,), "t": 1}),
        ({}, [500], Plan, {"quota": 32, "phase": 0, "judges": (-1,), "accept": (1.0, 0.0)}),
        ({}, [500, 300], Plan, {"quota": 16, "phase": 1, "judges": (1,), "base": 1}),
        ({}, [500, 300, 36], Look, {"members": (2,)}),
        ({}, [500, 300, 37], Plan, {"quota": 16}),
        ({}, [500, EMPTY], Look, {"members": (-1,)}),
        ({"weak_size": 640}, [500, 300], Plan, {"quota": 40}),
        ({"weak_size": 640, "method": "uniform"}, [500, 300], Plan, {"quota": 160, "judges": ()}),
        ({"method": "filter-once"}, [500, 300], Plan, {"judges": (-1,)}),
        ({"budget": {"traces": 40}}, [500, 300], Plan, {"quota": 8}),
        ({"budget": {"traces": 48}}, [500, 100, 300], Look, {"members": (1,)}),  # the best model, not the last
        ({"phases": 1}, [500, 300], Look, {"members": (1,)}),
        ({"method": "autotune"}, [], Plan, {"quota": 32, "judges": (), "length": 10**5 // 9}),
        ({"method": "autotune"}, [300, 300], Plan, {"phase": 2, "judges": (0, 1), "base": -1}),
        ({"method": "autotune", "carry_over": True}, [300, 300], Plan, {"base": 1, "since": None}),
        ({"method": "autotune"}, [WEAK], Plan, {"phase": 0, "quota": 32, "start": 32}),
        ({"method": "autotune", "weak_size": 32}, [WEAK, WEAK], Look, {"members": (0, 1)}),
        ({"method": "autotune", "phases": 3}, [300] * 3, Look, {"members": (0, 1, 2)}),
    ],
)
def test_the_curriculas_next_move(settings, rounds, kind, expected):
    move = after(rounds, **settings)
    assert type(move) is kind and {name: getattr(move, name) for name in expected} == expected


def test_an_unfitted_model_is_trained_more_before_anything_is_bought():
    move = after([500, 400, 350, 320, UNFITTED])
    assert (move.quota, move.train_more, move.phase) == (0, True, 3)


def test_rechecks_under_a_loose_epsilon_give_no_free_tries_at_a_tight_one():
    run = looked_at(30, epsilon=0.3)
    for night_number, n_wrong in enumerate([30, 30, 15]):  # the last would meet 5% at the first share
        night(run.configure(epsilon=0.3), n_wrong, 501 + night_number).configure(epsilon=0.05).run()
    assert upper_bound(15, 503, FIRST) <= 0.05 and not certificate.is_certified(run.history)


@pytest.mark.parametrize(("settings", "reason"), [({"method": "uniform"}, "plateau"), ({"phases": 3}, "phases_done")])
def test_a_few_new_rows_do_not_restart_a_run_that_has_given_up(settings, reason):
    run = Simulated(lambda model, side: 200, **settings).prompts().run()
    n_cot = run.history.total("n_cot")
    for _ in range(3):
        assert (night(run, 201).history.stop.reason, run.history.total("n_cot")) == (reason, n_cot)
    assert night(run, 300).history.total("n_cot") > n_cot


def test_a_stop_without_a_look_is_refused_before_it_is_recorded(monkeypatch):
    monkeypatch.setattr("autotune.curricula.growing.Uniform.next", lambda self, history: Stop("phases_done", 0))
    with pytest.raises(AutoTuneError, match=r"certificate\.conclude"):
        Simulated().prompts().next()
