"""Prompt files as people have them."""

import csv
import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import toy
from helpers import rows_of, run
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.commands.export import export_traces
from autotune.commands.init import init
from autotune.components import Components
from autotune.config.loading import load_config
from autotune.errors import InputError
from autotune.prompts.edition import read_edition
from autotune.prompts.sheet import Sheet
from autotune.storage.run import Run

TRICKY = [("Agent\u2028number?", "007"), ('A "price", please;\nnow', "1.50"), ("Namibia?", "NA"), ("=1+1 é", "null")]
ROWS = [{"question": q, "reasoning": "Because.", "answer": a} for q, a in TRICKY] + toy.rows(16)


def read(path, *overrides):
    found = read_edition(Components(load_config(toy.config(path), overrides), {}, None), Run(Path("unwritten")))
    return SimpleNamespace(edition=found.edition, tables={side: pl.concat(rows) for side, rows in found.sets.items()})


def delimited(rows, delimiter=",", header=None, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(row):
    return {
        "messages": [{"role": "user", "content": row["question"]}],
        "reasoning": row["reasoning"],
        "answer": row["answer"],
    }


FORMS = {
    "bom-crlf.jsonl": jsonl(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "number.jsonl": jsonl(ROWS).replace('"1.50"', "1.50").encode(),
    "repeats.jsonl": (jsonl(ROWS[::-1]) + jsonl(ROWS).replace(" number of", "\u00a0number of")).encode(),
    "chat.jsonl": jsonl(map(chat, ROWS)).encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": jsonl(ROWS).encode(),
    "plain.csv": delimited(ROWS).encode(),
    "windows.CSV": delimited(ROWS, lineterminator="\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": ("sep=;\nMy questions, 2027;;\n;;\n" + delimited(ROWS, ";") + ";;\n\n").encode(),
    "names.csv": delimited(ROWS, header=[" Problem", "SOLUTION", "Answer "], quoting=csv.QUOTE_ALL).encode(),
    "excel.tsv": delimited(ROWS, "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_clean_file_does(name):
    Path(name).write_bytes(FORMS[name])
    new_edition = read(name)
    assert new_edition.edition == read(toy.write("clean.jsonl", ROWS)).edition
    held = pl.concat(new_edition.tables[side] for side in ("pool", "validation", "certificate"))
    assert set(TRICKY) < set(held.select("prompt", "answer").iter_rows())


@pytest.mark.parametrize("path", ["shards [1]", "shards*/*"])
def test_shards_may_differ_in_form_and_column_order(path):
    (folder := Path("shards [1]")).mkdir()
    pl.DataFrame(ROWS[:7]).select("answer", Question="question", reasoning="reasoning").write_parquet(
        folder / "a.parquet"
    )
    (folder / "b.csv").write_text(delimited(ROWS[7:]))
    assert read(path).edition == read(toy.write("clean.jsonl", ROWS)).edition


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\x00\ufeff"), min_size=1, max_size=30).map(
    "x{}y".format
)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from([",", ";", "\t", None]))
def test_any_text_survives_the_round_trip(pairs, delimiter):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "p.csv" if delimiter else "p.jsonl")
        path.write_bytes((delimited(rows, delimiter) if delimiter else jsonl(rows)).encode("utf-8-sig"))
        sheet = Sheet(path)
    assert list(zip(sheet.inputs(), sheet.cells.pages[0].text("answer"), strict=True)) == pairs


def test_a_worked_solution_gives_the_answer_and_the_trace():
    rows = [
        {"question": "a", "answer": "9*2 = 18\n#### 1,018"},
        {"question": "b", "answer": r"So $\boxed{\frac{1}{2}}$."},
        {"question": "c", "answer": "5"},
    ]
    found = rows_of(toy.write(Path("p.jsonl"), rows)).select("answer", "traces").rows()
    assert found == [("1,018", [rows[0]["answer"]]), (r"\frac{1}{2}", [rows[1]["answer"]]), ("5", None)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.jsonl", jsonl(ROWS[:2]) + '{"question": "cut', r"p.jsonl, row 3: broken JSON"),
        ("p.jsonl", jsonl([*ROWS, ROWS[1] | {"answer": "2"}]), r"row 21: .* '2' here and '1.50' at .*row 2"),
        ("p.jsonl", jsonl([*ROWS, {"question": "q", "answer": " "}]), "row 21: the answer is empty"),
        ("p.jsonl", jsonl([*ROWS, {"answer": "1"}]), "row 21: the prompt in question is empty"),
        ("p.jsonl", jsonl([*ROWS, {"question": "q", "answer": ["1", "2"]}]), "row 21: .* is a list"),
        ("p.jsonl", jsonl([*ROWS, {"question": "q", "answer": "one\ntwo"}]), "row 21: .* against itself"),
        ("p.jsonl", jsonl([*ROWS, {"question": "q" * 1_000_001, "answer": "1"}]), "row 21: .* limit"),
        ("p.jsonl", jsonl([*ROWS, {"question": [{"role": "user"}], "answer": "1"}]), "row 21: a chat must"),
        (
            "p.jsonl",
            jsonl(ROWS) + '{"question": "half a character \\ud83d", "answer": "1"}',
            "row 21: it has half of a character",
        ),
        ("p.jsonl", '{"question": ' + "[" * 100_000 + "]" * 100_000 + "}", "row 1: .*nested"),
        (
            "p.jsonl",
            jsonl(row | {"problem": "x"} for row in ROWS),
            "question or problem. Its columns are: question, reasoning",
        ),
        (
            "p.jsonl",
            jsonl({"q": "x", "a": "y"} for _ in ROWS),
            "no column that looks like the prompt. Its columns are: q, a",
        ),
        ("p.jsonl", jsonl({"question": r["question"], "answer": "1"} for r in ROWS), "looks like the trace"),
        ("p.jsonl", jsonl(ROWS[:2]), "too few"),
        ("p.jsonl", "", "no rows"),
        ("p.csv", "question,answer\nfine,1\none, two,3\n", "row 3: it has more cells"),
        ("p.csv", 'question,answer\nfine,1\n"open,3\nnext,4\n', "row 3: a quoted cell"),
        ("p.parquet", "not Parquet at all", "Cannot read"),
        ("p.xlsx", "", "as a workbook"),
        ("p.jsonl.gz", "not zipped", "Cannot read"),
        ("p.docx", "", "Save it as one of"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused_with_their_place_and_cause(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read(name)


def test_a_group_and_the_groups_it_shares_a_prompt_with_stay_on_one_side():
    rows = [row | {"family": f"f{i % 200}"} for i, row in enumerate(toy.rows(2000))]
    rows += [rows[i] | {"family": f"f{i + 1}"} for i in range(0, 200, 2)]
    tables = read(toy.write("p.jsonl", rows), "prompts.group=family").tables
    pair = {row["question"]: int(row["family"][1:]) // 2 for row in rows}
    pool, validation, certificate = (
        [pair[p] for p in tables[side]["prompt"]] for side in ("pool", "validation", "certificate")
    )
    assert len({*pool, *validation, *certificate}) == len(set(pool)) + len(set(validation)) + len(certificate) == 100


def test_a_holdout_file_is_the_certificate_and_is_never_in_the_pool(prompts):
    new_edition = read(prompts, f"prompts.holdout={toy.write('h.jsonl', toy.rows(300, start=2900))}")
    assert (new_edition.edition.n_certificate, new_edition.edition.n_left_out) == (300, 100)
    assert not set(new_edition.tables["certificate"]["prompt"]) & set(new_edition.tables["pool"]["prompt"])


@pytest.mark.parametrize("name", ["owned.jsonl", "owned.parquet"])
def test_exported_traces_start_another_run_for_nothing(name, prompts):
    first = run(toy.config(prompts))
    assert export_traces(Run.open(first.path), Path(name)) == first.n_cot
    second = run(toy.config(prompts), "name=second", f"prompts.owned={name}")
    assert (second.certified, second.n_cot, second.n_owned) == (True, 0, first.n_cot)
    assert autotune.audit("second").failures == []


def test_owned_traces_that_are_held_out_or_wrong_are_not_learned(prompts):
    rows = [row | {"reasoning": "Answer: 999"} if i % 2 else row for i, row in enumerate(toy.rows(400))]
    result = run(toy.config(prompts), f"prompts.owned={toy.write('o.jsonl', rows)}", "budget.traces=0")
    pool = set(Run.open(result.path).editions[0].table("pool")["prompt"])
    assert set(toy.Memory.trained_on) == pool & {row["question"] for row in rows[::2]}


def test_init_writes_a_config_that_fits_the_file(prompts, tmp_path):
    init(prompts, tmp_path / "a.toml")
    config = load_config("a.toml")
    assert (config.epsilon, config.verifier.kind, config.teacher.kind, config.prompts.path) == (
        0.05,
        "number",
        "recorded",
        prompts,
    )
    with pytest.raises(InputError, match="exists already"):
        init(prompts, tmp_path / "a.toml")


def test_a_tsv_without_quoting_and_a_header_inside_a_cell_are_read_as_typed():
    Path("p.tsv").write_text('question\tanswer\n"Hamlet" is by whom?\tShakespeare\n')
    Path("p.csv").write_text('question,answer\n"Fill in\nquestion,answer,solution\nrows",1\n')
    assert Sheet(Path("p.tsv")).inputs() == ['"Hamlet" is by whom?']
    assert Sheet(Path("p.csv")).inputs() == ["Fill in\nquestion,answer,solution\nrows"]


def test_a_stray_quote_in_a_tsv_does_not_swallow_rows():
    Path("p.tsv").write_text('question\tanswer\n"To be is by?\tShakespeare\n1+1?\t2\nInches in 12"\t12\n')
    Path("code.tsv").write_text('question\tanswer\n"def f():\n\treturn 1"\t1\n')
    with pytest.raises(InputError, match="row 2: a cell begins with a quote"):
        Sheet(Path("p.tsv"))
    assert Sheet(Path("code.tsv")).inputs() == ["def f():\n\treturn 1"]


def test_rows_without_a_recorded_trace_are_skipped():
    rows = [row | {"reasoning": ""} if i % 20 else row for i, row in enumerate(toy.rows(4000))]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.3)
    assert "has no trace" in autotune.plan(config).notes[0]
    assert run(config).certified and autotune.audit("toy").passed
