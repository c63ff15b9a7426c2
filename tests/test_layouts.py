"""What a file's columns mean: questions in parts, options, chats, and where data is kept."""

import gzip
import json
import random
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import polars as pl
import pytest
import toy
from fake_openai import KEY
from helpers import ROOT, rows_of, run
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune.commands.init import init
from autotune.config.loading import load_config
from autotune.errors import InputError, RunWarning
from autotune.prompts import spill
from autotune.prompts.identifiers import canonical_ids, hashes, text_ids
from autotune.storage.run import Run

CASES = ROOT / "tests/cases/files"
DOUBLED = "What is 20 doubled?"
TWO = f"{DOUBLED}\n\nA. 7\nB. 40"


def first_row(path, *overrides, **flags):
    Path("a.toml").unlink(missing_ok=True)
    written = init(Path(path), Path("a.toml"), overrides=overrides, **flags)
    load_config("a.toml")
    return written.preview.student[-1]["content"], written.preview.gold, written.preview.verifier


def read(*rows, **keys):
    return rows_of(toy.write("p.jsonl", rows), **keys).select("prompt", "answer").rows()


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "body_question.json": ("Ana has 5 pens and loses 2.\n\nHow many pens does Ana have?", "3.0", "number"),
        "body_repeated_question.jsonl": ("There are 5 pens and 2 are lost.\n\nHow many pens are left?", "3", "number"),
        "choices_index_gold.jsonl": (f"{DOUBLED}\n\nA. 7\nB. 9\nC. 40\nD. 11", "C", "choice"),
        "option_columns.csv": ("Which of these is a multiple of 11?\n\nA. 1\nB. 22\nC. 3\nD. 5", "B", "choice"),
        "empty_passage_not_options.jsonl": (TWO, "B", "choice"),
        "gold_in_correct.jsonl": (TWO, "B", "choice"),
        "stem_choices.jsonl": (TWO, "B", "choice"),
        "alpaca_empty_input.jsonl": (DOUBLED, "40", "number"),
        "sharegpt.jsonl": (DOUBLED, "40", "number"),
        "verl.parquet": (DOUBLED, "40", "number"),
        "rows_under_a_key.json": (DOUBLED, "40", "number"),
        "same_text_twice.jsonl": (DOUBLED, "40", "number"),
        "one_item_list.jsonl": (DOUBLED, "40", "number"),
        "null_answer_beside_label.jsonl": ("Is 0 odd? (A) yes (B) no", "B", "choice"),
        "boolean_gold.jsonl": ("Is 20 even?", "true", "exact"),
        "chat_gold_with_bangs.jsonl": ("What is 0 plus 30?", "30", "number"),
    }.items(),
)
def test_published_shapes_are_read_unaided(name, expected):
    assert first_row(CASES / name) == expected
    has_traces = name.startswith(("alpaca", "sharegpt", "gold_in", "chat"))
    assert load_config("a.toml").teacher.kind == ("recorded" if has_traces else "openai")


def test_a_doubtful_reading_is_shown_and_a_flag_settles_it(call):
    assert "do not see these columns: Numbers" in call("init", CASES / "numbers_column.csv")[1]
    assert first_row(CASES / "numbers_column.csv", prompt="{Question} ({Numbers})")[0].endswith("left ? (5 2)")
    assert "If target is an input" in call("init", CASES / "target_is_an_input.jsonl", "-o", "b.toml")[1]
    with pytest.raises(InputError, match=r"prompts\.columns"):
        first_row(CASES / "headerless.csv")
    named = first_row(CASES / "headerless.csv", "prompts.columns=question,A,B,C,D,answer")
    assert named == (f"{DOUBLED}\n\nA. 7\nB. 40\nC. 9\nD. 11", "B", "choice")


@pytest.mark.parametrize(
    "row",
    [
        {"options": ["x", "y"], "answer": "y"},
        {"options": ["x", "y"], "answer": "(b)"},
        {"options": ["a) x", "b) y"], "answer": 2},
        {"options": "['x', 'y']", "answer": "1"},
        {"options": {"A": "x", "B": "y", "C": None}, "answer": "Y"},
        {"choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answerKey": "2"},
        {"option1": "x", "option2": "y", "answer": "2"},
        {"sol1": "x", "sol2": "y", "label": "y"},
        {"opa": "x", "opb": "y", "cop": 1},
        {"target_scores": {"y": 1, "x": 0}},
    ],
    ids=str,
)
def test_options_in_any_form_are_lettered(row):
    assert read({"question": "q"} | row) == [("q\n\nA. x\nB. y", "B")]


def test_a_gold_that_names_no_option_or_two_is_refused():
    rows = [{"question": f"q{i}", "choices": ["2", "0", "1"], "answer": i} for i in range(3)]
    with pytest.raises(InputError, match="text or its number"):
        read(*rows)
    assert [gold for _, gold in read(*rows, answer_is="text")] == ["B", "C", "A"]
    with pytest.raises(InputError, match="row 3: the gold answer 'E' is not the label"):
        read(*(row | {"answer": gold} for row, gold in zip(rows, "ABE", strict=True)))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Add 5 to it.", "input": "5", "output": "#### 1"}, "Add 5 to it.\n\n5"),
        ({"context": ["One.", "Two."], "question": "q", "answers": {"text": ["1", "1"]}}, "One.\nTwo.\n\nq"),
        ({"passage": "It is so.", "question": "It is so. Why?", "answer": 1}, "It is so. Why?"),
        ({"instruction": "q", "output": "<think>Hm.</think>\n1"}, "q"),
        ({"instruction": "q", "output": '{"reasoning": "Hm.", "answer": 1}'}, "q"),
        ({"premise": "p", "hypothesis": "h", "label": 1}, "p\n\nh"),
        ({"question": "q", "a": 5, "b": 6, "answer": 1}, "q"),
    ],
)
def test_the_parts_of_a_question_are_joined_once(row, prompt):
    assert read(row) == [(prompt, "1")]


def test_a_template_reaches_nested_columns_and_nothing_else():
    row = {"doc": {"lines": ["{x}", "b"]}, "My Text": "t", "options": ["x", "y"], "meta": {"gold": 1}}
    found = read(row, template="{doc.lines[0]} {{{my text}}}\n{options}", answer="meta.gold")
    assert found == [("{x} {t}\nA. x\nB. y", "B")]
    for unknown in ("{story}", "{doc.words}", "{doc.__class__}", "{}"):
        with pytest.raises(InputError, match=r"no such column. Its columns are: doc, My Text"):
            read(row, template=unknown, answer="meta.gold")


@pytest.mark.parametrize(
    ("golds", "delimiter", "expected"),
    [
        (["2,125", "0,5", "1.200,50", "3"], ";", ["2.125", "0.5", "1200.50", "3"]),
        (["2,125", "12,5"], ",", ["2.125", "12.5"]),
        (["2,125", "0.5"], ";", ["2,125", "0.5"]),
        (["2,125", "3"], ",", ["2,125", "3"]),
        (["2,5", "1,2,3"], ",", ["2,5", "1,2,3"]),
        (["2,125", "3"], ";", None),
    ],
)
def test_a_decimal_comma_is_not_a_thousands_separator(golds, delimiter, expected):
    pl.DataFrame({"question": golds, "answer": golds}).write_csv("p.csv", separator=delimiter)
    if expected is None:
        with pytest.raises(InputError, match=r"prompts\.decimal"):
            rows_of("p.csv")
    assert rows_of("p.csv", decimal=None if expected else ",")["answer"].to_list() == (expected or ["2.125", "3"])


ROWS = [{"question": f"q{i}", "answer": answer} for i, answer in enumerate(["007", "1.5", "40%"])]
OTHERS = [{"question": "other", "answer": "1"}]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for cells in (["My questions"], [], ["Question", "Answer"], *rows):
            sheet.append(cells)
        sheet["B4"].number_format, sheet["B6"].number_format = "000", "0%"
    book.save(path)


def keep(form):
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(OTHERS))
    match form:
        case "p.jsonl.gz":
            Path(form).write_bytes(gzip.compress(toy.write(Path("p"), ROWS).read_bytes()))
        case "p.csv.gz":
            Path(form).write_bytes(gzip.compress(pl.DataFrame(ROWS).write_csv().encode("utf-8-sig")))
        case "p.xlsx":
            workbook(form, train=[["q0", 7], ["q1", 1.5], ["q2", 0.4]], test=[["other", "1"]])
        case "p.arrow":
            pl.DataFrame(ROWS).write_ipc(form)
        case "saved":
            both.save_to_disk(form)
        case "p.json":
            Path(form).write_text(json.dumps({"version": 1, "train": ROWS, "test": OTHERS}))
        case "folder" | "hf:acme/sums":  # the library takes a folder here for the Hub's data set of that name
            for split, rows in both.items():
                rows.to_parquet(f"{form.removeprefix('hf:')}/data/{split}-00000-of-00001.parquet")


@pytest.mark.parametrize(
    "form", ["p.jsonl.gz", "p.csv.gz", "p.arrow", "p.xlsx", "saved", "p.json", "folder", "hf:acme/sums"]
)
def test_data_is_read_where_it_is_kept_and_splits_are_not_merged(form, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    keep(form)
    assert rows_of(form).select(question="prompt", answer="answer").to_dicts() == ROWS
    if not form.endswith((".gz", ".arrow")):
        assert rows_of(f"{form}#test")["prompt"].to_list() == ["other"]
    with pytest.raises(InputError, match="no part"):
        rows_of(f"{form}#dev")


def test_a_class_label_is_read_by_its_name_and_the_teacher_is_told_the_labels():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    rows = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [1, 0] * 3}, features)
    rows.to_parquet("p.parquet")
    assert first_row("p.parquet") == ("a", "glad", "exact")
    assert load_config("a.toml").teacher.system.endswith("glad, sad")


@pytest.mark.parametrize("as_list", [False, True])
def test_of_several_recorded_traces_a_right_one_is_used(as_list):
    rows = [
        row
        | {"reasoning": None, "generations": ["Answer: 777", "It was cut", f"Yes. Answer: {row['answer']}", "#### 778"]}
        for row in toy.rows(600)
    ]
    rows = rows if as_list else [row | {"generations": one} for row in rows for one in row["generations"]]
    result = run(toy.config(toy.write("p.jsonl", rows), epsilon=0.3))
    assert result.certified and result.n_uncovered == 0
    assert Run.open(result.path).editions[0].table("pool")["trace"].str.starts_with("Yes").all()


def test_a_run_keeps_its_columns_and_verifier_and_predicts_with_them():
    rows = [{"body": row["question"], "question": "Well?", "label": f"{row['answer']}.0"} for row in toy.rows(900)]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.2, teacher={"kind": "python", "function": "toy:teacher"})
    first = run(config)
    assert first.certified and first.n_uncovered == 0 and Run.open("toy").config.verifier.kind == "number"
    toy.write("p.jsonl", [row | {"answer": "yes", "context": "New."} for row in rows])
    assert run(config).prompts_digest == first.prompts_digest
    assert autotune.load("toy").predict(Path("p.jsonl"))[0]["prompt"] == f"{rows[0]['body']}\n\nWell?"
    with pytest.raises(InputError, match="no column 'body'"):
        autotune.load("toy").predict([{"question": "Well?"}])


def test_a_column_that_the_models_do_not_see_is_never_left_out_silently():
    rows = [row | {"id": i, "hint": "h"} for i, row in enumerate(toy.rows(600))]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.3)
    with pytest.warns(RunWarning, match="do not see these columns: hint. If"):
        assert "columns: hint. If" in run(config).notes[0]
    assert run(config, "name=b", "prompts.template={question}").notes == []


def test_a_file_that_does_not_fit_in_memory_gives_the_same_run(monkeypatch):
    rows = toy.rows(3000)
    rows += [row | {"reasoning": "Answer: 999"} for row in random.Random(0).sample(rows, 500)]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.2)
    whole = Run.open(run(config).path).editions[0]
    monkeypatch.setattr(spill, "MEMORY_BYTES", 20_000)
    monkeypatch.setattr("autotune.prompts.formats.rows.BATCH_ROWS", 400)
    spilled = Run.open(run(config, "name=b").path).editions[0]
    assert spilled.record == whole.record and spilled.table("pool").equals(whole.table("pool"))


@given(st.lists(st.text(' \t\n\x0b\x1c\x85\u200b\u00a0\u202f12aZe\u0301ßﬁ.?。"}\\n', max_size=12), min_size=1))
@settings(max_examples=300)
def test_prompts_have_the_names_that_their_plain_definitions_give(texts):
    texts, spacing, ends = pl.Series(texts), r"(?:[\s\u200b]|\\[NRT])+", ".?!:;,。、؟۔।‽"
    stored = texts.str.strip_chars().str.replace_all("[\u00a0\u202f]", " ").str.normalize("NFC")
    folded = texts.str.normalize("NFKC").str.to_uppercase()
    for _ in range(2):
        folded = folded.str.replace_all(f"([0-9]){spacing}([0-9])", "${1}_${2}")
    folded = folded.str.replace_all(spacing, "").str.replace_all(rf'[{ends}]+"\}}', '"}').str.strip_chars_end(ends)
    assert text_ids(texts).equals(hashes(stored)) and canonical_ids(texts, True).equals(hashes(folded))


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "q", "context": "c", "answers": {"text": ["x"], "answer_start": [3]}}],
        [{"input": f"q{i}", "target": "A paragraph.", "target_scores": {f"x{i}": 0, "y": 1}} for i in range(2)],
        [{"question": {"stem": "q", "choices": [{"label": x, "text": x * 2} for x in "AB"]}, "answerKey": "B"}],
        [{"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "1"}}],
        [{"question": "q", "answer": {"a": 1, "b": None}}],
        [{"question": key, "answer": {"name": "f", "arguments": {key: "1"}}} for key in "xy"],
    ],
    ids=str,
)
def test_nested_rows_read_alike_from_a_typed_table_and_from_pandas_csv(rows):
    pd.DataFrame(rows).to_csv("p.csv", index=False)
    pd.DataFrame(rows).to_parquet("p.parquet")
    expected = read(*rows)
    assert [rows_of(name).select("prompt", "answer").rows() for name in ("p.csv", "p.parquet")] == [expected] * 2


def test_each_remedy_that_a_message_names_works():
    Path("remedies.py").write_text(
        "def any_item(answer, row): return answer in row['answer']\ndef reach(answer, row): return False"
    )
    path = toy.write("p.jsonl", [{"question": f"q{i}", "answer": ["x", "y"]} for i in range(5)])
    with pytest.raises(InputError, match="is a list"):
        first_row(path)
    assert first_row(path, answer="answer.0")[1] == "x"
    assert first_row(path, verifier="json")[1] == first_row(path, verifier="remedies:any_item")[1] == '["x", "y"]'
    assert first_row(CASES / "target_is_an_input.jsonl", verifier="remedies:reach")[2] == "remedies:reach"


def test_one_odd_gold_among_letters_is_named():
    rows = [{"input": f"q{i}", "target": "Monsters, Inc" if i == 70 else "(B)"} for i in range(100)]
    with pytest.raises(InputError, match="row 71: the gold answer 'Monsters, Inc'"):
        first_row(toy.write("p.jsonl", rows))


DATA = ROOT / "examples/data" if (ROOT / "examples/data/clinc").exists() else ROOT.parent / "shared/data"


@pytest.mark.parametrize(
    ("name", "told", "reply"),
    [
        ("mmlu-pro", "\nB. ", "So the answer is ({})."),
        ("clinc", "where_are_you_from", "It asks for that.\nAnswer: {}"),
        ("snips", "PlayMusic(album: string", "One call.\n```json\n{}\n```"),
    ],
)
def test_init_and_run_work_on_public_data(name, told, reply, server, monkeypatch):
    if not (DATA / name).exists():
        pytest.skip("needs the public data")
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    golds = dict(rows_of(DATA / name).select("prompt", "answer").iter_rows())
    server.reply = lambda prompt: reply.format(golds[prompt.rpartition("\n\nThink step")[0]])
    init(DATA / name, Path("a.toml"), overrides=[f"teacher.base_url={server.url}"])
    result = run("a.toml", "student.kind=python", "student.class=toy:Blank", "phases=1")
    assert result.n_cot == result.phases[0]["n_selected"] > 0 and result.n_uncovered == 0
    assert told in "".join(turn["content"] for turn in server.bodies[-1]["messages"])
