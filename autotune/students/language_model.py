"""The `Model` protocol for a causal language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import transformers

from autotune.errors import InputError
from autotune.students.avoiding import Fork, fork_of
from autotune.students.codec import Codec
from autotune.students.decoding import Decoded
from autotune.students.hardware import is_out_of_memory, pick_device, pick_dtype, total_memory
from autotune.students.memory import weight_bytes
from autotune.students.network import Network, Pair
from autotune.students.tokens import batches_by_tokens
from autotune.types import Evidence, Floats, Input, Rollouts, Seeds

transformers.logging.disable_progress_bar()


def load_pretrained(name: str, revision: str | None, device_name: str, dtype_name: str = "auto") -> tuple[Any, Any]:
    """A model and its tokenizer. Only safetensors are read, and no code from the Hub runs: not its kernels either."""
    device = pick_device(device_name)
    dtype = pick_dtype(device, dtype_name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        module = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, trust_remote_code=False, use_safetensors=True, dtype=dtype, use_kernels=False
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

    def sample(self, inputs: Sequence[Input], seeds: Seeds, avoid: Sequence[Sequence[str]] = ()) -> Rollouts:
        return self._roll_out(inputs, seeds, avoid)

    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats:
        return np.array([sum(tokens) for tokens in self._token_log_probs(self._pairs(inputs, traces))])

    def _pairs(self, inputs: Sequence[Input], traces: Sequence[str]) -> list[Pair]:
        return list(zip(self.codec.prompts(inputs), self.codec.targets(traces), strict=True))

    @torch.inference_mode()
    def _token_log_probs(self, pairs: Sequence[Pair]) -> list[list[float]]:
        network, scores = self.get_network(), []
        lengths = [len(prompt) + len(target) for prompt, target in pairs]
        for batch in batches_by_tokens(lengths, network.micro_batch_tokens):
            with network.scoring(pairs[batch]):
                scores += [tokens.tolist() for tokens in network.token_log_probs(pairs[batch])]
        return scores

    def _forks(self, inputs: Sequence[Input], avoid: Sequence[Sequence[str]]) -> list[Fork]:
        repeated = [prompt for prompt, texts in zip(inputs, avoid, strict=True) for _ in texts]
        pairs = self._pairs(repeated, list(chain.from_iterable(avoid)))
        scored = zip((target for _, target in pairs), self._token_log_probs(pairs), strict=True)
        return [fork_of(list(islice(scored, len(texts)))) for texts in avoid]

    def _roll_out(self, inputs: Sequence[Input], seeds: Seeds | None, avoid: Sequence[Sequence[str]] = ()) -> Rollouts:
        copies = 1 if seeds is None else seeds.shape[1]
        prompts = [tokens for tokens in self.codec.prompts(inputs) for _ in range(copies)]
        room = self.context_length - np.array([len(prompt) for prompt in prompts])
        limits = np.minimum(self.max_new_tokens, room)
        flat_seeds = None if seeds is None or self.temperature == 0 else seeds.ravel()

        generate = self.remote_generate or self.get_network().generate
        if any(avoid) and not self.remote_generate:
            generate = partial(generate, forks=[fork for fork in self._forks(inputs, avoid) for _ in range(copies)])
        decoded = generate(prompts, limits, self.codec.stops, flat_seeds, self.temperature)
        is_certain = seeds is not None and self.temperature == 0  # each sample is the greedy reply
        return Rollouts(
            texts=self.codec.texts([row.tokens for row in decoded]),
            cut_off=np.array([not row.ended for row in decoded]),
            log_probs=np.array([0.0 if is_certain else row.log_prob for row in decoded]),
        )
