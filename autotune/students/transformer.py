"""A small Llama that reads bytes, trained from scratch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from autotune.config.students import TransformerConfig
from autotune.students.codec import Codec
from autotune.students.hardware import pick_device
from autotune.students.neural import NeuralStudent
from autotune.students.recipe import Recipe
from autotune.types import TrainingRun, with_answer

_WEIGHTS = "model.safetensors"


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte, one for the label that leads an answer, and one for the end of text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    answer_label = with_answer(reasoning=".", answer="").removeprefix(".")  # "\nAnswer: "
    tokenizer.add_tokens([answer_label])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>")


class TransformerStudent(NeuralStudent):
    shard_size = 1024
    first_quota = 256
    retries = 32
    untrained_max_new_tokens = 16  # it writes noise, however long
    recipe = Recipe(
        learning_rate=1e-2,
        warm_start_lr_factor=1.0,
        weight_decay=0.25,
        batch_size=16,
        passes=8,
        min_steps=700,
        fitted_loss=0.05,
        fitted_token_loss=0.0005,
        full_rate_examples=384,
    )

    def __init__(self, settings: TransformerConfig, seed: int) -> None:
        tokenizer = byte_tokenizer()
        architecture = LlamaConfig(
            vocab_size=len(tokenizer),
            max_position_embeddings=settings.context_length or 2048,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=3,
            num_attention_heads=4,
            initializer_range=0.05,
        )
        torch.manual_seed(seed)
        module = LlamaForCausalLM(architecture)
        self._initial_weights = {name: value.clone() for name, value in module.state_dict().items()}
        super().__init__(settings, module.to(pick_device(settings.device)), Codec(tokenizer))

    def load_weights(self, folder: Path | None) -> None:
        weights = load_file(folder / _WEIGHTS) if folder else self._initial_weights
        self.network.module.load_state_dict(weights)

    @contextmanager
    def trainable(self, training_run: TrainingRun, folder: Path) -> Iterator[None]:
        self.load_weights(training_run.start)
        yield
        save_file(self.network.module.state_dict(), folder / _WEIGHTS)
