"""Little memory, faulty kernels and other devices, as far as a CPU can stand in for them."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from families import DENSE, EXAMPLES, FAMILIES, SHAPE, save, student_of, train
from helpers import ROOT
from safetensors.torch import load_file

from autotune import draws
from autotune.errors import AutoTuneError, InputError
from autotune.students import hardware
from autotune.students.fast import cache, decoder, onednn, private_api
from autotune.students.network import Network
from autotune.students.stock_decoder import StockDecoder

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(3, 50, length).tolist() for length in RNG.integers(1, 12, 24)]
LIMITS, SEEDS = RNG.integers(1, 60, 24), draws.mix(0, np.arange(24))


def model_of(kind="llama", dtype=torch.float32, **shape):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | DENSE | {"vocab_size": 50, "pad_token_id": 0} | shape)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def tokens_of(network, limits=LIMITS):
    return [row.tokens for row in network.generate(PROMPTS, limits, [], SEEDS)]


@pytest.fixture(params=[decoder.FastDecoder, StockDecoder])
def watched(request, monkeypatch):
    """A network on either path, its undisturbed replies, and the rows and cached tokens of each step from now on."""
    network, steps, step = Network(model_of()), [], request.param.step
    if request.param is StockDecoder:
        network.traits = network.traits._replace(max_fast_length=0)
    expected = tokens_of(network)

    def watching(self, tokens):
        steps.append((len(tokens), self.cached_tokens))
        if self.cached_tokens > getattr(network, "tokens_that_fit", 10**9):
            raise RuntimeError("MPS backend out of memory")
        return step(self, tokens)

    monkeypatch.setattr(request.param, "step", watching)
    return network, expected, steps


def test_decoding_survives_running_out_of_memory(watched):
    network, expected, _ = watched
    network.tokens_that_fit = 200
    assert tokens_of(network) == expected
    network.tokens_that_fit = 20
    with pytest.raises(AutoTuneError, match="one sequence"):
        tokens_of(network)


def test_cache_is_reserved_as_replies_grow(watched, monkeypatch):
    monkeypatch.setattr("autotune.students.decoding.ROOM_TO_GROW", 4)
    network, expected, steps = watched
    network.batch_limits = replace(network.batch_limits, row_bytes=0, token_bytes=10**6, max_bytes=400 * 10**6)
    assert tokens_of(network) == expected
    rows, cached = np.array(steps).T
    assert rows.max() * LIMITS.max() > 2 * 400 and cached.max() <= 1.5 * 400


def test_finished_rows_are_refilled(monkeypatch):
    network, passes = Network(model_of()), []
    limits = np.where(np.arange(24) % 6, 2, 40)
    expected = tokens_of(network, limits)
    network.batch_limits = replace(network.batch_limits, max_rows=8)
    network.module.register_forward_hook(lambda *_: passes.append(1))
    assert tokens_of(network, limits) == expected
    assert len(passes) < 60  # three batches in turn would take 40 steps each


def test_a_recurrent_state_counts_towards_the_batch_size(tmp_path):
    traits = student_of(save(FAMILIES["Qwen3.5"], tmp_path)).network.traits
    keys_and_values, recurrent_state = 2 * 2 * 8 * 4, 2 * 8 * 8 * 4
    assert traits.token_bytes == keys_and_values and traits.row_bytes >= recurrent_state


def test_training_that_runs_out_of_memory_checkpoints_and_then_cuts_its_batches(tiny_lm, tmp_path, monkeypatch):
    expected, log_probs = (
        load_file(train(student_of(tiny_lm), tmp_path / "a") / "adapter_model.safetensors"),
        Network.log_probs,
    )

    def limited(self, pairs):
        if len(pairs) > 1 or "forward" not in vars(self.module.model.layers[0]):
            raise torch.OutOfMemoryError
        return log_probs(self, pairs)

    monkeypatch.setattr(Network, "log_probs", limited)
    found = load_file(train(student_of(tiny_lm), tmp_path / "b") / "adapter_model.safetensors")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("has_room", [True, False])
def test_changing_models_leaves_the_base_weights_where_they_are(has_room, tiny_lm, tmp_path, monkeypatch):
    if not has_room:
        monkeypatch.setattr("autotune.students.network.total_memory", lambda device: 10**6)
    student = student_of(tiny_lm)
    module, asked = student.network.module, ([EXAMPLES[0].input], EXAMPLES[0].targets)
    places, before = [weight.data_ptr() for weight in module.parameters()], student.load(None).log_probs(*asked)
    adapter = train(student, tmp_path / "adapter")
    after = student.load(adapter).log_probs(*asked)
    assert ([weight.data_ptr() for weight in module.parameters()] != places) == has_room
    student.export(adapter, tmp_path / "merged")
    assert student.load(None).log_probs(*asked) == before != after
    assert [weight.data_ptr() for weight in module.parameters()] == places
    assert student_of(tmp_path / "merged").load(None).log_probs(*asked) == pytest.approx(after, abs=1e-3)


def test_an_adapter_runs_unmerged_when_the_room_for_a_copy_is_taken(tiny_lm, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    adapter = train(student_of(tiny_lm), tmp_path / "adapter")
    expected = student_of(tiny_lm).load(adapter).greedy(["1+1"]).texts
    monkeypatch.setattr("autotune.students.adapters._Update.merged_weight", full)
    assert student_of(tiny_lm).load(adapter).greedy(["1+1"]).texts == expected


def test_a_7b_student_trains_on_4200_tokens_in_18_gib(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.memory import peak_gib

    weights, peak = peak_gib("Qwen2.5-7B", torch.bfloat16)
    assert 14 < weights < peak - 1 and peak < 18


@pytest.mark.parametrize("name", ["Qwen2.5", "Qwen3 MoE"])
def test_an_adapter_of_format_1_is_merged_to_the_bit_as_peft_does(name, tmp_path):
    base = save(FAMILIES[name], tmp_path / "base")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16), lora)
    plain.save_pretrained(tmp_path / "adapter")
    student = student_of(base, dtype="bfloat16")
    before = {key: value.clone() for key, value in student.network.module.state_dict().items()}
    for folder, expected in ((tmp_path / "adapter", plain.merge_and_unload().state_dict()), (None, before)):
        student.load_weights(folder)
        torch.testing.assert_close(student.network.module.state_dict(), expected, atol=0, rtol=0)


def test_a_kernel_that_is_wrong_only_in_bfloat16_closes_the_fast_path(monkeypatch):
    assert Network(model_of(dtype=torch.bfloat16)).traits.max_fast_length > 0
    attend = cache.CacheBlock.attend

    def faulty(*arguments):
        output = attend(*arguments)
        return output.flip(0) if output.dtype == torch.bfloat16 else output

    monkeypatch.setattr(cache.CacheBlock, "attend", faulty)
    assert Network(model_of(dtype=torch.bfloat16)).traits.max_fast_length == 0


def test_a_cap_on_attention_scores_closes_it_even_where_the_logits_agree():
    assert Network(model_of("gemma2", initializer_range=0.001)).traits.max_fast_length == 0


def test_onednn_computes_what_torch_does_and_without_the_private_calls_torch_serves(monkeypatch):
    def results():
        network, pairs = Network(model_of(hidden_size=256, initializer_range=0.05)), [(PROMPTS[0], [4, 5])]
        embeddings = network.module.requires_grad_(False).get_input_embeddings().weight.requires_grad_()
        with network.scoring(pairs):
            [gradient] = torch.autograd.grad(network.log_probs(pairs).sum(), embeddings)
        return network.traits.max_fast_length > 0, tokens_of(network, LIMITS // 10), gradient

    def gone(*_, **__):
        raise AttributeError

    is_fast, tokens, gradient = results()
    monkeypatch.setattr(onednn, "is_usable", onednn.is_usable.__wrapped__)
    monkeypatch.setattr(private_api, "onednn_linear", gone)
    monkeypatch.setattr("autotune.students.fast.attention.get_attention_implementation", gone)
    plain = results()
    assert is_fast and plain[:2] == (False, tokens)
    torch.testing.assert_close(gradient, plain[2], atol=1e-4, rtol=1e-3)


def test_auto_prefers_cuda_then_a_macs_gpu_and_an_absent_device_is_refused(monkeypatch):
    for has_cuda, has_mps, expected in ((True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda found=has_cuda: found)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda found=has_mps: found)
        assert hardware.pick_device("auto").type == expected
    with pytest.raises(InputError, match="mps"):
        hardware.pick_device("mps")


def test_training_needs_no_foreach_kernels_which_a_mac_lacks(tiny_lm, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *_: False)
    assert (train(student_of(tiny_lm), tmp_path / "adapter") / "adapter_model.safetensors").exists()


def test_cudnn_attention_is_off_on_cuda():
    with hardware.attention_kernels(torch.device("cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()


def test_no_kernel_is_fetched_from_the_hub(tiny_lm):
    """By default, transformers would download and run some on a GPU."""
    assert not student_of(tiny_lm).network.module.use_kernels
