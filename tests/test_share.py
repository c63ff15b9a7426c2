"""The certified share: its policy on made-up scores, and then whole runs."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import toy
from helpers import automaton, drop_steps_from, run, substance
from simulated import Simulated, fire, is_false
from test_audit import change_value, copy_of, later_version, reseal  # noqa: F401

import autotune
from autotune.commands.export import export_model
from autotune.method import certificate, thresholds
from autotune.method.bounds import upper_bound
from autotune.method.records import ThresholdLook
from autotune.predictor import Predictor
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.students.table import Table

SECOND = 0.05 / 6  # share of delta


def ranked(n, n_wrong, sure_and_wrong=0):
    """Scores from the surest. The failures come last, but for a few that come first."""
    place = np.arange(n)
    return np.linspace(1, 0.01, n), (place >= sure_and_wrong) & (place < n - n_wrong)


def night(simulated, n, n_wrong=100, sure_and_wrong=0):
    """Validation never changes. The certificate side has `n` prompts."""
    sides = {"validation": ranked(500, 100), "certificate": ranked(n, n_wrong, sure_and_wrong)}
    simulated.scores = lambda model, side: sides[side]
    simulated.failures = lambda model, side: int((~sides[side][1]).sum())
    return thresholds.certified_share(simulated.prompts(n).run().history)


@pytest.fixture
def simulated():
    return Simulated(scores=ranked, budget={"traces": 0})


def test_thresholds_split_the_next_share_of_delta_and_the_widest_that_passes_is_served(simulated):
    share, history = night(simulated, 500), simulated.history
    [test] = history.threshold_tests
    assert (test.look.look_delta, test.look.level * len(test.look.thresholds)) == (SECOND, pytest.approx(SECOND))
    assert share.threshold == min(test.passed) > min(test.look.thresholds) and 0.8 < share.share < 0.86
    n = round(500 * share.share)
    assert share.error_bound == upper_bound(n - 400, n, test.look.level) <= 0.1
    assert not certificate.is_certified(history) and certificate.next_share(history) == 3


def test_a_model_that_is_certified_whole_pays_nothing(simulated):
    share = night(simulated, 500, n_wrong=10)
    assert (share.share, certificate.next_share(simulated.history), simulated.history.calibrations) == (1, 2, [])


def test_no_delta_is_spent_on_a_confidence_that_validation_finds_useless():
    [(history, _)] = fire(0, [0.3], confidence="useless")
    assert history.calibrations and not history.threshold_tests and certificate.next_share(history) == 2


def test_a_threshold_that_has_failed_stays_failed_until_the_certificate_side_has_grown(simulated):
    first = night(simulated, 500)
    assert night(simulated, 501).threshold == first.threshold
    narrower = night(simulated, 502, sure_and_wrong=15)
    assert narrower.threshold > first.threshold and night(simulated, 503).threshold == narrower.threshold
    assert night(simulated, 504, sure_and_wrong=60) is None and night(simulated, 505) is None
    assert certificate.next_share(simulated.history) == 3
    assert night(simulated, 625) and certificate.next_share(simulated.history) == 4


def test_a_share_holds_only_for_its_prompts_and_its_epsilon(simulated):
    night(simulated, 500)
    assert thresholds.certified_share(simulated.configure(epsilon=0.05).history) is None
    assert thresholds.certified_share(simulated.run().history).error_bound <= 0.05
    assert thresholds.certified_share(simulated.prompts(501).history) is None


def test_models_that_could_have_been_served_split_the_level(simulated):
    night(simulated, 500)
    night(simulated.configure(budget={"traces": 32}), 501, n_wrong=90)
    simulated.configure(epsilon=0.09).run()
    look = simulated.history.threshold_tests[-1].look
    assert look.level * len(look.thresholds) == pytest.approx(look.look_delta / 2)


def test_prompts_that_cannot_be_scored_count_as_sure_and_wrong():
    look = ThresholdLook(0, 0, (0,), 0.1, (0.5,), t=2, look_delta=SECOND, level=SECOND, n_holdout=5, n_unscorable=2)
    assert thresholds.tally(look, np.array([0.9, 0.5, 0.1]), np.array([True, True, False]))[:2] == ((4,), (2,))


@pytest.mark.parametrize(("confidence", "error"), [("useless", 0.101), ("good", 0.2), ("two levels", 0.202)])
def test_false_certificates_of_both_kinds_stay_within_delta(confidence, error):
    n_false = n_tested = 0
    for seed in range(40):
        life = [(is_false(*now), now[0]) for now in fire(seed, [error] * 3, 32, 500, confidence, flattery=3, delta=0.2)]
        n_false, n_tested = n_false + any(false for false, _ in life), n_tested + bool(life[-1][1].threshold_tests)
    assert n_false <= 0.2 * 40 and n_tested > 30


def guessing(prompts):
    teacher = {"kind": "python", "function": "toy:paid", "max_usd_per_call": 0.01}
    student = {"kind": "python", "class": "toy:Guesser"}
    return toy.config(prompts, student=student, teacher=teacher, budget={"traces": 16, "usd": 1})


def test_a_student_that_samples_ships_its_share(prompts):
    result = run(guessing(prompts))
    assert result.n_student + result.n_eval == toy.Memory.generated
    assert result.n_eval == sum(phase["n_eval"] for phase in result.phases)
    assert not result.certified and result.error > 0.2 and result.confident_error_bound <= 0.05
    assert result.confident_share == pytest.approx(1 - result.error, abs=0.02)
    assert re.search(r"It answers [\d.]+% of prompts with at most [\d.]+% error; send the rest", repr(result))

    tuned, new = autotune.load("toy"), [row | {"confident": "mine"} for row in toy.rows(300, start=5000)]
    rows = tuned.predict(new)
    assert all(row["confident"] for row in rows if row["answer"] == row["gold"])
    assert rows[0]["input_confident"] == "mine"
    assert not any(row["confident"] for row in tuned.predict(new, sample=True))
    tuned.predictor.save(Path("saved"))
    exported = Predictor.load(Path("saved")).predict([row["question"] for row in new])
    assert [row["confident"] for row in exported] == [row["confident"] for row in rows]

    found = autotune.evaluate("toy", new)
    assert found.confident.error < 0.05 and found.unsure.error == 1
    assert (found.confident.n, found.confident.n + found.unsure.n) == (sum(row["confident"] for row in rows), 300)
    assert "unsure" in repr(found)
    mirror = MlflowMirror()
    assert mirror.client.get_run(mirror.sync(tuned.run)).data.metrics["Confident share"] == result.confident_share

    page, n_left = autotune.report("toy").read_text(), round(1000 * (1 - result.confident_share))
    assert "Error against share" in page and "$10.00" in page and f"${n_left / 100:.2f}" in page
    assert autotune.audit("toy", replay=100, run_code=True).failures == []


def test_changed_prompts_recheck_a_share_on_the_new_rows_alone(prompts):
    first = run(guessing(prompts))
    toy.write(prompts, toy.rows(3100))
    second, opened = run(guessing(prompts)), autotune.load("toy").run
    before, after = opened.history.threshold_tests
    assert (after.look.level, second.confidence_threshold) == (before.look.level, first.confidence_threshold)
    assert after.scored.n_eval == 17 * (second.n_holdout - first.n_holdout) > 0
    assert autotune.audit("toy").failures == []


def test_a_student_with_no_confidence_has_no_share(prompts):
    result = run(toy.config(prompts, budget={"traces": 16}))
    assert result.confident_share is None and not autotune.load("toy").run.history.calibrations
    assert not autotune.load("toy").predict(["kind 0"])[0]["confident"]


def test_the_model_cards_code_gives_the_same_confidence(tiny_lm, monkeypatch):
    rows = [{"question": f"{i} mod 2?", "reasoning": "Hm.", "answer": str(i % 2)} for i in range(100)]
    student = {"kind": "huggingface", "model": str(tiny_lm), "learning_rate": 0.01, "max_new_tokens": 16}
    tuned = autotune.load(run(toy.config(toy.write("p.jsonl", rows), student=student, phases=1)).path)
    tuned.result.confident_share, tuned.result.confident_error_bound = 0.7, 0.04
    tuned.result.confidence_threshold = 0.123456789
    export_model(tuned, Path("merged"), merged=True)
    card, names = Path("merged/README.md").read_text(), {}
    assert "**70%** of prompts with at most **4%** error" in card and "`0.123456789`" in card
    monkeypatch.chdir("merged")
    exec(re.search(r"```python\n(.*)```", card, re.DOTALL)[1], names)
    confidence = names["respond_with_confidence"]("77 mod 2?")[1]
    for factor, expected in ((0.99, True), (1.01, False)):
        tuned.predictor.threshold = factor * confidence
        assert tuned.predict(["77 mod 2?"])[0]["confident"] is expected


TABLE = automaton(budget={"traces": 16})


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", str(tmp_path_factory.mktemp("shared")))
        result = run(TABLE)
    assert not result.certified and result.confident_share
    return Path(result.path)


@pytest.mark.parametrize("kind", ["calibrated", "thresholdlook", "thresholdscored"])
def test_a_run_resumes_exactly_at_each_step_of_its_share(shared, kind, home):
    drop_steps_from(shutil.copytree(shared, home / "runs/run"), kind)
    assert substance(run(TABLE).path) == substance(shared)


def assert_found(shared, pattern, columns):
    [file] = shared.glob(f"steps/*-{pattern}.parquet")
    for column in columns or pl.read_parquet(file).drop("finished_at", "seconds").columns:
        with copy_of(shared) as path:
            change_value(path / file.relative_to(shared), column, 0)
            reseal(path)
            assert not autotune.audit(path).passed, column


@pytest.mark.parametrize("kind", ["calibration", "calibrated", "thresholdlook", "thresholdscored"])
def test_the_audit_recomputes_each_field_of_a_share(shared, kind):
    assert autotune.audit(shared).passed
    assert_found(shared, f"{kind}/record", None)


@pytest.mark.usefixtures("later_version")
@pytest.mark.parametrize(
    ("pattern", "columns"),
    [
        ("calibrated/confidences", ["id", "n_rollouts"]),
        ("thresholdlook/record", ["thresholds", "look_delta", "level", "is_recheck"]),
        ("thresholdscored/record", ["n_confident", "n_wrong", "error_bounds"]),
        ("thresholdscored/confidences", ["id", "confidence"]),
    ],
)
def test_a_later_version_still_checks_a_shares_bound(shared, pattern, columns):
    assert autotune.audit(shared).passed
    assert_found(shared, pattern, columns)


def test_forged_confidences_show_to_a_replay(shared, home, monkeypatch):
    def knowing(self, inputs, traces):
        return np.where(np.array(self.problem.solve(inputs)) == np.array(traces), 0.0, -9.0)

    drop_steps_from(shutil.copytree(shared, home / "runs/run"), "thresholdscored")
    with monkeypatch.context() as patch:
        patch.setattr(Table, "log_probs", knowing)
        run(TABLE)
    assert autotune.audit("run").passed
    assert "thresholdscored/confidences" in json.dumps(autotune.audit("run", replay=10).failures)
