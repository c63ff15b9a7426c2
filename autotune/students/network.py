"""A causal language model at the level of tokens: generate, and score continuations."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from autotune.errors import InputError
from autotune.students.decoding import Decoded, Decoder, StockDecoder, decode
from autotune.students.fast.agreement import max_fast_length
from autotune.students.fast.attention import flat_logits, tree_attention, uses_tree_attention
from autotune.students.fast.decoder import FastDecoder
from autotune.students.fast.prepacked import PrepackedWeights
from autotune.students.fast.tree import Tree
from autotune.students.tokens import Tokens, batches_by_tokens
from autotune.types import Ints, Seeds

Pair = tuple[Tokens, Tokens]  # a prompt and its continuation
CPU_CACHE_BYTES = 3 * 2**30


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device = "{name}", but torch finds no CUDA device here. Use "auto".')
    return torch.device(name)


def pick_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        is_native = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    else:
        is_native = False
    return torch.bfloat16 if is_native else torch.float32


def _cache_bytes_per_token(module: Any) -> int:
    """A key and a value in each layer."""
    config = module.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * key_heads * head_dim * module.dtype.itemsize


class Network:
    """Wraps a transformers model, `module`. It chooses the batch sizes, and the fast or the stock path for each batch.

    Batch sizes follow from the hardware's totals, never from what is free, so that results repeat.
    """

    cache_tokens: int  # that the key-value cache may hold while decoding
    max_batch_rows: int  # while decoding
    block_tokens: int  # that the fast decoder prefills at once
    micro_batch_tokens: int  # in one forward pass of training or scoring

    def __init__(self, module: Any, fast: bool = True) -> None:
        self.module = module.eval()
        config = module.config.get_text_config()
        self.max_positions: int | None = getattr(config, "max_position_embeddings", None)
        if module.device.type == "cuda":
            cache_bytes = torch.cuda.get_device_properties(module.device).total_memory // 4
            self.cache_tokens = cache_bytes // _cache_bytes_per_token(module)
            self.max_batch_rows = 4096
            self.micro_batch_tokens = 8192
            self.block_tokens = min(self.cache_tokens // 8, 2**15)  # large: each block adds launches to every step
        else:
            self.cache_tokens = CPU_CACHE_BYTES // _cache_bytes_per_token(module)
            # Unless the model is tiny, a CPU gains nothing from more rows, and each batch is padded to its longest.
            self.max_batch_rows = 4096 if config.hidden_size < 256 else 96
            self.micro_batch_tokens = max(1024, 2**20 // config.hidden_size)
            self.block_tokens = self.micro_batch_tokens
        self.prepacked = PrepackedWeights(module)
        self.max_fast_length = max_fast_length(module, self.block_tokens) if fast else 0

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Tokens], limits: Ints, stops: Tokens, seeds: Seeds | None, temperature: float = 1.0
    ) -> list[Decoded]:
        """One continuation for each prompt, of at most `limits[i]` tokens. Without seeds it is greedy."""
        results = [Decoded.empty()] * len(prompts)
        # Sorted, like lengths share a batch and like prefixes lie side by side.
        order = sorted(np.flatnonzero(limits > 0).tolist(), key=lambda i: (len(prompts[i]), prompts[i]))
        lengths = [len(prompts[i]) + limits[i] for i in order]
        min_row_tokens = self.cache_tokens // self.max_batch_rows  # counting each row as this long caps the rows
        for batch in batches_by_tokens([max(length, min_row_tokens) for length in lengths], self.cache_tokens):
            rows = order[batch]
            with self.prepacked.applied():
                decoded = decode(
                    decoder=self._decoder_for(max(lengths[batch])),
                    prompts=[prompts[i] for i in rows],
                    limits=limits[rows],
                    stops=stops,
                    seeds=None if seeds is None else seeds[rows],
                    temperature=temperature,
                )
            for i, result in zip(rows, decoded, strict=True):
                results[i] = result
        return results

    def attention_for(self, pairs: Sequence[Pair]) -> AbstractContextManager[None]:
        """Hold this around `log_probs`, and around its backward pass, which may run the layers again."""
        longest = max(len(prompt) + len(target) for prompt, target in pairs)
        return tree_attention(self.module) if longest <= self.max_fast_length else nullcontext()

    def log_probs(self, pairs: Sequence[Pair]) -> Tensor:
        """log p(continuation | prompt) for each pair, with gradients. Prompt tokens carry no loss."""
        device = self.module.device
        # For each token of each continuation: its pair, the position that predicts it, and the token itself.
        rows = torch.tensor([i for i, (_, target) in enumerate(pairs) for _ in target], device=device)
        positions = torch.tensor([len(p) - 1 + t for p, target in pairs for t in range(len(target))], device=device)
        labels = torch.tensor([token for _, target in pairs for token in target], device=device)

        logits = self._logits([prompt + target[:-1] for prompt, target in pairs], rows, positions)
        losses = cross_entropy(logits.float(), labels, reduction="none")
        return -losses.new_zeros(len(pairs)).index_add(0, rows, losses)

    def _logits(self, sequences: list[Tokens], rows: Tensor, positions: Tensor) -> Tensor:
        """The logits at `positions[k]` of sequence `rows[k]`, for each k."""
        device = self.module.device
        if uses_tree_attention(self.module):
            tree = Tree(sequences, device)
            return flat_logits(self.module, tree, tree.tokens, tree.positions, at=tree.paths[rows, positions])
        padded = pad_sequence([torch.tensor(sequence, device=device) for sequence in sequences], batch_first=True)
        return self.module(input_ids=padded, use_cache=False).logits[rows, positions]

    def _decoder_for(self, longest: int) -> Decoder:
        if longest <= self.max_fast_length:
            return FastDecoder(self.module, self.block_tokens)
        return StockDecoder(self.module)
