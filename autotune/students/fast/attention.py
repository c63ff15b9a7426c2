"""Run a transformers model on one flat row of tokens, with no padding.

Every layer but attention treats tokens one by one, and so does not care which sequence they belong to.
Attention is replaced, through transformers' `AttentionInterface`, by a `Layout` that does know.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from autotune.students.fast.private_api import get_attention_implementation, set_attention_implementation

_IMPLEMENTATION = "autotune"
_ALIGNMENT = 32
_KNOWN_OPTIONS = {"scaling", "dropout", "position_ids", "cache_position"}


class Layout(Protocol):
    """Knows which tokens of the flat row attend to which."""

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attention for states of shape [tokens, heads, dim]."""


def _attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """transformers gives [1, heads, tokens, dim], and wants [1, tokens, heads, dim] and no attention weights."""
    # A cap on the scores matters only when they are large, so comparing a few logits could miss it.
    if unknown := {name for name, option in options.items() if isinstance(option, float | Tensor)} - _KNOWN_OPTIONS:
        raise NotImplementedError(f"The fast path has no {', '.join(sorted(unknown))}.")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = options["layout"].attend(layer, query, key, value, options.get("scaling"))
    return output.unsqueeze(0), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


@contextmanager
def tree_attention(module: Any) -> Iterator[None]:
    """Inside the block, call the model only through `flat_logits`."""
    previous = get_attention_implementation(module)
    set_attention_implementation(module, _IMPLEMENTATION)
    try:
        yield
    finally:
        set_attention_implementation(module, previous)


def flat_logits(module: Any, layout: Layout, tokens: Tensor, positions: Tensor, at: Tensor | None = None) -> Tensor:
    """Next-token logits after the tokens whose indices are in `at`, or after all. The others skip the output layer."""
    output = module(
        input_ids=tokens[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=0 if at is None else at,
        layout=layout,
    )
    return output.logits.squeeze(0)


def is_cpu_bfloat16(tensor_or_module: Any) -> bool:
    return tensor_or_module.dtype == torch.bfloat16 and tensor_or_module.device.type == "cpu"


def prefers_matmul(query: Tensor) -> bool:
    """On short sequences, the CPU's fused bfloat16 attention takes two to four times as long as two matmuls."""
    return is_cpu_bfloat16(query)


def matmul_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Attention for [rows, heads, tokens, dim] states. `bias` broadcasts to [rows * heads, queries, keys]."""
    scale = scale or query.shape[3] ** -0.5
    scores = torch.baddbmm(bias, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale)
    return (scores.softmax(2) @ value.flatten(0, 1)).unflatten(0, query.shape[:2])


def causal_matmul_attention(query: Tensor, key: Tensor, value: Tensor, start: int, scale: float | None) -> Tensor:
    """Causal attention for queries whose positions count from `start`, and keys whose positions count from 0."""
    rows, query_heads, n_queries, dim = query.shape
    _, key_heads, n_keys, _ = key.shape
    # Query heads that share a key head are treated as more queries of one head, so that no key is copied.
    group_size = query_heads // key_heads
    grouped = query.reshape(rows, key_heads, group_size * n_queries, dim)
    mask = query.new_full((n_queries, n_keys), -torch.inf).triu(start + 1).repeat(group_size, 1)
    return matmul_attention(grouped, key, value, mask, scale).view(rows, query_heads, n_queries, value.shape[3])


def causal_fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Of a GPU's fused kernels only flash attention lets heads share keys, and the unfused one holds every score."""
    if query.device.type != "cpu":
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


def aligned(width: int) -> int:
    """Round up: softmax is twice as fast on rows that fill whole vector registers."""
    return (width + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
