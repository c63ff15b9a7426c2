"""What a run finds out about its student before it buys, and what it fixes for good when it begins."""

import json
from datetime import date

import pytest
import torch
import toy
from families import FAMILIES, save, student_of, train
from helpers import run

import autotune
from autotune.components import pinned_identities
from autotune.config.loading import load_config
from autotune.errors import InputError
from autotune.students.huggingface import HuggingFaceStudent
from autotune.students.network import Network
from autotune.types import Example, TrainingRun


@pytest.fixture
def config(tiny_lm, server):
    student = {"kind": "huggingface", "model": str(tiny_lm), "max_new_tokens": 2}
    teacher = server.settings(max_tokens=300)
    return toy.config(toy.write("p.jsonl", toy.rows(400)), student=student, teacher=teacher, budget={"usd": 1})


def with_memory_for(monkeypatch, max_tokens):
    lengths, log_probs = [], Network.log_probs

    def limited(self, pairs):
        lengths.append(max(len(prompt) + len(target) for prompt, target in pairs))
        if lengths[-1] > max_tokens:
            raise torch.OutOfMemoryError
        return log_probs(self, pairs)

    monkeypatch.setattr(Network, "log_probs", limited)
    return lengths


@pytest.mark.parametrize("command", [autotune.plan, run])
@pytest.mark.parametrize("fault", ["context", "memory", "peft"])
def test_a_student_that_cannot_learn_is_refused_before_a_trace_is_bought(command, fault, config, server, monkeypatch):
    if fault == "context":
        config["student"]["context_length"] = 40
    elif fault == "memory":
        with_memory_for(monkeypatch, 300)
    else:
        monkeypatch.setattr("autotune.students.huggingface.layers_to_adapt", lambda module: ["model.norm"])
    with pytest.raises(InputError, match={"context": "no room", "memory": "max_tokens", "peft": "trial step"}[fault]):
        command(config)
    assert server.times == []


def test_the_trial_has_the_longest_prompt_and_plan_says_what_might_not_fit(config, monkeypatch):
    lengths = with_memory_for(monkeypatch, 10**6)
    toy.write(
        "p.jsonl",
        [row | {"question": row["question"] + "?" * 200 * (i % 50 == 0)} for i, row in enumerate(toy.rows(3000))],
    )
    assert not any("left out of training" in note for note in autotune.plan(config).notes)
    assert any("left out of training" in note for note in autotune.plan(config, ["student.context_length=400"]).notes)
    assert lengths[0] > 200 + 300 and lengths[1:] == [400]


def test_a_run_keeps_the_date_that_it_began_on_and_one_of_format_1_its_prompts(config, tmp_path):
    config["student"]["model"] = str(save(FAMILIES["Llama, base"], tmp_path / "base"))
    loaded = load_config(config)
    first = pinned_identities(loaded, None, {})
    assert first["date"] == date.today().isoformat()
    assert pinned_identities(loaded, loaded, first | {"date": "2001-02-03"})["date"] == "2001-02-03"
    format_1 = pinned_identities(loaded, loaded, {"student": first["student"]})
    for identities, text in ((first, "<bos>hi\n"), (format_1, "hi\n")):
        codec = autotune.components.Components(loaded, identities, None).student.codec
        assert codec.tokenizer.decode(codec.prompts(["hi"])[0]) == text


def test_a_thinking_model_has_room_to_think_before_and_after_training(tmp_path):
    base = save(FAMILIES["Qwen3"], tmp_path / "base")
    thinking = student_of(base, max_new_tokens=None)
    assert thinking.load(None).max_new_tokens == thinking.load(train(thinking, tmp_path / "a")).max_new_tokens == 8192
    plain = student_of(base, max_new_tokens=None, template_arguments={"enable_thinking": False})
    assert plain.load(None).max_new_tokens == 512
    assert json.loads((train(plain, tmp_path / "b") / "limits.json").read_text())["max_new_tokens"] < 100


def test_passes_batch_size_and_dtype_are_what_they_say(tiny_lm, tmp_path):
    student = student_of(tiny_lm, passes=3, batch_size=4, dtype="bfloat16")
    examples = [Example(str(i), ("Answer: 1",)) for i in range(8)]
    assert student.train(TrainingRun(examples, None, 0, tmp_path), tmp_path).steps == 6
    assert student.network.module.dtype == torch.bfloat16


def test_a_long_trace_can_be_fitted_and_a_short_one_must_be_learned_by_heart():
    is_fitted = HuggingFaceStudent.recipe.is_fitted
    assert is_fitted(loss=800, n_tokens=2000) and not is_fitted(loss=2000, n_tokens=2000)
    assert is_fitted(loss=0.4, n_tokens=30) and not is_fitted(loss=2, n_tokens=30)
