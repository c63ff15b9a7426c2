"""Prompts with no gold answer: they join the pool, and nothing that is certified rests on them."""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import toy
from helpers import outcomes, run, substance

import autotune
from autotune.commands.export import export_traces
from autotune.commands.init import init
from autotune.commands.report import render
from autotune.curricula.growing import Uniform
from autotune.errors import InputError
from autotune.flows.schedule import firing
from autotune.storage.run import Run


def logs_of(rows):
    return [{"question": row["question"]} for row in rows]


@pytest.fixture
def config():
    """The labelled pool is too small to have the rarer kinds."""
    toy.write("gold.jsonl", toy.rows(1100))
    toy.write("logs.jsonl", logs_of(toy.rows(4000, start=10_000)))
    prompts = {"path": str(Path("gold.jsonl").resolve()), "unlabelled": str(Path("logs.jsonl").resolve())}
    return toy.config(
        "",
        prompts=prompts,
        epsilon=0.02,
        split={"validation": 500, "certificate": 500},
        teacher={"kind": "python", "function": "toy:teacher"},
        student={"kind": "python", "class": "toy:Guesser"},
        budget={"traces": 150},
    )


def side(result, name):
    return set(Run.open(result.path).editions[-1].table(name)["prompt"])


def test_logs_are_bought_where_the_student_is_unsure_and_at_random_by_uniform(config):
    ours, uniform = run(config), run(config, "name=uniform", "method=uniform")
    assert ours.n_unverified and uniform.n_unverified and uniform.n_student == 0
    assert ours.certified and ours.error < uniform.error / 2 and ours.n_cot <= uniform.n_cot
    for result in (ours, uniform):
        assert autotune.audit(result.path, replay=200, run_code=True).failures == []


def test_the_held_out_sides_are_those_of_the_labelled_file_alone(config):
    alone = run(config | {"name": "alone", "prompts": {"path": config["prompts"]["path"]}}, "budget.traces=0")
    held_out = side(alone, "validation") | side(alone, "certificate")
    respelled = [{"question": f"  {prompt.upper().rstrip('?')}"} for prompt in held_out]
    toy.write("logs.jsonl", [*respelled, *logs_of(toy.rows(1100)), *logs_of(toy.rows(300, start=10_000)) * 2])
    result = run(config)
    assert result.n_unlabelled == 300 and result.prompts_digest == alone.prompts_digest
    assert all(side(result, name) == side(alone, name) for name in ("validation", "certificate"))
    assert not {toy.item_of(prompt) for prompt, _ in toy.calls} & set(map(toy.item_of, held_out))


def test_unverified_traces_are_shown_as_such_beside_the_teachers_error(config, tmp_path):
    def teacher(prompt, sample):
        return "Answer: 1000" if random.Random(prompt).random() < 0.2 else toy.teacher(prompt, sample)

    result = run(config | {"teacher": teacher}, "method=uniform", "budget.traces=800", "epsilon=0.01")
    assert result.n_teacher_checked >= 80 and result.teacher_error == pytest.approx(0.2, abs=0.1)
    assert outcomes(result)["unverified"] == result.n_unverified > 0
    opened = Run.open(result.path)
    assert "unverified" in repr(result) and "the teacher's error" in repr(result) and "unverified" in render(opened)
    export_traces(opened, tmp_path / "traces.jsonl")
    exported = pl.read_ndjson(tmp_path / "traces.jsonl")
    assert (~exported["verified"]).sum() == result.n_unverified
    assert exported.filter(answer="1000")["verified"].unique().to_list() == [False]


def test_a_column_of_earlier_replies_is_no_gold_and_any_format_gives_the_same_run(config):
    expected = substance(run(config).path)
    pl.read_ndjson("logs.jsonl").with_columns(answer=pl.lit("5")).write_csv("logs.csv", include_bom=True)
    assert substance(run(config, "name=csv", f"prompts.unlabelled={Path('logs.csv').resolve()}").path) == expected


def test_a_learned_prompt_that_gains_gold_is_never_held_out(config):
    toy.write("logs.jsonl", logs_of(toy.rows(100, start=10_000)))
    first = run(config, "method=uniform", "budget.traces=1000")
    assert first.n_unverified == 100
    toy.write("gold.jsonl", [*toy.rows(1100), *toy.rows(12, start=10_000)])
    result = run(config, "method=uniform", "budget.traces=1000", "epsilon=0.1")
    assert not (side(result, "validation") | side(result, "certificate")) & set(toy.Memory.trained_on)
    assert result.n_cot == first.n_cot and autotune.audit(result.path).failures == []
    assert {row["question"] for row in toy.rows(100, start=10_000)} <= side(result, "pool")


def chat_teacher(prompt, sample):
    return toy.teacher(str(prompt), sample)


def as_chats(rows):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    turns.append({"role": "assistant", "content": "Hello"})
    return [
        {"messages": [*turns, {"role": "user", "content": r["question"]}, {"role": "assistant", "content": reply}]}
        for r in rows
        for reply in [f"Answer: {r['answer']}"]
    ]


@pytest.mark.parametrize("key", ["unlabelled", "owned"])
def test_a_held_out_question_in_a_longer_chat_is_not_learned(config, key):
    path = toy.write(Path("chats.jsonl").resolve(), as_chats([*toy.rows(1100), *toy.rows(5, start=10_000)]))
    prompts = {"path": config["prompts"]["path"], key: str(path)}
    result = run(
        config | {"prompts": prompts, "teacher": chat_teacher},
        "method=uniform",
        "student.class=toy:Dunce",
        "budget.traces=2000",
    )
    opened = Run.open(result.path)
    learned = {toy.item_of(prompt) for prompt in opened.trace_set.inputs.values()}
    assert "10004" in learned
    assert not learned & set(map(toy.item_of, side(result, "validation") | side(result, "certificate")))


def test_a_question_that_was_learned_in_a_chat_is_not_held_out_later(config):
    config["teacher"] = chat_teacher
    toy.write("logs.jsonl", as_chats(toy.rows(12, start=10_000)))
    assert run(config, "method=uniform", "budget.traces=1000").n_unverified == 12
    toy.write("gold.jsonl", [*toy.rows(1100), *toy.rows(12, start=10_000)])
    result = run(config, "method=uniform", "budget.traces=1000", "epsilon=0.1")
    assert max(int(toy.item_of(prompt)) for prompt in side(result, "validation") | side(result, "certificate")) < 1100
    assert autotune.audit(result.path).failures == []


def test_rows_that_lose_their_gold_leave_the_pool_when_the_certificate_side_takes_their_place(config):
    rows, config = toy.rows(6000), config | {"split": {}, "budget": {}}
    toy.write("gold.jsonl", rows)
    toy.write("logs.jsonl", logs_of(toy.rows(1, start=10_000)))
    before = run(config, "epsilon=0.1")
    toy.write("gold.jsonl", rows[100:])
    toy.write("logs.jsonl", logs_of(rows[:100]))
    after = run(config)
    assert after.n_holdout > before.n_holdout and autotune.audit(after.path).failures == []


def test_unverified_traces_stay_so_when_they_are_owned(config):
    first = run(config, "method=uniform")
    export_traces(Run.open(first.path), Path("first.jsonl"))
    prompts = {"path": config["prompts"]["path"], "owned": str(Path("first.jsonl").resolve())}
    second = run(config | {"name": "second", "prompts": prompts}, "budget.traces=0")
    export_traces(Run.open(second.path), Path("second.jsonl"))
    assert (~pl.read_ndjson("second.jsonl")["verified"]).sum() == first.n_unverified > 0
    assert autotune.audit(second.path).failures == []


def test_a_schedule_picks_up_new_logs(config, home, monkeypatch):
    monkeypatch.setattr(autotune, "run", partial(autotune.run, track=False), raising=False)
    path = str(toy.write_toml("toy.toml", config))
    toy.write("logs.jsonl", logs_of(toy.rows(10, start=10_000)))
    firing.fn(path, str(home))
    before = autotune.status("toy")
    with Path("logs.jsonl").open("a") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in logs_of(toy.rows(4000, start=20_000)))
    firing.fn(path, str(home))
    after = autotune.status("toy")
    assert (before.n_unlabelled, after.n_unlabelled) == (10, 4010) and after.error < before.error
    assert autotune.audit("toy").failures == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "autotune"}, "ranks prompts by gold"),
        ({"teacher": {"kind": "recorded"}}, "writes its own answers"),
        ({"teacher": None, "reference": {"kind": "self"}, "budget": {}}, "writes its own answers"),
    ],
)
def test_what_cannot_use_logs_is_refused_before_spending(config, change, message):
    with pytest.raises(InputError, match=message):
        run(config | change)
    assert not toy.calls


def test_an_empty_gold_answer_points_to_the_unlabelled_file(config):
    toy.write("gold.jsonl", [*toy.rows(1100), {"question": "Of kind 3?", "answer": ""}])
    with pytest.raises(InputError, match=r"row 1101.*prompts\.unlabelled"):
        run(config)


def test_traces_outlast_a_rotation_of_the_logs_and_gaining_gold(config):
    first = run(config, "method=uniform")
    n_traces = export_traces(Run.open(first.path), Path("first.jsonl"))
    bought = {toy.item_of(prompt) for prompt, _ in toy.calls}
    labelled = [row for row in toy.rows(4000, start=10_000) if toy.item_of(row["question"]) in bought]
    toy.write("gold.jsonl", [*toy.rows(1100), *labelled[:10]])
    toy.write("logs.jsonl", logs_of(toy.rows(5, start=20_000)))
    second = run(config, "method=uniform")
    assert export_traces(Run.open(second.path), Path("second.jsonl")) == n_traces
    assert second.n_unlabelled == 5 and autotune.audit(second.path).failures == []


def test_logs_may_have_other_events_and_spellings_and_a_column_of_their_own(config):
    asked = [row["question"] for row in toy.rows(20, start=10_000)]
    rows = [{"user_message": text, "text": f"Sure, {text}"} for text in [*asked, *map(str.upper, asked)]]
    toy.write("logs.jsonl", [*rows, {"event": "heartbeat"}, {"user_message": " ", "text": "Pardon?"}])
    with pytest.raises(InputError, match=r"text or user_message.*prompts\.unlabelled_prompt"):
        run(config)
    result = run(config, "prompts.unlabelled_prompt=user_message", "budget.traces=0")
    assert result.n_unlabelled == 20 and not any("Sure" in prompt for prompt in side(result, "pool"))


def test_init_chooses_a_teacher_that_can_answer_logs(config):
    written = init(Path("gold.jsonl"), Path("new.toml"), overrides=["prompts.unlabelled=logs.jsonl"])
    assert 'unlabelled = "logs.jsonl"' in written.config and 'kind = "openai"' in written.config


def test_the_certificate_side_is_not_enlarged_with_questions_that_owned_chats_ask(config):
    path = toy.write(Path("chats.jsonl").resolve(), as_chats(toy.rows(6000)))
    toy.write("gold.jsonl", toy.rows(6000))
    config |= {"prompts": {"path": config["prompts"]["path"], "owned": str(path)}, "split": {}}
    run(config, "epsilon=0.1")
    assert not set(map(toy.item_of, side(run(config), "certificate"))) & set(map(toy.item_of, toy.Memory.trained_on))


def test_the_certificate_side_is_not_enlarged_with_logged_questions_that_gained_gold(config):
    logged = toy.rows(300, start=10_000)
    toy.write("gold.jsonl", toy.rows(6000))
    toy.write("logs.jsonl", as_chats(logged))
    config |= {"teacher": chat_teacher, "split": {}, "epsilon": 0.1, "method": "uniform", "budget": {}}
    with pytest.MonkeyPatch.context() as patch:  # as if the labelled pool had been used up, without using it
        patch.setattr(Uniform, "_buying", lambda self, history, plan: buy_logs(history, plan))
        assert run(config).n_unverified == 150
    toy.write("gold.jsonl", [*toy.rows(6000), *logged[:150]])
    result = run(config, "epsilon=0.02", "budget.traces=0")
    assert not set(map(toy.item_of, side(result, "certificate"))) & set(map(toy.item_of, toy.Memory.trained_on))


def buy_logs(history, plan):
    n = history.edition.n_unlabelled // 2  # those that would be held out come last
    return replace(plan, start=history.edition.n_labelled, length=n, quota=n, rank_shard_size=n)
