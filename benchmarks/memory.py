"""The live tensors of training on one long example, counted on the meta device: it needs no GPU and no weights.

The real `Trainer` takes two steps. What the meta device lacks is stood in for: a loss has the value 1, and attention
has the outputs of a fused kernel, as on a GPU.
"""

import math
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autotune.students.adapters import layers_to_adapt
from autotune.students.fast.lora import fuse_lora_layers
from autotune.students.huggingface import HuggingFaceStudent
from autotune.students.network import Network
from autotune.students.recipe import EncodedExample
from autotune.students.training import Trainer
from autotune.students.traits import Traits
from autotune.types import TrainingRun
from benchmarks.common import show

PROMPT_TOKENS, TRACE_TOKENS = 104, 4096
_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPES = {
    "Qwen2.5-7B": dict(zip(_FIELDS, (3584, 18944, 28, 4, 152064), strict=True)),
    "Qwen2.5-1.5B": dict(zip(_FIELDS, (1536, 8960, 12, 2, 151936), strict=True), tie_word_embeddings=True),
}


class LiveTensors(TorchDispatchMode):
    """Adds up the storages that operations make, until each is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
            return 1.0
        result = operation(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.add(tensor.untyped_storage())
        return result

    def add(self, storage: Any) -> None:
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.remove, id(storage))

    def remove(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def fused_attention(query: Any, key: Any, value: Any, is_causal: bool, scale: float, **_: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, scale=scale)[0]


def peak_gib(name: str, dtype: torch.dtype, checkpointing: Any = "auto") -> tuple[float, float]:
    """Of the weights alone, and the peak."""
    with torch.device("meta"):
        config = transformers.Qwen2Config(num_hidden_layers=28, **SHAPES[name])
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    weights = sum(parameter.nbytes for parameter in module.parameters())
    network = Network(module, Traits(max_fast_length=math.inf, rope_switch=math.inf, token_bytes=1, row_bytes=0))
    with patch("autotune.students.output_layer.OutputLayer._check", return_value=True):  # it compares values
        _ = network.output_layer
    fuse_lora_layers(peft.get_peft_model(module, peft.LoraConfig(r=16, target_modules=layers_to_adapt(module))))
    recipe = replace(HuggingFaceStudent.recipe, min_steps=0, batch_size=1, gradient_checkpointing=checkpointing)
    trainer, live = Trainer(network, recipe), LiveTensors()
    trainer.optimizer = torch.optim.AdamW(trainer.parameters)  # the same state; the fused kernel needs a real device
    for parameter in module.parameters():
        live.add(parameter.untyped_storage())
    example = EncodedExample([1] * PROMPT_TOKENS, [[2] * TRACE_TOKENS], weight=1.0, fresh=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch("autotune.students.fast.attention.scaled_dot_product_attention", fused_attention),
        patch("autotune.students.training.CHECKPOINT_SECONDS", math.inf),
        live,
    ):
        trainer.fit([example], [], TrainingRun([], None, 0, Path(scratch)))
    return weights / 2**30, live.peak / 2**30


if __name__ == "__main__":
    rows = []
    for name in SHAPES:
        for dtype in (torch.bfloat16, torch.float32):
            (weights, default), (_, without) = peak_gib(name, dtype), peak_gib(name, dtype, checkpointing=False)
            rows.append((name, dtype, f"{weights:.1f}", f"{default:.1f}", f"{without:.1f}"))
    title = f"GiB of live tensors, training on {PROMPT_TOKENS + TRACE_TOKENS:,} tokens"
    show(title, ["shape", "dtype", "weights", "default", "gradient_checkpointing = false"], rows)
