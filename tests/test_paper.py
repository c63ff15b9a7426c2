"""The paper's mathematics, against the code."""

import math
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from helpers import automaton, run
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import autotune
from autotune import draws
from autotune.curricula.weights import DETERMINISTIC, STOCHASTIC
from autotune.method.bounds import most_wrong, upper_bound
from autotune.method.certificate import look_delta
from autotune.method.ranking import acceptance_draws, accepted
from autotune.method.records import Measured, Plan, Ranked, Sampled
from autotune.method.voting import SampledRule
from autotune.problems import Drawn
from autotune.steps.inputs import workbench_of
from autotune.storage.run import Run


def recursion(k, err_star, theta):
    @cache
    def beta(j, r):
        return Fraction(r <= theta * k) if j == k else err_star * beta(j + 1, r) + (1 - err_star) * beta(j + 1, r + 1)

    return beta


@pytest.mark.parametrize(("weights", "err_star"), [(DETERMINISTIC, Fraction(1, 4)), (STOCHASTIC, Fraction(1, 10))])
@pytest.mark.parametrize("k", [1, 2, 5, 23, 81])
def test_weights_equal_the_recursion_in_exact_fractions(weights, err_star, k):
    beta = recursion(k, err_star, weights.theta)
    assert weights.beta(k, 0, 0) == pytest.approx(float(beta(0, 0)), rel=1e-10)
    for j in range(k):
        exact = [float(beta(j + 1, r) - beta(j + 1, r + 1)) for r in range(j + 1)]
        assert np.exp(weights.log_alpha(k, j)).tolist() == pytest.approx(exact, rel=1e-10, abs=0)


def test_k_is_the_least_that_meets_epsilon():
    assert [DETERMINISTIC.phases(e) for e in (0.1, 0.05, 0.01, 0.001)] == [9, 13, 23, 39]
    assert [STOCHASTIC.phases(e) for e in (0.1, 0.01)] == [36, 81]


def test_lemma_b1_is_an_identity_on_the_validation_prompts():
    opened = Run.open(run(automaton(method="autotune", weak_size=60, phases=9)).path)
    rounds, k = opened.history.rounds, 9
    ranks = sum(
        opened.by_round[r.plan.round, Measured].table("measurements")["passed"].to_numpy().astype(int) for r in rounds
    )
    terms = [
        DETERMINISTIC.potential_change(k, j, r.measured.p_j, r.measured.err_j)
        for j, r in enumerate(rounds)
        if r.measured.err_j is not None
    ]
    assert len(rounds) == k
    assert 0 < (ranks <= k // 2).mean() == pytest.approx(DETERMINISTIC.beta(k, 0, 0) + sum(terms), abs=1e-12)
    assert rounds[-1].measured.error <= (ranks <= k // 2).mean()


def test_lazy_ranking_accepts_what_full_ranking_would_for_fewer_rollouts():
    opened = Run.open(run(automaton(method="autotune", weak_size=60, phases=9)).path)
    lazy = full = 0
    for round in opened.history.rounds[1:]:
        plan, ranks = round.plan, opened.by_round[round.plan.round, Ranked].table("ranks")
        batch = workbench_of(opened).batch(opened.prompts("pool").take(ranks["position"].to_list()))
        rank = sum(
            opened.components.curriculum.rule.passes(batch, judge, batch.all_rows).astype(int) for judge in plan.judges
        )
        chosen = batch.ids[acceptance_draws(0, plan, batch.ids) <= np.array(plan.accept)[rank]][: plan.quota]
        assert chosen.tolist() == opened.by_round[plan.round, Sampled].table("selected")["id"].to_list()
        lazy, full = lazy + round.ranked.n_student, full + len(ranks) * len(plan.judges)
    assert lazy < 0.9 * full


def test_acceptance_frequencies_match_the_weights():
    plan, n = Plan(0, 6, 0, accept=DETERMINISTIC.acceptance(9, 6)), 100_000
    draw = acceptance_draws(3, plan, draws.mix(1, np.arange(n)))
    for rank, weight in enumerate(plan.accept):
        share = accepted(plan.accept, draw, np.full(n, rank), np.zeros(n, bool)).mean()
        assert abs(share - weight) <= 4 * math.sqrt(weight * (1 - weight) / n)


@given(st.integers(1, 5000), st.floats(0, 0.99), st.floats(1e-6, 0.5))
def test_the_bound_is_clopper_pearson(n, share, level):
    wrong = int(share * n)
    assert binom.cdf(wrong, n, upper_bound(wrong, n, level)) == pytest.approx(level, rel=1e-4)


def test_299_flawless_prompts_certify_one_percent():
    assert (most_wrong(298, 0.05, 0.01), most_wrong(299, 0.05, 0.01)) == (-1, 0)


def test_false_certificates_stay_within_delta_however_many_looks():
    rng, false = np.random.default_rng(0), np.zeros(20_000, bool)
    for t in range(1, 51):  # each look at a new model just worse than epsilon: the worst case
        false |= rng.binomial(800, 0.0501, len(false)) <= most_wrong(800, look_delta(0.05, t), 0.05)
    assert 0.02 < false.mean() <= 0.05


def test_whole_runs_seldom_certify_a_model_just_worse_than_epsilon():
    # A perfect student still fails the mislabelled fifth.
    problem = {"states": 2, "symbols": 4, "length": 16, "zipf": 0.0, "mislabelled": 0.205}
    config = automaton(method="uniform", epsilon=0.2, delta=0.2, phases=2, problem=problem)
    results = [run(config, f"seed={seed}", f"name=s{seed}") for seed in range(30)]
    assert sum(result.certified for result in results) <= 0.2 * 30
    assert np.median([result.error for result in results]) == pytest.approx(0.205, abs=0.02)


@pytest.mark.parametrize("changes", [{}, {"reference": {"kind": "builtin", "coverage": 8}, "seed": 1}])
def test_algorithms_1_and_5_keep_their_promise_on_fresh_prompts(changes):
    tuned = autotune.load(run(automaton(method="autotune", **changes)).path)
    fresh = Drawn(tuned.run.components.problem, "certificate", 10**9).take(range(10**6, 10**6 + 3000))
    answers = [row["answer"] for row in tuned.predict([prompt.input for prompt in fresh])]
    assert np.mean([answer != prompt.answer for answer, prompt in zip(answers, fresh, strict=True)]) <= 0.05


def test_algorithm_3_learns_from_a_teacher_that_slips():
    result = run(automaton(method="autotune-stochastic", epsilon=0.2, problem={"slip": 0.005}))
    assert 1 < len(result.phases) < STOCHASTIC.phases(0.2)
    assert result.certified and result.share_accurate >= 0.8
    assert 0.6 < result.pass_at_k["1"] < result.pass_at_k["32"] <= 1
    tuned = autotune.load(result.path)
    prompt = "11 10 09 08 07 06 05 04"
    assert len({row["response"] for row in tuned.predict([prompt] * 50, sample=True)}) > 1
    assert len({row["answer"] for row in tuned.predict([prompt] * 5)}) == 1
    assert autotune.audit(result.path, replay=50).passed


def test_the_consensus_vote_is_the_smallest_that_meets_epsilon():
    n = SampledRule(0.1).n_votes
    assert n % 2 and binom.cdf(n // 2, n, 0.6) <= 0.1 < binom.cdf((n - 2) // 2, n - 2, 0.6)
