"""What the `huggingface` and `transformer` students share: one network that takes on each model in turn."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import config
from autotune.errors import AutoTuneError
from autotune.students.codec import Codec
from autotune.students.language_model import LanguageModel
from autotune.students.network import Network
from autotune.students.training import Encoded, Recipe, Trainer
from autotune.types import Learned, Lesson

_LIMITS = "limits.json"


class NeuralStudent(ABC):
    retries = 8
    recipe: Recipe
    untrained_max_new_tokens: int

    def __init__(self, settings: config.NeuralStudent, module: Any, codec: Codec) -> None:
        self.settings, self.codec, self.network = settings, codec, Network(module)
        self.context_length = min(filter(None, (settings.context_length, self.network.max_positions)), default=1 << 17)
        self.recipe = replace(self.recipe, learning_rate=settings.learning_rate or self.recipe.learning_rate)
        self._wearing: tuple[Path | None] | None = (None,)  # None while the weights are no stored model's

    @abstractmethod
    def _put_on(self, folder: Path | None) -> None:
        """Give the network a stored model's weights."""

    @abstractmethod
    def _trainable(self, lesson: Lesson, folder: Path) -> AbstractContextManager[None]:
        """Ready the network to train on from `lesson.start`, and save it in `folder` afterwards."""

    def load(self, folder: Path | None) -> LanguageModel:
        limit = json.loads((folder / _LIMITS).read_text())["max_new_tokens"] if folder else None
        limit = self.settings.max_new_tokens or limit or self.untrained_max_new_tokens
        return LanguageModel(lambda: self._network_of(folder), self.codec, limit, self.context_length)

    def train(self, lesson: Lesson, folder: Path) -> Learned:
        examples = self._encode(lesson)
        if not examples:
            raise AutoTuneError(
                f"All {len(lesson.examples)} examples are longer than the student's context of "
                f"{self.context_length} tokens. Raise student.context_length or choose another model, "
                "under a new run name: the traces are kept."
            )
        self._take_off()
        module = self.network.module
        with self._trainable(lesson, folder):
            if self.settings.gradient_checkpointing:
                module.activation_checkpointing_enable({"use_reentrant": False})
                for layer in module.modules():  # only a layer in training mode checkpoints; dropout stays off
                    layer.training = hasattr(layer, "gradient_checkpointing")
            try:
                learned = Trainer(self.network, self.recipe).fit(examples, lesson)
            finally:
                module.eval().zero_grad()
        longest = max(len(target) for example in examples for target in example.targets)
        (folder / _LIMITS).write_text(json.dumps({"max_new_tokens": longest * 3 // 2 + 16}))
        return replace(learned, n_too_long=len(lesson.examples) - len(examples))

    def save_merged(self, folder: Path | None, destination: Path) -> None:
        """A folder that plain transformers loads, and that decodes as this student does."""
        module, model = self._network_of(folder).module, self.load(folder)
        module.generation_config = type(module.generation_config)(
            eos_token_id=self.codec.stops, pad_token_id=self.codec.end, max_new_tokens=model.max_new_tokens
        )
        module.save_pretrained(destination)
        self.codec.tokenizer.save_pretrained(destination)

    def _network_of(self, folder: Path | None) -> Network:
        if self._wearing != (folder,):
            self._take_off()
            self._put_on(folder)
            self._wearing = (folder,)
        return self.network

    def _take_off(self) -> None:
        self._wearing = None
        self.network.packed.clear()

    def _encode(self, lesson: Lesson) -> list[Encoded]:
        prompts = self.codec.prompts([example.input for example in lesson.examples])
        traces = iter(self.codec.targets([target for example in lesson.examples for target in example.targets]))
        encoded = []
        for prompt, example in zip(prompts, lesson.examples, strict=True):
            targets = [next(traces) for _ in example.targets]
            if fitting := [target for target in targets if len(prompt) + len(target) <= self.context_length]:
                encoded.append(Encoded(prompt, fitting, example.weight, example.fresh))
        return encoded
