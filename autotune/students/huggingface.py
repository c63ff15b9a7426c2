"""LoRA on any causal language model. A model's folder is a PEFT adapter."""

import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from autotune.config.students import HuggingFaceConfig
from autotune.students.adapters import AdapterSlot, layers_to_adapt, write_copy_for_vllm
from autotune.students.codec import ANY_DAY, Codec, Format1Codec
from autotune.students.hardware import is_out_of_memory
from autotune.students.language_model import LanguageModel, load_pretrained
from autotune.students.neural import NeuralStudent
from autotune.students.recipe import Recipe
from autotune.students.usage import usage_code
from autotune.types import Prompt, TrainingRun

THINKING_MAX_NEW_TOKENS = 8192


class HuggingFaceStudent(NeuralStudent):
    first_quota = 128
    retries = 0  # nearly half of the traces that they find reach their answer by wrong reasoning
    untrained_max_new_tokens = 512
    recipe = Recipe(
        learning_rate=1e-3,
        warm_start_lr_factor=0.5,
        weight_decay=0.0,
        batch_size=8,
        passes=2,
        passes_if_few=8,
        min_steps=16,
        fitted_loss=0.5,
        fitted_token_loss=0.5,
    )

    def __init__(self, settings: HuggingFaceConfig, today: date | None = ANY_DAY, teaches_itself: bool = False) -> None:
        """`today` is the date that the chat template states. It is None in a run that version 0.1 began."""
        module, tokenizer = load_pretrained(settings.model, settings.revision, settings.device, settings.dtype)
        if not settings.learning_rate:  # wider models want smaller steps
            width = module.config.get_text_config().hidden_size
            settings = settings.model_copy(update={"learning_rate": self.recipe.learning_rate * min(1, 768 / width)})
        stops = module.generation_config.eos_token_id
        if today:
            codec = Codec(tokenizer, stops, settings.template, today, settings.template_arguments)
        else:
            codec = Format1Codec(tokenizer, stops, settings.template)
        super().__init__(settings, module, codec)
        if teaches_itself:  # its own traces are cheap, and some are lucky
            self.recipe = replace(self.recipe, passes_if_few=0)
        self.name = settings.model
        self.revision = None if Path(settings.model).is_absolute() else settings.revision  # a folder's is a digest
        self.lora_rank = settings.lora_rank
        self.server = settings.server
        self.shard_size = 256 if module.device.type == "cpu" and not self.server else 2048
        if today and codec.thoughts.are_expected:  # and a little training on short traces does not stop it
            self.untrained_max_new_tokens = self.min_new_tokens = THINKING_MAX_NEW_TOKENS
        self.slot = AdapterSlot(module, merges=self.network.has_room_for_a_copy)
        self._checked_on_server: set[str] = set()

    def load(self, folder: Path | None) -> LanguageModel:
        model = super().load(folder)
        if not self.server:
            return model
        from autotune.students.served import ServedModel  # the openai client is slow to import

        served = ServedModel(
            url=self.server,
            base_model=self.name,
            adapter=folder,
            get_network=model.get_network,
            get_base_network=partial(self._network_with, None),
            checked=self._checked_on_server,
        )
        return replace(model, remote_generate=served.generate)

    def load_weights(self, folder: Path | None) -> None:
        try:
            return self.slot.load(folder)
        except RuntimeError as error:  # something else, such as a local teacher, has the room for a merged copy
            if not (self.slot.merges and is_out_of_memory(error)):
                raise
        self.slot.merges = False
        self.slot.load(folder)

    def try_training(
        self, prompts: Sequence[Prompt], max_trace_tokens: int | None, folder: Path, is_new_run: bool
    ) -> list[str]:
        found = super().try_training(prompts, max_trace_tokens, folder, is_new_run)
        if self.server:  # which then has to load an adapter, and agree with us about it
            replace(self.load(folder), max_new_tokens=32).greedy([prompt.input for prompt in prompts[:4]])
            self.unload()
        return found

    def export(self, folder: Path | None, destination: Path, merged: bool = True) -> str:
        if merged or folder is None:
            return super().export(folder, destination)
        shutil.copytree(folder, destination)
        self._save_decoding(folder, destination)
        base = f"{self.name!r}, revision={self.revision!r}" if self.revision else repr(self.name)
        return usage_code(self.codec, self.network.module.dtype, base, merges=self.slot.merges)

    def _merged_state(self, folder: Path | None) -> dict[str, Tensor]:
        return self.slot.merged_state(folder)

    @contextmanager
    def trainable(self, training_run: TrainingRun, folder: Path) -> Iterator[None]:
        import peft  # only training needs it

        from autotune.students.fast.lora import fuse_lora_layers

        module = self.network.module
        self.load_weights(None)
        torch.manual_seed(training_run.seed % 2**63)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for GPT-2's layers, and says so
            if training_run.start:
                peft_model = peft.PeftModel.from_pretrained(module, training_run.start, is_trainable=True)
            else:
                rank, layers = self.lora_rank, layers_to_adapt(module)
                lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, task_type="CAUSAL_LM")
                peft_model = peft.get_peft_model(module, lora, revision=self.revision)
        if self.network.traits.max_fast_length > 0:
            fuse_lora_layers(peft_model)
        try:
            yield
            _save_adapter(peft_model, folder)
        finally:
            peft_model.unload()
        if self._is_text_part_of_a_larger_model():
            write_copy_for_vllm(folder)

    def _is_text_part_of_a_larger_model(self) -> bool:
        published = transformers.AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        return published.model_type != self.network.module.config.model_type


def _save_adapter(peft_model: Any, folder: Path) -> None:
    lora = peft_model.peft_config["default"]
    # peft shortens the names to a set of endings. Its order varies, and on loading it would match a mixture's experts.
    lora.target_modules = sorted(lora.target_modules if lora.target_parameters else peft_model.targeted_module_names)
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
