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
from autotune.students.hardware import is_out_of_memory, pick_device, pick_dtype, total_memory
from autotune.students.memory import weight_bytes
from autotune.students.network import Network
from autotune.students.tokens import batches_by_tokens
from autotune.types import Evidence, Floats, Input, Rollouts, Seeds

transformers.logging.disable_progress_bar()


def load_pretrained(name: str, revision: str | None, device_name: str, dtype_name: str = "auto") -> tuple[Any, Any]:
    """A model and its tokenizer. Only safetensors are read, and none of the repository's code runs."""
    device = pick_device(device_name)
    dtype = pick_dtype(device, dtype_name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        module = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, trust_remote_code=False, use_safetensors=True, dtype=dtype
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name!r} as a causal language model: {str(error).splitlines()[0]} "
            "Give a model's name on the Hugging Face Hub, or a folder with safetensors weights."
        ) from error
    try:
        return module.to(device), tokenizer
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"The weights of {name!r} take {weight_bytes(module) / 2**30:.1f} GiB in {dtype}, and {device} has no room "
            f"for them in its {total_memory(device) / 2**30:.1f} GiB. Free its memory, or choose a smaller model."
        ) from error


@dataclass(frozen=True)
class LanguageModel:
    get_network: Callable[[], Network]  # called at each use: an ensemble's members take turns in one network
    codec: Codec
    max_new_tokens: int
    context_length: int
    temperature: float = 1.0
    remote_generate: Callable[..., list[Decoded]] | None = None  # a server's, in place of `Network.generate`
    evidence: Evidence = "probability"

    def greedy(self, inputs: Sequence[Input]) -> Rollouts:
        return self._roll_out(inputs, None)

    def sample(self, inputs: Sequence[Input], seeds: Seeds) -> Rollouts:
        return self._roll_out(inputs, seeds)

    @torch.inference_mode()
    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        network = self.get_network()
        pairs = list(zip(self.codec.prompts(inputs), self.codec.targets(traces), strict=True))
        lengths = [len(prompt) + len(target) for prompt, target in pairs]
        scores = []
        for batch in batches_by_tokens(lengths, network.micro_batch_tokens):
            with network.scoring(pairs[batch]):
                scores += network.log_probs(pairs[batch]).tolist()
        return np.array(scores)

    def _roll_out(self, inputs: Sequence[Input], seeds: Seeds | None) -> Rollouts:
        copies = 1 if seeds is None else seeds.shape[1]
        prompts = [tokens for tokens in self.codec.prompts(inputs) for _ in range(copies)]
        room = self.context_length - np.array([len(prompt) for prompt in prompts])
        limits = np.minimum(self.max_new_tokens, room)
        flat_seeds = None if seeds is None or self.temperature == 0 else seeds.ravel()

        generate = self.remote_generate or self.get_network().generate
        decoded = generate(prompts, limits, self.codec.stops, flat_seeds, self.temperature)
        is_certain = seeds is not None and self.temperature == 0  # each sample is the greedy reply
        return Rollouts(
            texts=self.codec.texts([row.tokens for row in decoded]),
            cut_off=np.array([not row.ended for row in decoded]),
            log_probs=np.array([0.0 if is_certain else row.log_prob for row in decoded]),
        )
