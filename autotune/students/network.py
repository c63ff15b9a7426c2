"""A causal language model at the level of tokens: generate, and score continuations."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from autotune.students.avoiding import Fork
from autotune.students.decoding import BatchLimits, Decoded, Replies, decode
from autotune.students.fast.attention import flat_logits, tree_attention
from autotune.students.fast.decoder import FastDecoder
from autotune.students.fast.onednn import OneDnn
from autotune.students.fast.tree import Tree
from autotune.students.hardware import attention_kernels, total_memory
from autotune.students.memory import activation_bytes, decoder_layers, weight_bytes
from autotune.students.output_layer import OutputLayer
from autotune.students.stock_decoder import StockDecoder
from autotune.students.tokens import Tokens
from autotune.students.traits import Traits, traits_of
from autotune.types import Ints, Seeds

Pair = tuple[Tokens, Tokens]  # a prompt and its continuation
CPU_CACHE_BYTES = 3 * 2**30
_BYTES_A_LOGIT = 16  # sampling holds four float32 copies


class Network:
    """Wraps a transformers model, `module`. It chooses the batch sizes, and the fast or the stock path for each batch.

    Batch sizes follow from the hardware's totals, never from what is free, so that results repeat.
    """

    block_tokens: int  # that the fast decoder prefills at once
    micro_batch_tokens: int  # in one forward pass of training or scoring

    def __init__(self, module: Any, traits: Traits | None = None) -> None:
        self.module = module.eval()
        config, device = module.config.get_text_config(), module.device
        self.max_positions: int | None = getattr(config, "max_position_embeddings", None)
        with attention_kernels(device):
            self.traits = traits or traits_of(module)
        self.onednn = OneDnn(module)
        self.activation_bytes = activation_bytes(module)

        memory, weights = total_memory(device), weight_bytes(module)
        self.has_room_for_a_copy = 4 * weights <= memory  # of the weights
        cache_bytes = max(0, memory - weights * (2 if self.has_room_for_a_copy else 1)) // 2
        if device.type == "cpu":
            cache_bytes = min(cache_bytes, CPU_CACHE_BYTES)
            max_rows = 4096 if config.hidden_size < 256 else 128  # unless the model is tiny, more gain nothing
            self.micro_batch_tokens = max(1024, 2**20 // config.hidden_size)
            self.block_tokens = max(1024, 2**19 // config.hidden_size)
        else:
            max_rows = 4096
            self.micro_batch_tokens = 4096
            self.block_tokens = 16384  # large: each block adds kernel launches to every step
        row_bytes = self.traits.row_bytes + _BYTES_A_LOGIT * config.vocab_size
        self.batch_limits = BatchLimits(max_rows, cache_bytes, row_bytes, self.traits.token_bytes)
        self._is_on_fast_path = False  # in the block of `scoring`

    @cached_property
    def output_layer(self) -> OutputLayer:
        return OutputLayer(self.module)

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Tokens],
        limits: Ints,
        stops: Tokens,
        seeds: Seeds | None,
        temperature: float = 1.0,
        forks: Sequence[Fork] = (),
    ) -> list[Decoded]:
        """One continuation for each prompt, of at most `limits[i]` tokens. Without seeds it is greedy.

        A reply that outgrows the fast path, or its rotary frequencies, is read again and goes on among its like.
        """
        replies, device = Replies(prompts, limits, stops, seeds, temperature, forks), self.module.device
        with attention_kernels(device), self.onednn.for_decoding():
            for max_length in sorted({self.traits.max_fast_length, self.traits.rope_switch, math.inf}):
                if max_length <= self.traits.max_fast_length:
                    fast = partial(FastDecoder, self.module, self.block_tokens)
                    decode(fast, replies, max_length, self.batch_limits, device)
                else:
                    decode(partial(StockDecoder, self.module), replies, max_length, self._stock_limits(), device)
        return replies.results()

    def _stock_limits(self) -> BatchLimits:
        """The stock decoder reads all of its prompts at once, so one layer's activations count too."""
        one_layer = self.activation_bytes // max(1, len(decoder_layers(self.module)))
        return replace(self.batch_limits, token_bytes=self.batch_limits.token_bytes + one_layer)

    @contextmanager
    def scoring(self, pairs: Sequence[Pair]) -> Iterator[None]:
        """Hold this around `log_probs`, and around its backward pass, which may run the layers again."""
        _ = self.output_layer  # which tries the model with its own attention
        self._is_on_fast_path = max(map(_n_read, pairs)) <= self.traits.max_fast_length
        with ExitStack() as stack:
            stack.enter_context(attention_kernels(self.module.device))
            stack.enter_context(self.onednn.for_training())
            if self._is_on_fast_path:
                stack.enter_context(tree_attention(self.module))
            yield

    def log_probs(self, pairs: Sequence[Pair]) -> Tensor:
        """log p(continuation | prompt) for each pair, with gradients. Prompt tokens carry no loss."""
        return torch.stack([tokens.sum() for tokens in self.token_log_probs(pairs)])

    def token_log_probs(self, pairs: Sequence[Pair]) -> list[Tensor]:
        """For each pair, the log-probability of each token of its continuation."""
        found: dict[int, Tensor] = {}
        for is_long in (False, True):
            if places := [i for i, pair in enumerate(pairs) if (_n_read(pair) > self.traits.rope_switch) == is_long]:
                found.update(zip(places, self._in_one_pass([pairs[i] for i in places]), strict=True))
        return [found[i] for i in range(len(pairs))]

    def _in_one_pass(self, pairs: Sequence[Pair]) -> Sequence[Tensor]:
        module, device = self.module, self.module.device
        # For each token of each continuation: its pair, the position that predicts it, and the token itself.
        rows = torch.tensor([i for i, (_, target) in enumerate(pairs) for _ in target], device=device)
        positions = torch.tensor([len(p) - 1 + t for p, target in pairs for t in range(len(target))], device=device)
        labels = torch.tensor([token for _, target in pairs for token in target], device=device)

        sequences = [prompt + target[:-1] for prompt, target in pairs]
        if self._is_on_fast_path:
            tree = Tree(sequences, device)
            at = torch.zeros_like(rows), tree.paths[rows, positions]
            found = self.output_layer.log_probs(
                lambda: flat_logits(module, tree, tree.tokens, tree.positions)[None], at, labels
            )
        else:
            padded = pad_sequence([torch.tensor(sequence, device=device) for sequence in sequences], batch_first=True)
            found = self.output_layer.log_probs(
                lambda: module(input_ids=padded, use_cache=False).logits, (rows, positions), labels
            )
        return found.split([len(target) for _, target in pairs])


def _n_read(pair: Pair) -> int:
    """A continuation's last token is predicted, and never read."""
    return len(pair[0]) + len(pair[1]) - 1
