"""LoRA on any causal language model. A model's folder is a PEFT adapter."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import peft
import torch

from autotune.config.students import HuggingFaceConfig
from autotune.students.codec import Codec
from autotune.students.fast.lora import fuse_lora_layers
from autotune.students.language_model import LanguageModel, load_pretrained
from autotune.students.neural import NeuralStudent
from autotune.students.training import Recipe
from autotune.types import TrainingRun


class HuggingFaceStudent(NeuralStudent):
    first_quota = 128
    untrained_max_new_tokens = 512
    recipe = Recipe(
        learning_rate=1e-3,
        warm_start_lr_factor=0.5,
        weight_decay=0.0,
        batch_size=8,
        epochs=2,
        min_steps=16,
        fitted_loss=0.5,
    )

    def __init__(self, settings: HuggingFaceConfig) -> None:
        module, tokenizer = load_pretrained(settings.model, settings.revision, settings.device)
        if not settings.learning_rate:  # wider models want smaller steps
            width = module.config.get_text_config().hidden_size
            settings = settings.model_copy(update={"learning_rate": self.recipe.learning_rate * min(1, 768 / width)})
        codec = Codec(tokenizer, stops=module.generation_config.eos_token_id, template=settings.template)
        super().__init__(settings, module, codec)
        self.name = settings.model
        self.revision = settings.revision
        self.lora_rank = settings.lora_rank
        self.server = settings.server
        self.shard_size = 2048 if module.device.type == "cuda" or self.server else 256
        # Adapters are merged for speed. Subtracting one again would leave rounding behind, so keep the originals.
        self._base_weights = {parameter: parameter.data.cpu() for parameter in module.parameters()}

    def load(self, folder: Path | None) -> LanguageModel:
        model = super().load(folder)
        if not self.server:
            return model
        from autotune.students.served import ServedModel  # the openai client is slow to import

        served = ServedModel(url=self.server, base_model=self.name, adapter=folder)
        return replace(model, remote_generate=served.generate)

    def load_weights(self, folder: Path | None) -> None:
        for parameter, original in self._base_weights.items():
            parameter.data = original.to(parameter.device)
        if folder:
            peft_model = peft.PeftModel.from_pretrained(self.network.module, folder)
            for name, parameter in peft_model.named_parameters():
                if ".base_layer." in name:  # merging writes into these, and on a CPU they are the originals
                    parameter.data = parameter.data.clone()
            peft_model.merge_and_unload()

    @contextmanager
    def trainable(self, training_run: TrainingRun, folder: Path) -> Iterator[None]:
        self.load_weights(None)
        torch.manual_seed(training_run.seed % 2**63)
        if training_run.start:
            peft_model = peft.PeftModel.from_pretrained(self.network.module, training_run.start, is_trainable=True)
        else:
            peft_model = self._with_new_adapter()
        if self.network.max_fast_length > 0:
            fuse_lora_layers(peft_model)
        try:
            yield
            _save_adapter(peft_model, folder)
        finally:
            peft_model.unload()

    def _with_new_adapter(self) -> peft.PeftModel:
        lora = peft.LoraConfig(
            r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for GPT-2's layers, and says so
            return peft.get_peft_model(self.network.module, lora, revision=self.revision)


def _save_adapter(peft_model: peft.PeftModel, folder: Path) -> None:
    lora = peft_model.peft_config["default"]
    lora.target_modules = sorted(lora.target_modules)  # a set's order would vary between processes
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
