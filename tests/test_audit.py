"""Tampering, from careless to careful."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import automaton, drop_steps_from, run
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune.errors import RecordError
from autotune.files import digest
from autotune.services.mlflow_mirror import MlflowMirror
from autotune.steps import preparing
from autotune.storage.journal import write_seal
from autotune.storage.run import Run
from autotune.students.table import Table


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", str(folder))
        prompts = toy.write(folder / "p.jsonl", toy.rows(1000))
        return [
            run(toy.config(prompts, epsilon=0.1), "student.class=toy:Hesitant").path,
            run(automaton(method="autotune", epsilon=0.2, weak_size=30, problem={"prompts": 3000})).path,
        ]


@contextmanager
def copy_of(path):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copytree(path, Path(folder, "moved")))


def reseal(path):
    previous = None
    for folder in sorted(path.glob("steps/*")):
        write_seal(folder, previous)
        previous = digest(folder / "seal.json")


def other_than(value, dtype):
    if dtype == pl.List:
        return [*value, other_than(None, dtype.inner)]
    return not value if dtype == pl.Boolean else (value or "") + "1" if dtype == pl.String else (value or 0) + 1


def change_value(file, column, i):
    rows = pl.read_parquet(file)
    values = rows[column].to_list()
    values[i] = other_than(values[i], rows[column].dtype)
    rows.with_columns(pl.Series(column, values, rows[column].dtype)).write_parquet(file)


def drop_row(file, i):
    pl.read_parquet(file).filter(pl.int_range(pl.len()) != i).write_parquet(file)


def test_sound_runs_pass_wherever_they_are(sound):
    for path in sound:
        with copy_of(path) as moved:
            assert autotune.audit(moved, replay=10**6, run_code=True).failures == []


@given(st.data())
def test_any_change_to_a_sealed_file_is_found(sound, data):
    with copy_of(data.draw(st.sampled_from(sound))) as path:
        files = sorted(file for file in path.glob("steps/**/*") if file.is_file())
        file = files[data.draw(st.integers(0, len(files) - 1))]
        rows = pl.read_parquet(file) if file.suffix == ".parquet" else []
        how = data.draw(st.sampled_from(["remove", "swap", *["value", "row"] * bool(len(rows))]))
        if how == "remove":
            file.unlink()
        elif how == "swap":
            shutil.copy(next(other for other in files[::-1] if digest(other) != digest(file)), file)
        elif how == "row":
            drop_row(file, data.draw(st.integers(0, len(rows) - 1)))
        else:
            change_value(file, data.draw(st.sampled_from(rows.columns)), data.draw(st.integers(0, len(rows) - 1)))
        assert file.relative_to(path).as_posix() in [failure["file"] for failure in autotune.audit(path).failures]


DERIVED = {
    "*-sampled/selected": None,
    "*-sampled/record": None,
    "*-sampled/retries": ["key", "prompt", "is_chat", "trace", "n_rollouts", "n_checks", "n_cut_off"],
    "*-plan/record": None,
    "*-ranked/record": None,
    "*-ranked/ranks": ["position", "id", "key", "consulted", "n_rollouts", "n_checks", "faulted"],
    "*-queried/record": None,
    "*-queried/asked": None,
    "*-queried/traces": ["key", "n_replies", "text", "usd"],
    "*-trained/examples": None,
    "*-measured/record": None,
    "*-measured/measurements": ["id", "correct", "passed", "n_rollouts"],
    "*-look/*": None,
    "*-scored/record": None,
    "*-scored/verdicts": ["id", "correct", "n_rollouts", "n_checks"],
    "*-stop/record": None,
}


@settings(max_examples=120)
@given(st.data())
def test_selections_counts_and_the_certificate_are_recomputed_not_trusted(sound, data):
    with copy_of(data.draw(st.sampled_from(sound))) as path:
        pattern = data.draw(st.sampled_from([name for name in DERIVED if any(path.glob(f"steps/{name}.parquet"))]))
        files = [file for file in sorted(path.glob(f"steps/{pattern}.parquet")) if len(pl.read_parquet(file))]
        rows = pl.read_parquet(file := files[data.draw(st.integers(0, len(files) - 1))])
        column = data.draw(
            st.sampled_from([None, *(DERIVED[pattern] or rows.drop("finished_at", "seconds", strict=False).columns)])
        )
        i = data.draw(st.integers(0, len(rows) - 1))
        change_value(file, column, i) if column else drop_row(file, i)
        reseal(path)
        assert not autotune.audit(path).passed


def test_a_consistent_forgery_shows_only_to_replay_and_to_mlflows_digest(monkeypatch):
    config = automaton(budget={"traces": 5})
    honest = run(config)
    MlflowMirror().sync(Run.open("run"))
    assert not honest.certified and "MLflow holds the same metrics" in autotune.audit("run", replay=10).checked[-1]

    drop_steps_from(Path(honest.path), "scored")  # to score the look again, with the answers to hand
    with monkeypatch.context() as patch:
        greedy = Table.greedy
        patch.setattr(
            Table, "greedy", lambda self, inputs: greedy(self, inputs)._replace(texts=self.problem.solve(inputs))
        )
        assert run(config).certified
    assert autotune.audit("run", mlflow=False).passed
    assert "stored models" in autotune.audit("run", replay=10, mlflow=False).failures[0]["rule"]
    assert "MLflow holds" in autotune.audit("run").failures[0]["rule"]


def test_no_code_that_a_folder_names_is_run_unless_asked(sound, tmp_path):
    (tmp_path / "planted.py").write_text(
        "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\nfrom toy import Hesitant"
    )
    with copy_of(sound[0]) as path:
        rows = pl.read_parquet(file := path / "steps/000000-configured/record.parquet")
        config = json.loads(rows["config"][0]) | {
            "folder": str(tmp_path),
            "student": {"kind": "python", "class": "planted:Hesitant"},
        }
        rows.with_columns(config=pl.lit(json.dumps(config))).write_parquet(file)
        reseal(path)
        assert "--run-code" in autotune.audit(path, replay=10).unchecked[0] and not (tmp_path / "ran").exists()
        assert autotune.audit(path, replay=10, run_code=True).passed and (tmp_path / "ran").exists()


def test_a_later_format_is_refused_by_name(sound):
    with copy_of(sound[0]) as path:
        seal = path / "steps/000000-configured/seal.json"
        seal.write_text(json.dumps(json.loads(seal.read_text()) | {"format": 99}))
        with pytest.raises(RecordError, match="Upgrade"):
            autotune.load(path)


@pytest.fixture
def later_version(monkeypatch):
    """A version with other constants, which reads answers otherwise."""
    versions = preparing.current_versions() | {"code": "later"}
    monkeypatch.setattr("autotune.auditing.audit.current_versions", lambda: versions)
    monkeypatch.setattr("autotune.curricula.growing.Counterexample.growth", 2.0)
    monkeypatch.setattr("autotune.verifiers.simple.Exact.judge", lambda *_: "wrong")


def test_an_honest_run_passes_the_audit_of_a_later_version(sound, later_version):
    for path in sound:
        report = autotune.audit(path, replay=10)
        assert report.passed and "decisions and verdicts" in report.unchecked[0]
        assert not any("verdict" in text or "plan" in text for text in report.checked)


@pytest.mark.parametrize(
    ("pattern", "column"),
    [
        ("*-ranked/ranks", "id"),
        ("*-ranked/record", "n_student"),
        ("*-sampled/selected", "key"),
        ("*-queried/asked", "key"),
        ("*-queried/record", "n_cot"),
        ("*-queried/record", "usd"),
        ("*-trained/examples", "key"),
        ("*-measured/measurements", "id"),
        ("*-measured/record", "n_wrong"),
        ("*-look/look", "id"),
        ("*-look/record", "look_delta"),
        ("*-look/record", "series"),
        ("*-scored/verdicts", "correct"),
        ("*-scored/record", "error_bound"),
        ("*-stop/record", "reason"),
    ],
)
def test_a_later_version_still_checks_counts_money_held_out_prompts_and_the_bound(
    sound, later_version, pattern, column
):
    with copy_of(sound[0]) as path:
        change_value(
            [f for f in sorted(path.glob(f"steps/{pattern}.parquet")) if len(pl.read_parquet(f))][-1], column, 0
        )
        reseal(path)
        assert not autotune.audit(path).passed
