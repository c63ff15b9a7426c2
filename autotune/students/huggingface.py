"""LoRA on any causal language model. A model's folder is a PEFT adapter."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import torch

from autotune import config
from autotune.students.codec import Codec
from autotune.students.language_model import LanguageModel, load_pretrained
from autotune.students.neural import NeuralStudent
from autotune.students.training import Recipe
from autotune.types import Lesson


def _fused_forward(layer: peft.tuners.lora.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """peft's forward pass, with the scaling and the sum done inside the last matrix product."""
    flat = inputs.flatten(0, -2)
    down, up = (part["default"].weight.to(flat.dtype) for part in (layer.lora_A, layer.lora_B))
    outputs = layer.base_layer(flat).addmm_(flat @ down.T, up.T, alpha=layer.scaling["default"])
    return outputs.unflatten(0, inputs.shape[:-1])


class HuggingFaceStudent(NeuralStudent):
    first_quota = 128
    untrained_max_new_tokens = 512
    recipe = Recipe(
        learning_rate=1e-3, continued_share=0.5, weight_decay=0.0, batch_size=8, passes=2, min_steps=16, fitted_loss=0.5
    )

    def __init__(self, settings: config.HuggingFaceStudent) -> None:
        module, tokenizer = load_pretrained(settings.model, settings.revision, settings.device)
        if not settings.learning_rate:  # wider models want smaller steps
            width = module.config.get_text_config().hidden_size
            settings = settings.model_copy(update={"learning_rate": self.recipe.learning_rate * min(1, 768 / width)})
        super().__init__(settings, module, Codec(tokenizer, module.generation_config.eos_token_id, settings.template))
        self.lora_rank, self.revision = settings.lora_rank, settings.revision
        self.server, self.name = settings.server, settings.model
        self.shard_size = 2048 if module.device.type == "cuda" or self.server else 256
        # Adapters are merged for speed. Subtracting one again would leave rounding behind, so keep the originals.
        self._base = {parameter: parameter.data.cpu() for parameter in module.parameters()}

    def load(self, folder: Path | None) -> LanguageModel:
        if not self.server:
            return super().load(folder)
        from autotune.students.served import Served

        return replace(super().load(folder), generate=Served(self.server, self.name, folder).generate)

    def _put_on(self, folder: Path | None) -> None:
        for parameter, original in self._base.items():
            parameter.data = original.to(parameter.device)
        if folder:
            adapted = peft.PeftModel.from_pretrained(self.network.module, folder)
            for name, parameter in adapted.named_parameters():
                if ".base_layer." in name:  # merging writes into these
                    parameter.data = parameter.data.clone()
            adapted.merge_and_unload()

    @contextmanager
    def _trainable(self, lesson: Lesson, folder: Path) -> Iterator[None]:
        self._put_on(None)
        torch.manual_seed(lesson.seed % 2**63)
        if lesson.start:
            adapted = peft.PeftModel.from_pretrained(self.network.module, lesson.start, is_trainable=True)
        else:
            rank = self.lora_rank
            lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for GPT-2's layers, and says so
                adapted = peft.get_peft_model(self.network.module, lora, revision=self.revision)
        for layer in adapted.modules():
            if self.network.fast_length and type(layer) is peft.tuners.lora.Linear:
                layer.forward = partial(_fused_forward, layer)
        try:
            yield
            settings = adapted.peft_config["default"]
            settings.target_modules = sorted(settings.target_modules)  # a set's order would vary between processes
            adapted.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        finally:
            adapted.unload()
