"""What the `huggingface` and `transformer` students share: one network, into which each model is loaded in turn."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.config.students import NeuralConfig
from autotune.errors import AutoTuneError
from autotune.students.codec import Codec
from autotune.students.language_model import LanguageModel
from autotune.students.network import Network
from autotune.students.training import EncodedExample, Recipe, Trainer
from autotune.types import TrainingResult, TrainingRun

_LIMITS = "limits.json"
_DEFAULT_CONTEXT_LENGTH = 2**17  # where neither the config nor the model gives one


class NeuralStudent(ABC):
    """Wherever a method takes a model's folder, None means the untrained model."""

    retries = 8
    recipe: Recipe
    untrained_max_new_tokens: int

    def __init__(self, settings: NeuralConfig, module: Any, codec: Codec) -> None:
        self.settings = settings
        self.codec = codec
        self.network = Network(module)
        known_lengths = [length for length in (settings.context_length, self.network.max_positions) if length]
        self.context_length = min(known_lengths, default=_DEFAULT_CONTEXT_LENGTH)
        if settings.learning_rate:
            self.recipe = replace(self.recipe, learning_rate=settings.learning_rate)
        self._loaded_folder: Path | None = None
        self._is_loaded = True  # the network holds the weights of `_loaded_folder`

    @abstractmethod
    def load_weights(self, folder: Path | None) -> None:
        """Give the network a stored model's weights. For subclasses to define; users of a student call `load`."""

    @abstractmethod
    def trainable(self, training_run: TrainingRun, folder: Path) -> AbstractContextManager[None]:
        """Ready the network to train on from `training_run.start`, and save it in `folder` when the block succeeds."""

    def unload(self) -> None:
        """Forget which model the network holds, and the copies of its weights. Call this before they change."""
        self._is_loaded = False
        self.network.prepacked.clear()

    def load(self, folder: Path | None) -> LanguageModel:
        """The weights are loaded when the model is used."""
        return LanguageModel(
            get_network=partial(self._network_with, folder),
            codec=self.codec,
            max_new_tokens=self._max_new_tokens(folder),
            context_length=self.context_length,
        )

    def train(self, training_run: TrainingRun, folder: Path) -> TrainingResult:
        examples = self._encode(training_run)
        if not examples:
            raise AutoTuneError(
                f"All {len(training_run.examples)} examples are longer than the student's context of "
                f"{self.context_length} tokens. Raise student.context_length or choose another model, "
                "under a new run name: the traces are kept."
            )
        self.unload()
        module = self.network.module
        with self.trainable(training_run, folder):
            if self.settings.gradient_checkpointing:
                _enable_gradient_checkpointing(module)
            try:
                learned = Trainer(self.network, self.recipe).fit(examples, training_run)
            finally:
                module.eval()
                module.zero_grad()
        longest = max(len(target) for example in examples for target in example.targets)
        (folder / _LIMITS).write_text(json.dumps({"max_new_tokens": longest * 3 // 2 + 16}))
        return replace(learned, n_too_long=len(training_run.examples) - len(examples))

    def save_merged(self, folder: Path | None, destination: Path) -> None:
        """A folder that plain transformers loads, and that decodes as this student does."""
        module = self._network_with(folder).module
        module.generation_config = type(module.generation_config)(
            eos_token_id=self.codec.stops,
            pad_token_id=self.codec.end_token,
            max_new_tokens=self._max_new_tokens(folder),
        )
        module.save_pretrained(destination)
        self.codec.tokenizer.save_pretrained(destination)

    def _max_new_tokens(self, folder: Path | None) -> int:
        """The config's limit, or else the one that training set by the longest trace."""
        trained = json.loads((folder / _LIMITS).read_text())["max_new_tokens"] if folder else None
        return self.settings.max_new_tokens or trained or self.untrained_max_new_tokens

    def _network_with(self, folder: Path | None) -> Network:
        if not self._is_loaded or self._loaded_folder != folder:
            self.unload()
            self.load_weights(folder)
            self._loaded_folder = folder
            self._is_loaded = True
        return self.network

    def _encode(self, training_run: TrainingRun) -> list[EncodedExample]:
        """Targets that do not fit in the context are left out, and so is an example with none that fits."""
        prompts = self.codec.prompts([example.input for example in training_run.examples])
        all_targets = iter(
            self.codec.targets([target for example in training_run.examples for target in example.targets])
        )
        encoded = []
        for prompt, example in zip(prompts, training_run.examples, strict=True):
            targets = islice(all_targets, len(example.targets))
            fitting = [target for target in targets if len(prompt) + len(target) <= self.context_length]
            if fitting:
                encoded.append(EncodedExample(prompt, fitting, weight=example.weight, fresh=example.fresh))
        return encoded


def _enable_gradient_checkpointing(module: Any) -> None:
    module.activation_checkpointing_enable({"use_reentrant": False})
    # Only a layer in training mode checkpoints. `module.train()` would turn dropout on as well.
    for layer in module.modules():
        layer.training = hasattr(layer, "gradient_checkpointing")
