"""Whole runs: what they count, what they buy and why they stop."""

import polars as pl
import pytest
import toy
from helpers import automaton, run

import autotune
from autotune.method.bounds import upper_bound
from autotune.results.replies import all_traces
from autotune.results.result import COUNTS
from autotune.storage.run import Run
from autotune.students.table import Table

METHODS = ["counterexample", "uniform", "filter-once", "answer-only", "autotune", "autotune-stochastic"]


@pytest.mark.parametrize("method", METHODS)
def test_counts_are_exact_and_nothing_held_out_is_used(method, prompts):
    config = toy.config(prompts, method=method, teacher={"kind": "python", "function": "toy:teacher"})
    result = run(config, *["phases=5"] * method.startswith("autotune"))
    assert result.n_student + result.n_eval == toy.Memory.generated
    assert result.n_cot == (len(set(toy.Memory.trained_on)) if method == "answer-only" else len(toy.calls))
    assert len(set(toy.calls)) == len(toy.calls)
    for count in (*COUNTS, "n_comp"):
        assert sum(phase[count] for phase in result.phases) == getattr(result, count)
    assert result.error_bound == upper_bound(result.n_wrong, result.n_holdout, result.look_delta)
    edition = Run.open(result.path).editions[0]
    pool, validation, certificate = (
        set(edition.table(side)["prompt"]) for side in ("pool", "validation", "certificate")
    )
    assert (len(validation), len(certificate), len(pool | validation | certificate)) == (500, 600, 3000)
    assert set() < {prompt for prompt, _ in toy.calls} | set(toy.Memory.trained_on) <= pool
    assert autotune.audit(result.path, replay=100, run_code=True).failures == []


def test_counterexample_certifies_with_far_fewer_traces_than_uniform():
    uniform, ours = autotune.compare(automaton(epsilon=0.01), ["uniform", "counterexample"], track=False)
    assert uniform.certified and ours.certified
    assert ours.n_cot * 4 < uniform.n_cot


def test_a_student_that_is_already_right_costs_nothing(prompts):
    result = run(toy.config(prompts), "student.class=toy:Genius")
    assert (result.stop_reason, result.n_cot) == ("certified", 0)


def test_a_boosted_run_of_a_perfect_student_aborts_harmlessly(prompts):
    result = run(toy.config(prompts, method="autotune", phases=5), "student.class=toy:Genius")
    assert result.certified and [phase["aborted"] for phase in result.phases] == [False, False, False, True, True]
    assert result.phases[-1]["err_j"] is None and not result.notes


@pytest.mark.parametrize(
    ("reason", "overrides"),
    [
        ("budget", ["budget.traces=20"]),
        ("budget", ["budget.traces=0"]),
        ("budget", ["budget.traces=20", "method=autotune"]),
        ("phases_done", ["method=uniform", "phases=1", "weak_size=10"]),
        ("plateau", ["student.class=toy:Dunce", "method=uniform"]),
        ("weak_learner_failed", ["student.class=toy:Dunce", "method=autotune", "weak_size=16"]),
        ("certificate_too_small", ["epsilon=0.0001"]),
        ("pool_exhausted", ["student.class=toy:Rote", "weak_size=1900"]),
        ("source_failing", ["teacher.kind=python", "teacher.function=toy:always_wrong"]),
    ],
)
def test_each_stop_ends_with_a_look(reason, overrides, prompts):
    result = run(toy.config(prompts), *overrides)
    assert (result.stop_reason, result.certified, result.n_holdout) == (reason, False, 600)
    assert autotune.audit(result.path).failures == []
    if reason == "plateau":
        assert result.n_cot >= 1000
    if reason == "source_failing":
        assert result.n_cot <= 80 and "banana" in " ".join(result.notes)
    if reason == "certificate_too_small":
        assert "too few to certify" in result.notes[0]


@pytest.mark.parametrize("method", ["counterexample", "autotune"])
def test_a_raised_budget_goes_on_and_is_never_passed(method):
    assert run(automaton(method=method), "budget.traces=37").n_cot == 37
    result = run(automaton(method=method), "budget.traces=100000")
    assert result.certified and result.look_delta <= 0.05 / 6
    assert autotune.audit(result.path).failures == []


def test_a_plateau_takes_two_doublings_however_large_the_first_quota():
    config = toy.config(toy.write("p.jsonl", toy.rows(7000)), method="uniform", weak_size=1000)
    result = run(config, "student.class=toy:Dunce")
    assert result.stop_reason == "plateau" and result.n_cot >= 4000


def test_carry_over_needs_fewer_traces():
    fresh, carried = (run(automaton(method="autotune", carry_over=carry, name=f"r{carry}")) for carry in (False, True))
    assert carried.certified and carried.n_cot < fresh.n_cot


def test_wrong_gold_answers_are_tried_once_and_listed(tmp_path):
    from autotune.commands.export import export_uncovered

    rows = [row | {"answer": "999"} if i % 50 == 0 else row for i, row in enumerate(toy.rows(3000))]
    result = run(
        toy.config(toy.write("p.jsonl", rows), epsilon=0.01, teacher={"kind": "python", "function": "toy:teacher"})
    )
    assert export_uncovered(Run.open(result.path), tmp_path / "u.jsonl") == result.n_uncovered > 0
    assert set(pl.read_ndjson("u.jsonl")["answer"]) == {"999"}
    assert max(sample for _, sample in toy.calls) == 1


def test_a_python_verifier_needs_no_gold_answers():
    rows = [{"question": row["question"], "reasoning": row["reasoning"]} for row in toy.rows(1500)]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.1, teacher={"kind": "python", "function": "toy:teacher"})
    result = run(config, "verifier.kind=python", "verifier.function=toy:check")
    assert result.certified
    assert any("--run-code" in text for text in autotune.audit(result.path).unchecked)


class TestReference:
    @pytest.mark.parametrize("method", ["uniform", "counterexample", "autotune", "autotune-stochastic"])
    def test_rollouts_are_counted_exactly(self, method, prompts):
        config = toy.config(
            prompts, method=method, teacher=None, reference={"kind": "python", "function": "toy:one_in_four"}
        )
        result = run(config, *["phases=4"] * method.startswith("autotune"))
        assert (result.n_cot, result.n_reference) == (0, len(toy.calls))
        assert result.n_comp == len(toy.calls) + toy.Memory.generated - result.n_eval
        assert autotune.audit(result.path).failures == []

    def test_a_sampling_students_rollouts_are_counted_exactly(self, monkeypatch):
        drawn, sample = [], Table.sample
        monkeypatch.setattr(
            Table, "sample", lambda self, inputs, seeds, *_: drawn.append(seeds.size) or sample(self, inputs, seeds)
        )
        result = run(automaton(method="autotune-stochastic", epsilon=0.3, phases=4, reference={"kind": "self"}))
        assert result.n_comp + result.n_eval == sum(drawn) and result.n_reference > 0

    def test_the_floor_rejects_lucky_wrong_reasoning(self, monkeypatch):
        def lucky(name):
            opened = Run.open(
                run(
                    automaton(name=name, method="uniform", phases=3, reference={"kind": "builtin", "coverage": 16})
                ).path
            )
            kept = all_traces(opened).filter(pl.col("outcome") == "kept").collect()
            return (kept["text"] != pl.Series(opened.components.problem.solve(kept["prompt"].to_list()))).sum()

        assert lucky("floor") == 0
        monkeypatch.setattr("autotune.config.roles.FLOOR_TOLERANCE", 1e9)
        assert lucky("none") > 10

    def test_algorithm_4_as_written_draws_m_rollouts_a_prompt(self):
        reference = {"kind": "builtin", "coverage": 8, "early_stop": False}
        written = run(automaton(method="uniform", phases=1, weak_size=50, reference=reference))
        assert written.n_reference == 50 * 83  # ceil(8 log(4 * 50 * 8 / 0.05))
        assert (
            run(
                automaton(name="early", method="uniform", phases=1, weak_size=50, reference=reference),
                "reference.early_stop=true",
            ).n_reference
            < 50 * 12
        )

    def test_uncovered_prompts_are_eta(self):
        result = run(automaton(method="uniform", reference={"kind": "builtin", "coverage": 4, "uncovered": 0.3}))
        assert result.certified and result.eta == pytest.approx(0.3, abs=0.12)

    def test_a_reference_that_is_always_wrong_ends_with_bounded_work(self, prompts):
        result = run(toy.config(prompts, teacher=None, reference={"kind": "python", "function": "toy:always_wrong"}))
        assert (result.stop_reason, result.eta) == ("source_failing", 1.0)
        assert result.n_reference <= 16 * 200

    @pytest.mark.parametrize("early_stop", [True, False])
    def test_the_rollout_budget_is_never_passed(self, early_stop):
        config = automaton(reference={"kind": "builtin", "early_stop": early_stop}, budget={"rollouts": 1234})
        result = run(config)
        assert (result.stop_reason, result.n_reference) == ("budget", 1234)
        assert autotune.audit(run(config, "budget.rollouts=5000").path).failures == []
