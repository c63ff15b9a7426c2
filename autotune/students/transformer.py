"""A small Llama that reads bytes, trained from scratch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from autotune import config
from autotune.students.codec import Codec
from autotune.students.network import pick_device
from autotune.students.neural import NeuralStudent
from autotune.students.training import Recipe
from autotune.types import Lesson, with_answer

_WEIGHTS = "model.safetensors"


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([with_answer(".", "")[1:]])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>")


class TransformerStudent(NeuralStudent):
    shard_size = 1024
    first_quota = 256
    retries = 32
    untrained_max_new_tokens = 16  # it writes noise, however long
    recipe = Recipe(
        learning_rate=1e-2,
        continued_share=1.0,
        weight_decay=0.25,
        batch_size=16,
        passes=8,
        min_steps=700,
        fitted_loss=0.05,
        few=384,
    )

    def __init__(self, settings: config.TransformerStudent, seed: int) -> None:
        tokenizer = byte_tokenizer()
        shape = LlamaConfig(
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
        module = LlamaForCausalLM(shape)
        self._initial = {name: value.clone() for name, value in module.state_dict().items()}
        super().__init__(settings, module.to(pick_device(settings.device)), Codec(tokenizer))

    def _put_on(self, folder: Path | None) -> None:
        self.network.module.load_state_dict(load_file(folder / _WEIGHTS) if folder else self._initial)

    @contextmanager
    def _trainable(self, lesson: Lesson, folder: Path) -> Iterator[None]:
        self._put_on(lesson.start)
        yield
        save_file(self.network.module.state_dict(), folder / _WEIGHTS)
