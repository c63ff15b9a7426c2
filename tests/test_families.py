"""Each family of models, from loading to export, against plain transformers and peft, on a GPU if there is one."""

import math
import re
from contextlib import chdir

import numpy as np
import peft
import pytest
import torch
import transformers
from families import FAMILIES, WINDOW, save, student_of, train
from safetensors.torch import load_file

from autotune.students.hardware import pick_device
from autotune.students.traits import traits_of
from autotune.types import TrainingRun

QUESTIONS = ["1+1", "And what is 12+1?"]
PROMPTS = [list(range(10, 10 + length)) for length in (3, WINDOW - 4, WINDOW, WINDOW + 9)]
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "temperature": None}


def plain_log_prob(model, prompt, target):
    logits = model(input_ids=torch.tensor([prompt + target[:-1]], device=model.device)).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(1)[range(len(target)), target].sum()


def responses_by(code, folder):
    names = {}
    with chdir(folder):
        exec(code, names)
    return [names["respond"](question) for question in QUESTIONS]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_decodes_trains_resumes_and_exports_as_plain_transformers_does(name, tmp_path, monkeypatch):
    base = save(FAMILIES[name], tmp_path / "base")
    student = student_of(base, template="Q: {prompt}")
    network, device = student.network, pick_device("auto")
    plain = transformers.AutoModelForCausalLM.from_pretrained(base).to(device)
    paths = {math.inf: "fast", WINDOW: "fast inside the window", 0: "plain"}
    assert paths[network.traits.max_fast_length] == FAMILIES[name].path
    with monkeypatch.context() as patch:  # as a large model in bfloat16 is checked
        patch.setattr("autotune.students.fast.agreement.MAX_COPIED_PARAMETERS", 0)
        rounded = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).to(device)
        assert paths[traits_of(rounded).max_fast_length] == FAMILIES[name].path

    # In one batch: rows that stay inside the window or below longrope's switch, that cross it, and that begin beyond.
    for prompt, found in zip(PROMPTS, network.generate(PROMPTS, np.array([10, 10, 4, 6]), [], None), strict=True):
        tokens = torch.tensor([prompt], device=device)
        written = plain.generate(tokens, max_new_tokens=len(found.tokens), eos_token_id=None, **GREEDY)
        assert found.tokens == written[0, len(prompt) :].tolist()

    adapter = train(student, tmp_path / "whole")
    weights = load_file(adapter / "adapter_model.safetensors")
    assert not [
        key for key in weights if re.search(r"vision|visual|\.experts|router|(mlp\.|expert_)gate\.|lm_head", key)
    ]
    assert all(value.any() for key, value in weights.items() if "lora_B" in key)

    # Interrupted, and checkpointed where the first was not.
    def interrupt(done, total):
        if done == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("autotune.students.training.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("autotune.students.training.MAX_ACTIVATION_BYTES", 0)
    with pytest.raises(KeyboardInterrupt):
        train(student, tmp_path / "resumed", progress=interrupt)
    resumed = train(student, tmp_path / "resumed", progress=interrupt)
    tolerance = 0 if device.type == "cpu" else 1e-3  # some of a GPU's kernels add in a varying order
    torch.testing.assert_close(load_file(resumed / "adapter_model.safetensors"), weights, atol=tolerance, rtol=0)

    # The loss and its gradients, in chunks of three tokens.
    monkeypatch.setattr("autotune.students.output_layer.CHUNK_LOGITS", 1000)
    plain = peft.PeftModel.from_pretrained(plain, adapter, is_trainable=True).eval()
    for prompts in (PROMPTS[:2], PROMPTS):
        pairs = [(prompt, [20, 21, 22, 23]) for prompt in prompts]
        expected = torch.stack([plain_log_prob(plain, *pair) for pair in pairs])
        (scratch := tmp_path / f"scratch-{len(pairs)}").mkdir()
        with student.trainable(TrainingRun([], adapter, 0, scratch), scratch), network.scoring(pairs):
            found = network.log_probs(pairs)
            gradients = [
                torch.autograd.grad(log_probs.sum(), [p for p in model.parameters() if p.requires_grad])
                for log_probs, model in ((found, network.module), (expected, plain))
            ]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)

    responses = student.load(adapter).greedy(QUESTIONS).texts
    for merged in (False, True):
        code = student.export(adapter, tmp_path / f"export-{merged}", merged)
        exported = responses_by(code, tmp_path / f"export-{merged}")
        assert [student.codec.thoughts.from_model(text) for text in exported] == responses
