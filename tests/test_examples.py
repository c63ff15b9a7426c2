"""examples/make_data.py, on small sources in the original formats."""

import importlib.util
import io
import json
import subprocess
import tarfile
import threading
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import ROOT, rows_of

import autotune
from autotune.config.loading import load_config
from autotune.types import Prompt
from autotune.verifiers import build_verifier
from autotune.verifiers.grader import Grader

STORIES = (
    "1 Ann went to the barn.\n"
    "2 Where is Ann? \tbarn\t1\n"
    "3 Ann took the key.\n"
    "4 Where is the key? \tbarn\t3 1\n"
    "1 Bo went to the shed.\n"
    "2 Where is Bo? \tshed\t1\n"
)
LONG_STORY = "".join(f"{i} Cy went to room {i}.\n" for i in range(1, 10)) + "10 Where is Cy? \t9\t9\n"
OTHER_STORY = "1 Di went to the loft.\n2 Where is Di? \tloft\t1\n"


@pytest.fixture
def make_data(monkeypatch):
    spec = importlib.util.spec_from_file_location("make_data", ROOT / "examples" / "make_data.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.BABI_TEST_ROWS = script.STEPGAME_TEST_ROWS = 1
    script.BABI_UNUSED_ROWS = script.STEPGAME_UNUSED_ROWS = 0

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["make_data.py", *arguments, "--out", "data"])
        script.main()

    return run


def test_babi_has_each_short_question_once_where_the_examples_look_for_it(make_data):
    files = {
        "en-10k/qa2_two-supporting-facts_train.txt": STORIES + LONG_STORY,
        "en-10k/qa2_two-supporting-facts_test.txt": STORIES,
        "en-10k/qa3_three-supporting-facts_train.txt": OTHER_STORY,
        "en/qa2_two-supporting-facts_train.txt": OTHER_STORY,
    }
    with tarfile.open("babi.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"tasks_1-20_v1-2/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))

    make_data("babi", "--babi-source", "babi.tar.gz")
    train, test = pl.read_parquet("data/babi/train.parquet"), pl.read_parquet("data/babi/test.parquet")
    assert train.columns == ["question", "reasoning", "answer", "task"] and len(test) == 1
    assert sorted(train.rows() + test.rows()) == [
        (
            "Ann went to the barn. Ann took the key. Where is the key?",
            "Ann took the key. Ann went to the barn.",
            "barn",
            2,
        ),
        ("Ann went to the barn. Where is Ann?", "Ann went to the barn.", "barn", 2),
        ("Bo went to the shed. Where is Bo?", "Bo went to the shed.", "shed", 2),
    ]
    for name in ("babi.toml", "babi-self.toml"):
        path = tomllib.loads((ROOT / "examples" / name).read_text())["prompts"]["path"]
        answers = rows_of(path)
        assert (
            answers.select("answer", pl.col("traces").list.first()).rows() == train.select("answer", "reasoning").rows()
        )


def test_stepgame_gets_the_path_between_its_agents_as_a_trace(make_data, tmp_path):
    def problem(story, one, other, label):
        return {"story": story, "question": f"Where is {one} from {other}?", "label": label}

    by_hops = {
        1: [
            problem(["A is over B."], "B", "A", "below"),
            problem(["C is west of D."], "C", "D", "left"),
            problem(["A is placed at the bottom of B."], "A", "B", "above"),
        ],
        2: [problem(["E is over F.", "F is placed at the bottom of G."], "E", "F", "above")],
        3: [problem(["Z is west of Q.", "X is over Y.", "Y is west of Z."], "Z", "X", "lower-right")],
    }
    for hops, problems in by_hops.items():
        for part in ("train", "test"):
            (tmp_path / f"qa{hops}_{part}.json").write_text(json.dumps(dict(enumerate(problems))))

    make_data("stepgame", "--stepgame-source", str(tmp_path))
    assert sorted(pl.read_parquet("data/stepgame/*.parquet").select("reasoning", "answer", "hops").rows()) == [
        ("B below A (0,-1).", "below", 1),
        ("C left D (-1,0).", "left", 1),
        ("Z right Y (1,0). Y below X (1,-1).", "lower-right", 3),
    ]


def test_gsm8k_is_downloaded_and_its_solutions_become_graded_rows(make_data, tmp_path):
    problem = json.dumps({"question": "2 and 3?", "answer": "2+3=5\n#### 5"}) + "\n"
    solutions = {
        "question": "2 and 3?",
        "ground_truth": "2+3=5\nA: 5",
        "6b_finetuning": {"is_correct": False, "solution": "A: 6"},
        "175b_finetuning": {"is_correct": False, "solution": "A: 7"},
        "175b_verification": {"is_correct": True, "solution": "A: 5"},
    }
    Path("train.jsonl").write_text(problem * 2)
    Path("test.jsonl").write_text(problem)
    Path("example_model_solutions.jsonl").write_text(json.dumps(solutions) + "\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        make_data("gsm8k", "--gsm8k-source", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert Path("data/gsm8k/train.jsonl").read_text() == problem * 2
    assert Path("data/gsm8k/test.jsonl").read_text() == problem
    assert pl.read_ndjson("data/gsm8k/graded.jsonl").to_dicts() == [
        {"question": "2 and 3?", "answer": "5", "response": "A: 6", "correct": False},
        {"question": "2 and 3?", "answer": "5", "response": "A: 5", "correct": True},
    ]


def test_a_missing_source_is_named(make_data):
    with pytest.raises(SystemExit, match="Cannot read absent"):
        make_data("babi", "--babi-source", "absent")


def test_snips_requests_become_calls_that_the_example_reads(make_data, tmp_path):
    intents = "AddToPlaylist BookRestaurant GetWeather PlayMusic RateBook SearchCreativeWork SearchScreeningEvent"

    def request(i, *slots):
        return {"data": [{"text": f"Play  {i} "}, *({"text": "x ", "entity": slot} for slot in slots)]}

    for number, intent in enumerate(intents.split()):
        requests = [*(request(f"{number}-{i}", "artist") for i in range(150)), request("twice", "sort", "sort")]
        (tmp_path / intent).mkdir()
        for name in (f"train_{intent}_full.json", f"validate_{intent}.json"):
            (tmp_path / intent / name).write_text(json.dumps({intent: requests}))
    make_data("snips", "--snips-source", str(tmp_path))
    found = autotune.plan(ROOT / "examples/snips.toml", {"prompts.path": tmp_path / "data/snips", "student": toy.Blank})
    assert found.n_prompts == 50 and json.loads(found.preview.trace)["arguments"] == {"artist": "x"}


def test_clinc_has_each_request_once_and_none_of_the_test_rows(make_data, tmp_path):
    parts = {"train": [["a", "x"], ["b", "y"]], "val": [["a", "z"], ["c", "x"]], "test": [["b", "y"]]}
    (tmp_path / "full.json").write_text(json.dumps(parts | {"oos_train": [["d", "oos"]]}))
    make_data("clinc", "--clinc-source", "full.json")
    assert sorted(rows_of(tmp_path / "data/clinc/train.csv").select("prompt", "answer").rows()) == [
        ("a", "x"),
        ("c", "x"),
    ]


@pytest.mark.skipif(
    subprocess.run("bwrap --unshare-all --ro-bind / / true", shell=True).returncode, reason="needs bubblewrap"
)
def test_code_is_run_against_its_tests_and_cannot_reach_the_users_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    config = load_config(ROOT / "examples/unit_tests/autotune.toml")
    row = rows_of(config.prompts.path, config.verifier, template=config.prompts.template).row(0, named=True)
    right, mine = "def double(n):\n    return 2 * n", toy.write(tmp_path / "mine", [])
    programs = {
        right: "correct",
        f"import os\nassert not os.path.exists({str(mine)!r}) and 'SECRET' not in os.environ\n{right}": "correct",
        right.replace("2 * n", "4"): "wrong",
        "raise SystemExit(0)": "wrong",
        "while True: pass": "wrong",
    }
    prompts = [Prompt(0, 0, row["prompt"], extra=json.loads(row["extra"]))] * len(programs)
    replies = [f"So:\n```python\n{program}\n```" for program in programs]
    assert Grader(build_verifier(config.verifier, config.folder)).of_replies(prompts, replies) == [*programs.values()]
