"""examples/make_data.py, on small sources in the original formats."""

import importlib.util
import io
import json
import tarfile
import threading
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT

from autotune.prompts.sheet import Sheet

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
    script.BABI_TEST_ROWS = 1
    script.BABI_UNUSED_ROWS = 0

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
        answers = Sheet(Path(path)).answers(required=True, with_traces=True)
        assert answers.rows() == train.select("answer", "reasoning").rows()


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
