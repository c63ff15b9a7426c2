"""The `Model` protocol for a causal language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from autotune.errors import InputError
from autotune.students.codec import Codec
from autotune.students.decoding import Decoded
from autotune.students.network import Network, pick_device, pick_dtype
from autotune.students.tree import by_tokens
from autotune.types import Floats, Input, Rollouts, Seeds

transformers.logging.disable_progress_bar()


def load_pretrained(name: str, revision: str | None, device_name: str) -> tuple[Any, Any]:
    """A model and its tokenizer. Only safetensors are read, and none of the repository's code runs."""
    device = pick_device(device_name)
    options = {"revision": revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        module = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=pick_dtype(device), use_safetensors=True, **options
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name!r} as a causal language model: {str(error).splitlines()[0]} "
            "Give a model's name on the Hugging Face Hub, or a folder with safetensors weights."
        ) from error
    return module.to(device), tokenizer


@dataclass(frozen=True)
class LanguageModel:
    network: Callable[[], Network]  # asked at each use: an ensemble's members take turns on one set of weights
    codec: Codec
    max_new_tokens: int
    context_length: int
    temperature: float = 1.0
    generate: Callable[..., list[Decoded]] | None = None  # in place of the network's

    def greedy(self, inputs: Sequence[Input]) -> Rollouts:
        return self._roll_out(inputs, None)

    def sample(self, inputs: Sequence[Input], seeds: Seeds) -> Rollouts:
        return self._roll_out(inputs, seeds)

    @torch.inference_mode()
    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        network = self.network()
        pairs = list(zip(self.codec.prompts(inputs), self.codec.targets(traces), strict=True))
        scores = []
        for batch in by_tokens([len(prompt) + len(target) for prompt, target in pairs], network.chunk_tokens):
            with network.attention_for(pairs[batch]):
                scores += network.log_probs(pairs[batch]).tolist()
        return np.array(scores)

    def _roll_out(self, inputs: Sequence[Input], seeds: Seeds | None) -> Rollouts:
        copies = 1 if seeds is None else seeds.shape[1]
        prompts = [tokens for tokens in self.codec.prompts(inputs) for _ in range(copies)]
        limits = np.minimum(self.max_new_tokens, self.context_length - np.array([len(p) for p in prompts]))
        flat_seeds = None if seeds is None or self.temperature == 0 else seeds.ravel()
        tokens, ended, log_probs = zip(
            *(self.generate or self.network().generate)(
                prompts, limits, self.codec.stops, flat_seeds, self.temperature
            ),
            strict=True,
        )
        return Rollouts(self.codec.texts(tokens), ~np.array(ended), None if seeds is None else np.array(log_probs))
