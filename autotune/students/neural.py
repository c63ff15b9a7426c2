"""What the `huggingface` and `transformer` students share: one network, into which each model is loaded in turn."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from autotune.config.students import NeuralConfig
from autotune.errors import AutoTuneError, InputError
from autotune.students.codec import Codec
from autotune.students.language_model import LanguageModel
from autotune.students.network import Network
from autotune.students.recipe import EncodedExample, Recipe
from autotune.students.training import TooLargeError, Trainer
from autotune.students.trial import ExpectedLengths
from autotune.students.usage import greedy_config, usage_code
from autotune.types import Example, Prompt, TrainingResult, TrainingRun

_LIMITS = "limits.json"
_DEFAULT_CONTEXT_LENGTH = 2**17  # where neither the config nor the model gives one


class NeuralStudent(ABC):
    """Wherever a method takes a model's folder, None means the untrained model."""

    retries = 8
    recipe: Recipe
    untrained_max_new_tokens: int
    min_new_tokens = 0  # the lowest limit that training may set

    def __init__(self, settings: NeuralConfig, module: Any, codec: Codec) -> None:
        self.settings = settings
        self.codec = codec
        self.network = Network(module)
        known_lengths = [length for length in (settings.context_length, self.network.max_positions) if length]
        self.context_length = min(known_lengths, default=_DEFAULT_CONTEXT_LENGTH)
        chosen = {"learning_rate", "passes", "batch_size", "gradient_checkpointing"}
        self.recipe = replace(self.recipe, **settings.model_dump(include=chosen, exclude_none=True))
        if settings.passes:
            self.recipe = self.recipe.with_exactly(settings.passes)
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
        self.network.onednn.clear()

    def load(self, folder: Path | None) -> LanguageModel:
        """The weights are loaded when the model is used."""
        return LanguageModel(
            get_network=partial(self._network_with, folder),
            codec=self.codec,
            max_new_tokens=self._max_new_tokens(folder),
            context_length=self.context_length,
        )

    def train(self, training_run: TrainingRun, folder: Path) -> TrainingResult:
        examples = self._encode(training_run.examples)
        if not examples:
            raise AutoTuneError(
                f"All {len(training_run.examples)} examples are longer than the student's context of "
                f"{self.context_length} tokens. Raise student.context_length or choose another model, "
                "under a new run name: the traces are kept."
            )
        learned = self._fit(examples, self.recipe, training_run, folder)
        return replace(learned, n_too_long=len(training_run.examples) - len(examples))

    def try_training(
        self, prompts: Sequence[Prompt], max_trace_tokens: int | None, folder: Path, is_new_run: bool
    ) -> list[str]:
        """Train one step on an example of the longest expected length, into an empty folder. Gives any warnings."""
        lengths = ExpectedLengths(
            self.codec, prompts, max_trace_tokens or self._max_new_tokens(None), self.context_length
        )
        if is_new_run:  # one that has begun cannot change its context
            lengths.require_that_most_fit()
        warnings, example = lengths.warnings(is_limit_known=max_trace_tokens is not None), lengths.longest_example()
        one_step = self.recipe.with_exactly(passes=1)
        try:
            self._fit([example], one_step, TrainingRun([], start=None, seed=0, scratch=folder), folder)
        except TooLargeError as error:
            raise InputError(
                f"The student cannot train on an example of {example.n_tokens:,} tokens, the longest expected, in the "
                f"memory of {self.network.module.device}. Lower the teacher's max_tokens or student.context_length, or "
                "choose a smaller model."
            ) from error
        except (RuntimeError, ValueError, TypeError, NotImplementedError) as error:
            raise InputError(
                f"The student fails a trial step of training ({type(error).__name__}: {error}). "
                "Choose another model, device or dtype."
            ) from error
        return warnings

    def export(self, folder: Path | None, destination: Path, merged: bool = True) -> str:
        """Write a folder that plain transformers loads. Gives Python code that decodes with it as this student does."""
        module = self._network_with(folder).module
        module.save_pretrained(destination, state_dict=self._merged_state(folder))
        self._save_decoding(folder, destination)
        return usage_code(self.codec, module.dtype)

    def _merged_state(self, folder: Path | None) -> dict[str, Tensor]:
        return self.network.module.state_dict()

    def _save_decoding(self, folder: Path | None, destination: Path) -> None:
        self.codec.tokenizer.save_pretrained(destination)
        greedy_config(self.codec, self._max_new_tokens(folder)).save_pretrained(destination)

    def _fit(
        self, examples: Sequence[EncodedExample], recipe: Recipe, training_run: TrainingRun, folder: Path
    ) -> TrainingResult:
        answers = self._encode(training_run.answers)
        self.unload()
        with self.trainable(training_run, folder):
            try:
                learned = Trainer(self.network, recipe).fit(examples, answers, training_run)
            finally:
                self.network.module.zero_grad()
        longest = max(len(target) for example in examples for target in example.targets)
        limit = max(longest * 3 // 2 + 16, self.min_new_tokens)
        (folder / _LIMITS).write_text(json.dumps({"max_new_tokens": limit}))
        return learned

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

    def _encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        """Targets that do not fit in the context are left out, and so is an example with none that fits."""
        prompts = self.codec.prompts([example.input for example in examples])
        all_targets = iter(self.codec.targets([target for example in examples for target in example.targets]))
        encoded = []
        for prompt, example in zip(prompts, examples, strict=True):
            targets = islice(all_targets, len(example.targets))
            fitting = [target for target in targets if len(prompt) + len(target) <= self.context_length]
            if fitting:
                encoded.append(EncodedExample(prompt, fitting, weight=example.weight, fresh=example.fresh))
        return encoded
