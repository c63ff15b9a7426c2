"""Neural students, with small real models."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from autotune import draws
from autotune.config.students import HuggingFaceConfig, TransformerConfig
from autotune.errors import AutoTuneError
from autotune.students.codec import Codec
from autotune.students.fast import private_api
from autotune.students.huggingface import HuggingFaceStudent
from autotune.students.network import Network
from autotune.students.transformer import TransformerStudent, byte_tokenizer
from autotune.types import Example, TrainingRun

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
PROMPTS = [[7, 8, 9, 10, 11, 12], [7, 8, 9, 20], [7, 8, 9, 20], [30], [7, 8, 40, 41, 42, 43, 44, 45, 46]]
EXAMPLES = [Example(f"{i}+1", (f"<think>one more</think>Answer: {i + 1}",)) for i in range(8)]


def network_of(kind, **shape):
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(kind, **SHAPE | shape, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    return Network(transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32))


@pytest.mark.parametrize(
    ("kind", "shape", "is_fast"),
    [
        ("llama", {"num_key_value_heads": 2, "intermediate_size": 64}, True),
        ("gpt2", {}, True),
        ("gpt_neox", {"intermediate_size": 64}, True),
        ("mistral", {"num_key_value_heads": 2, "intermediate_size": 64, "sliding_window": 8}, True),
        ("bloom", {}, False),
    ],
)
def test_the_fast_path_gives_plain_transformers_tokens_loss_and_gradients(kind, shape, is_fast):
    network = network_of(kind, **shape)
    module = network.module
    assert bool(network.traits.max_fast_length) == is_fast
    decoded = network.generate(PROMPTS, np.full(5, 30), [2, 5], None)
    for prompt, found in zip(PROMPTS, decoded, strict=True):
        plain = module.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False, eos_token_id=[2, 5])[
            0, len(prompt) :
        ]
        assert found.tokens == plain.tolist()[: -1 if found.ended else None]

    pairs = [(prompt, [13 + i, 14, 2]) for i, prompt in enumerate(PROMPTS)]
    with network.scoring(pairs):
        loss = -network.log_probs(pairs).sum()
        gradient = torch.autograd.grad(loss, module.get_input_embeddings().weight)[0]
    plain = sum(3 * module(torch.tensor([p + t]), labels=torch.tensor([[-100] * len(p) + t])).loss for p, t in pairs)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(plain, module.get_input_embeddings().weight)[0], atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("cpu_kernels", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_any_sharing_and_any_lengths_give_the_plain_result(seed, cpu_kernels, monkeypatch):
    monkeypatch.setattr("autotune.students.fast.tree.prefers_matmul", lambda query: cpu_kernels)
    monkeypatch.setattr("autotune.students.fast.cache.prefers_bags", lambda device: cpu_kernels)
    network, rng = network_of("llama", num_key_value_heads=2, intermediate_size=64), np.random.default_rng(seed)
    network.block_tokens, plain = 60, Network(network.module, network.traits._replace(max_fast_length=0))
    network.batch_limits = replace(network.batch_limits, max_rows=6 + 2 * seed)
    trunk = [9] * (seed % 3 * 2)
    prompts = [trunk + rng.integers(3, 5, rng.geometric(0.15)).tolist() for _ in range(14)]
    prompts, limits = [*prompts, *prompts[:2]], rng.integers(1, 40, 16)
    expected = [(*row[:2], pytest.approx(row.log_prob, abs=1e-3)) for row in plain.generate(prompts, limits, [2], None)]
    assert network.generate(prompts, limits, [2], None) == expected
    pairs = sorted((prompt, rng.integers(3, 5, rng.geometric(0.3)).tolist()) for prompt in prompts)
    with network.scoring(pairs):
        found = network.log_probs(pairs)
    torch.testing.assert_close(found, plain.log_probs(pairs), atol=1e-4, rtol=1e-4)


def test_private_api_transformers_still_chooses_attention_by_config_attn_implementation():
    module, calls = network_of("llama", intermediate_size=64).module, []

    def spy(layer, query, *_, **__):
        calls.append(layer)
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("spy", spy)
    module.set_attn_implementation("eager")
    assert private_api.get_attention_implementation(module) == "eager"
    private_api.set_attention_implementation(module, "spy")
    module(torch.tensor([PROMPTS[0]]))
    assert len(calls) == SHAPE["num_hidden_layers"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")
@torch.inference_mode()
def test_private_api_torch_still_has_mkldnn_reorder_linear_weight_and_linear_pointwise():
    layer, inputs = torch.nn.Linear(32, 16), torch.randn(1, 5, 32)
    weight = private_api.prepack_linear_weight(layer.weight, expected_rows=5)
    torch.testing.assert_close(private_api.onednn_linear(inputs, weight, layer.bias), layer(inputs))


def test_no_other_student_module_uses_a_private_name():
    private = re.compile(r"(?<!\bself)\._(?!_|replace\b)\w+|torch\.ops\b|import _\w+")
    fence = Path(private_api.__file__)
    found = {path.name: private.findall(path.read_text()) for path in fence.parents[1].rglob("*.py")}
    assert {name for name, uses in found.items() if uses} == {fence.name}


def test_samples_follow_the_model_and_their_seeds():
    network, n = network_of("gpt2"), 4000
    seeds = draws.mix(0, np.arange(n))
    drawn = network.generate([PROMPTS[0]] * n, np.ones(n, int), [], seeds)
    probabilities = network.module(torch.tensor([PROMPTS[0]])).logits[0, -1].softmax(0).detach().numpy()
    assert np.bincount([d.tokens[0] for d in drawn], minlength=50) / n == pytest.approx(probabilities, abs=0.03)
    assert drawn[9].log_prob == pytest.approx(np.log(probabilities[drawn[9].tokens[0]]), abs=1e-4)
    assert network.generate([PROMPTS[0]], np.ones(1, int), [], seeds[9:10])[0].tokens == drawn[9].tokens


def test_a_target_keeps_its_reasoning_and_ends_with_one_end_of_text(tiny_lm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_lm)
    codec, trace = Codec(tokenizer), "<think>spell <|end|></think>Answer: 1"
    [target] = codec.targets([trace])
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == target[-1] and target.count(target[-1]) == 1
    assert codec.texts([target[:-1]]) == [trace]
    assert codec.prompts(["hi"]) == [
        tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    ]


def test_a_template_that_opens_the_thought_is_not_given_two():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ '<think>' if add_generation_prompt }}"
    )
    codec = Codec(tokenizer)
    assert codec.texts([codec.targets(["<think>a</think>b"])[0][:-1]]) == ["<think>a</think>b"]


def train(student, folder, examples=EXAMPLES, start=None, **training_run):
    (folder / "model").mkdir(parents=True, exist_ok=True)
    return student.train(TrainingRun(examples, start, 1, folder, **training_run), folder / "model")


@pytest.fixture
def lora(tiny_lm):
    return lambda **own: HuggingFaceStudent(HuggingFaceConfig(kind="huggingface", model=str(tiny_lm), **own))


def test_the_transformer_learns_one_of_a_prompts_keepers(tmp_path):
    student = TransformerStudent(TransformerConfig(kind="transformer"), 0)
    train(student, tmp_path, [Example("a", ("Answer: 1", "so Answer: 1")), Example("b", ("Answer: 2",))])
    model = student.load(tmp_path / "model")
    assert model.greedy(["b"]).texts == ["Answer: 2"]
    assert np.exp(model.log_probs(["a", "a"], ["Answer: 1", "so Answer: 1"])).sum() > 0.95


def test_over_long_examples_are_counted_and_never_cut(lora, tmp_path):
    long = Example("x" * 100, ("Answer: 1",))
    assert train(lora(context_length=64), tmp_path, [*EXAMPLES, long]).n_too_long == 1
    assert lora(context_length=64).load(None).greedy([long.input]).cut_off.all()
    with pytest.raises(AutoTuneError, match="context_length"):
        train(lora(context_length=64), tmp_path / "other", [long])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_interrupted_training_ends_with_the_same_weights(checkpointing, lora, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.students.training.CHECKPOINT_SECONDS", 0)
    whole, steps = train(lora(), tmp_path / "whole"), []

    def interrupt(done, total):
        steps.append(done)
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(lora(), tmp_path / "broken", progress=interrupt)
    assert train(lora(gradient_checkpointing=checkpointing), tmp_path / "broken", progress=interrupt) == whole
    assert steps == list(range(1, whole.steps + 1))
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "model" / "adapter_model.safetensors") for n in ("whole", "broken")), atol=0, rtol=0
    )


def with_changed_byte(data, i):
    changed = bytearray(data)
    changed[i] ^= 0x40
    return changed


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "first byte": lambda data: with_changed_byte(data, 0),
    "header": lambda data: with_changed_byte(data, 60),
    "tensor": lambda data: with_changed_byte(data, len(data) // 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_starts_the_lesson_over(damage, lora, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.students.training.CHECKPOINT_SECONDS", 0)
    whole, steps = train(lora(), tmp_path / "whole"), []

    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(lora(), tmp_path / "broken", progress=interrupt)
    [checkpoint] = (tmp_path / "broken").glob("checkpoint.*")
    checkpoint.write_bytes(DAMAGE[damage](checkpoint.read_bytes()))

    assert train(lora(), tmp_path / "broken", progress=lambda done, total: steps.append(done)) == whole
    assert steps == list(range(1, whole.steps + 1))
    adapter = Path("model", "adapter_model.safetensors")
    assert (tmp_path / "broken" / adapter).read_bytes() == (tmp_path / "whole" / adapter).read_bytes()


def test_a_checkpoint_of_other_layers_starts_the_training_over(lora, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.students.training.CHECKPOINT_SECONDS", 0)
    train(lora(passes=1, lora_rank=2), tmp_path)
    assert train(lora(passes=1), tmp_path) == train(lora(passes=1), tmp_path / "fresh")


def test_adapters_take_turns_on_one_base_and_leave_no_mark(lora, tmp_path):
    student, asked = lora(), (["1+1"], list(EXAMPLES[1].targets))
    before = student.load(None).log_probs(*asked)
    train(student, tmp_path)
    assert student.load(tmp_path / "model").log_probs(*asked) > before + 10
    assert student.load(None).log_probs(*asked) == before


def test_students_import_without_the_orchestration_libraries():
    code = "import sys, autotune.students.huggingface, autotune.components\n"
    code += "print({'prefect', 'mlflow', 'polars'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_huge_hub_timeout_does_not_overflow(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**12))
    code = "import autotune, huggingface_hub.constants as c; print(c.HF_HUB_ETAG_TIMEOUT)"
    assert 3600 < int(subprocess.check_output([sys.executable, "-c", code])) < 2**31 / 1000


def test_a_process_that_loaded_a_student_ends_quietly():
    code = "from autotune.importing import without_collecting\nwith without_collecting(): import peft"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""
