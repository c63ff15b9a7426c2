"""Answers that are values, queries, programs and tool calls."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import toy
from helpers import ROOT, run
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.config.verifier import VerifierConfig
from autotune.errors import AutoTuneError, InputError, RunWarning
from autotune.storage.run import Run
from autotune.types import Prompt
from autotune.verifiers import build_verifier
from autotune.verifiers.grader import Grader

CASES = [json.loads(line) for line in (ROOT / "tests/cases/answers.jsonl").read_text().splitlines()]
CALL = '{"name": "f", "arguments": {"n": 2}}'


def built(kind, **keys):
    return build_verifier(VerifierConfig(kind=kind, **keys), ROOT / "tests")


def verdicts(verifier, gold, *replies):
    return Grader(verifier).of_replies([Prompt(0, 0, "", gold)] * len(replies), replies)


@pytest.mark.parametrize("kind", sorted({case["verifier"] for case in CASES}))
def test_replies_as_real_models_write_them(kind):
    verifier, cases = built(kind), [case for case in CASES if case["verifier"] == kind]
    assert [c for c in cases if (verdicts(verifier, c["answer"], c["response"]) == ["correct"]) != c["correct"]] == []


@pytest.mark.parametrize(
    "thought",
    [
        "<thinking>{}</thinking>",
        "{}</think>",
        "<Thought>{}</Thought>",
        "```thinking\n{}\n```\n",
        "Thinking...\n{}\n...done thinking.",
        "◁think▷{}◁/think▷",
        "<|begin_of_thought|>{}<|end_of_thought|>",
        "<|channel>thought\n{}<channel|>",
        "analysis{}assistantfinal",
        "[THINK]{}",
        "<|channel|>analysis<|message|>{}",
    ],
)
@pytest.mark.parametrize("kind", ["number", "json", "text"])
def test_thinking_is_never_credited(kind, thought):
    reply = thought.format("So:\nAnswer: 8")
    assert "correct" not in verdicts(built(kind), "8", reply, f"{reply}I cannot tell.")


@pytest.mark.parametrize(
    ("kind", "gold", "right", "wrong"),
    [
        ("number", "40", ["Answer: 40%", "Answer:\n```\n40\n```", "```\n40\n```", "Answer: 40</s>"], ["Answer: 0.4"]),
        ("number", "5", ['Answer: 5\n```python\nprint("Answer: 6")\n```'], ["Answer: 5, which is wrong"]),
        ("math", r"33\frac{1}{3}\%", [r"\boxed{\frac{100}{3}}"], [r"\boxed{\frac{1}{3}}"]),
        ("exact", "no answer: yet", ["<answer>no answer: yet</answer>"], ["<answer>yet</answer>"]),
        ("choice", "B", [r"$\boxed{\text{Answer: B}}$"], ["Answer: B. x or (c) y", "The answer is (B) and (D)."]),
        ("choice", "A, C", ["Answer: CA", "The answer is (A) and (C)."], ["Answer: A", "Answer: A or C"]),
        ("exact", "] }", ["Answer: ] }"], ["Answer: ]"]),
        ("number", "9 (apples)", ["Answer: 9"], ["Answer: 9 pears"]),
        ("text", "5", ["```python\nprint(5)\n```\nIt prints:\n```\n5\n```"], []),
        ("text", "1 2\n3 4", ["Answer: 1 2\n3 4\nI hope this helps.", "```\n1  2\n3 4\n```"], ["Answer: 1 2 3 4"]),
        (
            "json",
            CALL,
            [
                f"[TOOL_CALLS][{CALL}]",
                '<|python_tag|>{"name": "f", "parameters": {"n": 2.0}}',
                '{"type": "function", "function": {"name": "f", "arguments": "{\\"n\\": 2}"}}',
                f'Not {{"n": 1}}.\n**Answer:** `{CALL}`. I hope this helps!',
                f"```json\n{CALL}\n```\nThe answer is valid JSON.",
                f"<answer>\n```json\n{CALL}\n```\n</answer>",
                f"Here it is:\n{CALL}\nSources:\n[1] A book",
                f"```json\n{CALL}\n```\n#### Explanation\nIt fits.",
                f'The schema:\n```json\n{{"type": "object"}}\n```\nSo:\n{CALL}',
                f"<|START_RESPONSE|>{CALL}<|END_RESPONSE|>",
                '{"type": "function", "name": "f", "parameters": {"n": 2, "unused": null}}',
                '<function=f>{"n": 2}</function>',
                '[TOOL_CALLS]f[ARGS]{"n": 2}',
                "<tool_call>\n<function=f>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
                '<|channel|>analysis<|message|><|end|><|channel|>commentary to=functions.f json<|message|>{"n":2}',
            ],
            [
                CALL.replace("2", '"2"'),
                CALL.replace('"n": 2', '"n": 1, "n": 2'),
                f'{{"outer": {CALL}',
                f'{{\n"outer":\n{CALL},\n"b": x}}',
                f'Answer: {CALL} or {{"name": "g"}}',
                f"```json\n{CALL}\n```\nNo:\n```json\n{{broken\n```",
                f"<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>",
                f"It is not {CALL} at all.",
                f'{{"name": "g", "arguments": {{}}}}\n{CALL}',
                f"Maybe:\n{CALL}\nNo, rather:\n{CALL[:-2]}",
                "[" * 50_000,
            ],
        ),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_verifier_finds_its_own_kind_of_answer(kind, gold, right, wrong):
    found = verdicts(built(kind), gold, *right, *wrong)
    assert [reply for reply, verdict in zip(right + wrong, found, strict=True) if verdict == "correct"] == right


AWKWARD = st.lists(
    st.sampled_from(
        ["```", "</think>", "<think>", "Answer: ", "</tool_call>", "</answer>", "<function=f>", '"', "\n", "{"]
    )
).map("".join)
VALUES = st.recursive(
    AWKWARD | st.integers() | st.booleans(), lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner)
)


@given(
    st.dictionaries(AWKWARD, VALUES, min_size=1),
    st.sampled_from(["{}", "So.\nAnswer: {}", "<think>x</think>```json\n{}\n```", "<tool_call>\n{}\n</tool_call>"]),
    st.sampled_from([None, 2]),
)
def test_any_json_arrives_whole_whatever_its_strings_say(value, form, indent):
    reply = form.format(json.dumps(value, indent=indent, sort_keys=True))
    assert verdicts(built("json"), json.dumps(value), reply) == ["correct"]


CODE = 'def f(x):\n    """The answer is 5."""\n\n    return x  # Answer: x'


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"Try:\n```python\n{CODE}\n```\nIt prints:\n```\n5\n```\nThe answer is found by returning.", CODE),
        (f"<answer>\n{CODE}\n</answer>", CODE),
        ("Answer: def f(x):\n    return x\nThat is all of it.", "def f(x):\n    return x"),
        ("def f(x):\n    return x", "def f(x):\n    return x"),
        ("```python\nprint(5)\n```\nAnswer: **5**.", "5"),
        ("```python\nprint(5)\n```\nSo it is \\boxed{5}.", "5"),
        ("```python\nprint(5)\n```\nSo the answer is 5.", "5"),
        (f"```python\n{CODE}\n```\n```python\nprint(f(1))\n```\n```bash\npython f.py\n```", CODE),
        (CODE, CODE),
        ("Answer: 5\nHope this helps!", "5"),
        ('Answer: {\n"a": "the answer is 5"}', '{\n"a": "the answer is 5"}'),
        (f"<tool_call>{CALL}</tool_call>", CALL),
    ],
)
def test_a_python_verifier_gets_the_answer_whole(reply, answer):
    assert built("python", function="toy:check").shown(reply) == answer


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a #1.db")) as connection, connection:
        connection.execute("CREATE TABLE t (n INTEGER, name TEXT)")
        connection.executemany("INSERT INTO t VALUES (?, ?)", [(n, f"n{n % 50}") for n in range(101)])
    return path


def test_sql_compares_rows_and_order_only_where_gold_has_one(database):
    sql, names = built("sql", database=database, timeout=0.3), "SELECT name FROM t"
    right = [
        f"```sql\n{names}\nORDER BY n DESC;\n```\nThis works.",
        "Answer: select name\nfrom t\nThis lists them all.",
        "It is:\nSELECT t.name\nFROM t",
        f"Answer: `{names}`.",
        f"The query is: {names};\nThe `FROM` clause names it.",
        f"<sql>{names}</sql>",
    ]
    assert set(verdicts(sql, names, *right)) == {"correct"}
    assert verdicts(sql, names, "SELECT DISTINCT name FROM t") == ["wrong"]
    assert verdicts(sql, f"{names} ORDER BY n", f"{names} ORDER BY -n", f"{names} ORDER BY n + 1") == [
        "wrong",
        "correct",
    ]
    assert verdicts(sql, f"SELECT name FROM ({names} ORDER BY n) -- order by", f"{names} ORDER BY -n") == ["correct"]
    assert verdicts(sql, "SELECT value FROM json_each('[1]')", "SELECT 1.0") == ["correct"]


def test_a_query_that_writes_fails_or_never_ends_is_wrong_and_changes_nothing(database):
    sql, before = built("sql", database=database, timeout=0.3), database.read_bytes()
    endless = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT"
    queries = ["DELETE FROM t", "DROP TABLE t", "ATTACH 'b.db' AS b", "VACUUM INTO 'b.db'", "-- nothing", "SELEC"]
    queries += [f"{endless} x FROM c", f"{endless} max(x) FROM c", "SELECT zeroblob(1e9)", "SELECT 1 WHERE 0; SELECT 2"]
    assert set(verdicts(sql, "SELECT n FROM t WHERE 0", *map(sql.statement, queries))) == {"wrong"}
    assert database.read_bytes() == before and not Path("b.db").exists()


@pytest.mark.parametrize("named", ["a #1.db", "{db_id}.db"])
def test_a_run_learns_queries_and_a_gold_query_that_fails_is_refused(database, named):
    rows = [
        {"question": r["question"], "query": f"SELECT n\nFROM t WHERE n = {r['answer']}", "db_id": "a #1"}
        for r in toy.rows(500)
    ]
    config = toy.config(toy.write("p.jsonl", rows), epsilon=0.3, teacher={"kind": "answers"})
    config["verifier"] = {"kind": "sql", "database": named}
    assert run(config).certified and autotune.audit("toy", run_code=True).failures == []
    assert autotune.load("toy").predict(["kind 0"])[0]["answer"] == "SELECT n\nFROM t WHERE n = 0"
    toy.write("p.jsonl", [*rows, rows[0] | {"question": "q", "query": "SELECT nope"}])
    with pytest.raises(InputError, match=r"row 501: .*no such column: nope"):
        run(config)


def test_the_teacher_is_told_the_databases_tables(database):
    assert "CREATE TABLE t (n INTEGER, name TEXT);" in built("sql", database=database).instruction


def test_a_student_on_whose_answers_the_verifier_raises_is_taught(prompts):
    def check(answer, row):
        return int(answer) == int(row["answer"]) and row["reply"].endswith(answer)

    with pytest.warns(RunWarning, match="raised ValueError"):
        result = run(toy.config(prompts, epsilon=0.2, verifier=check))
    assert result.certified and result.n_cot > 0 and autotune.audit("toy", run_code=True).failures == []


def test_a_verifier_that_hangs_on_the_students_answers_halts_the_run():
    def check(answer, row):
        while answer == "none":
            pass
        return answer == row["answer"]

    config = toy.config(toy.write("p.jsonl", toy.rows(14)), verifier={"function": check, "timeout": 0.05})
    with pytest.raises(AutoTuneError, match=r"no verdict on \d+ of \d+ of the student's answers: it timed out"):
        run(config | {"epsilon": 0.9, "split": {"validation": 1, "certificate": 2}})


def test_tools_reach_the_teacher_and_the_export_and_its_calls_are_answers(server):
    tool = {"name": "f", "description": "Look a number up.", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": tool}]

    def row(question, answer, **_):
        call = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"n": int(answer)})}}
        turns = [{"role": "system", "content": "Row's."}, {"role": "user", "content": question}]
        return {"messages": [*turns, {"role": "assistant", "content": None, "tool_calls": [call]}], "tools": tools}

    server.behave = lambda n: "tool_call"
    path = toy.write("p.jsonl", [row(**own) for own in toy.rows(600)])
    result = run(toy.config(path, epsilon=0.3, teacher=server.settings(system="Ours."), budget={"usd": 5}))
    assert result.certified and Run.open("toy").config.verifier.kind == "json"
    assert server.bodies[-1]["tools"] == tools
    assert server.bodies[-1]["messages"][0] == {"role": "system", "content": "Ours.\n\nRow's."}
    for name in ("t.parquet", "t.jsonl"):
        n_traces = autotune.export("toy", traces=name)["n_traces"]
        again = run(toy.config(path, epsilon=0.3, name=name), f"prompts.owned={name}")
        assert (again.n_owned, again.n_cot) == (n_traces, 0)
    exported = json.loads(Path("t.jsonl").read_text().splitlines()[0])
    assert exported["tools"] == tools and exported["messages"][-1]["content"].startswith("<tool_call>")
