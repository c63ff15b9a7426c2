"""The student tries a failure again before the teacher is paid for it."""

import numpy as np
import pytest
import toy
from helpers import run, substance

import autotune
from autotune.commands.export import export_traces
from autotune.commands.report import render
from autotune.method.records import Sampled
from autotune.services.watcher import Watcher
from autotune.steps.inputs import workbench_of
from autotune.steps.retrying import beats_chance
from autotune.storage.run import Run
from autotune.students.python import PythonModel
from autotune.types import Rollouts


@pytest.fixture
def config(prompts):
    teacher, student = {"kind": "python", "function": "toy:teacher"}, {"kind": "python", "class": "toy:Hesitant"}
    return toy.config(prompts, epsilon=0.03, teacher=teacher, student=student)


def test_what_the_student_solves_is_learned_and_not_bought(config, tmp_path):
    result = run(config)
    opened = Run.open(result.path)
    solved = {opened.trace_set.inputs[key] for key in opened.trace_set.solved}
    assert result.certified and len(solved) == result.n_solved > 0
    assert solved <= set(toy.Memory.trained_on) and not solved & {prompt for prompt, _ in toy.calls}
    assert solved <= set(opened.editions[0].table("pool")["prompt"])
    assert (result.n_cot, result.n_student + result.n_eval) == (len(toy.calls), toy.Memory.generated)
    assert autotune.audit(result.path, replay=100, run_code=True).failures == []
    assert export_traces(opened, tmp_path / "t.jsonl") == result.n_cot
    assert "A hunch." in render(opened)


@pytest.mark.parametrize(("share", "needed"), [(0, 1), (0.1, 3), (0.5, 7), (1, 9)])
def test_the_commoner_an_answer_the_more_retries_must_be_right(config, share, needed):
    opened = Run.open(run(config, "budget.traces=0").path)
    opened.trace_set.answers.extend(["Yes"] * int(share * 1000) + list(map(str, range(1000 - int(share * 1000)))))
    kept = beats_chance(workbench_of(opened), np.array(["yes"] * 9), np.arange(9), 8)
    assert kept.tolist() == [n_right >= needed for n_right in range(9)]


def test_the_likeliest_right_retry_is_kept(config, monkeypatch):
    def numbered(self, inputs, seeds):
        """Try 0 is the likeliest and wrong; try 2 is the likeliest of the rest."""
        texts = [f"Try {t}.\nAnswer: {toy.number_of(p) if t else 'no'}" for p in inputs for t in range(6)]
        log_probs = np.array([0.0, -5, -1, -3, -4, -2] * len(inputs))
        return Rollouts(texts, np.zeros(len(texts), bool), log_probs)

    monkeypatch.setattr(PythonModel, "sample", numbered)
    assert {trace[:6] for (trace,) in Run.open(run(config).path).trace_set.solved.values()} == {"Try 2."}


@pytest.mark.parametrize(
    "change", ["method=uniform", "method=filter-once", "method=autotune", "phases=1", "student.retries=0"]
)
def test_other_methods_and_a_student_that_is_mostly_wrong_or_told_not_to_do_not_retry(config, change):
    assert not any(round.plan.retries for round in Run.open(run(config, change).path).history.rounds)


@pytest.mark.parametrize("n_rows", [700, 3000])
def test_lucky_answers_that_teach_nothing_do_not_keep_the_teacher_away(config, n_rows):
    """A small pool comes round again, and on a large one the error stalls. Either way the teacher is asked."""
    toy.write(config["prompts"]["path"], toy.rows(n_rows))
    result = run(config, "student.class=toy:Lucky", "epsilon=0.1" if n_rows < 1000 else "epsilon=0.05")
    assert result.certified and result.n_solved > 0
    assert autotune.audit(result.path).failures == []


def test_a_corrected_trace_is_learned_in_place_of_the_students_own(config):
    trace_set = Run.open(run(config).path).trace_set
    question = trace_set.inputs[next(iter(trace_set.solved))]
    toy.write("o.jsonl", [{"question": question, "reasoning": "Properly.", "answer": toy.number_of(question)}])
    toy.Memory.trained_on.clear()
    assert autotune.audit(run(config, "prompts.owned=o.jsonl").path).failures == []
    assert question in toy.Memory.trained_on


def test_a_trace_passed_off_as_the_students_own_shows_to_replay(config, monkeypatch):
    with monkeypatch.context() as forgery:
        forgery.setattr(toy.Hesitant, "sample", toy.Lucky.sample)
        path = run(config).path
    assert autotune.audit(path).passed
    assert autotune.audit(path, replay=10**6, run_code=True).failures[0]["file"].endswith("retries.parquet")


def test_retries_can_be_turned_on_later_and_need_a_student_that_samples(config):
    assert run(config, "student.retries=0", "epsilon=0.2").n_solved == 0
    result = run(config, "student.retries=9")
    assert {round.plan.retries for round in Run.open(result.path).history.rounds} == {0, 9}
    assert result.n_solved and autotune.audit(result.path).failures == []
    with pytest.raises(autotune.InputError, match="needs samples"):
        run(config, "name=other", "student.class=toy:Memory", "student.retries=4")


def test_the_budget_holds_and_can_be_raised(config):
    budget = run(config, "name=unbounded").n_cot - 1
    result = run(config, f"budget.traces={budget}")
    assert result.n_cot == budget and result.n_solved
    assert run(config, "budget.traces=500").certified
    assert autotune.audit(result.path).failures == []


def test_interrupted_retries_keep_their_shards(config, monkeypatch):
    monkeypatch.setattr("autotune.steps.shards.WORTH_KEEPING", 0.0)

    class Interrupter(Watcher):
        seen = set()

        def began(self, run, step):
            self.round = len(run.history.rounds) if step == "retry" else None

        def advanced(self, done, total):
            if self.round and self.round not in self.seen:
                self.seen.add(self.round)
                raise KeyboardInterrupt

    result = None
    while not result:
        try:
            result = autotune.run(config, watcher=Interrupter(), track=False)
        except KeyboardInterrupt:
            assert Sampled not in Run.open("toy").history.open_round
    assert Interrupter.seen and toy.Memory.generated == result.n_student + result.n_eval
    assert substance(result.path) == substance(run(config, "name=undisturbed").path)
