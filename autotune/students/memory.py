"""How much memory a model takes, and training in less of it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.students.patching import replaced_forwards


def weight_bytes(module: Any) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def decoder_layers(module: Any) -> list[torch.nn.Module]:
    """Those of the language model, and not of an image encoder beside it."""
    return [layer for layer in module.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]


def activation_bytes(module: Any) -> int:
    """About what a token leaves behind for the backward pass: what enters and leaves each matrix, and a bit more."""
    active_experts = getattr(module.config.get_text_config(), "num_experts_per_tok", None) or 1
    n_values = 0
    for layer in decoder_layers(module):
        for weight in layer.parameters():
            if weight.ndim >= 2:  # with three dimensions, it is a stack of experts
                n_values += sum(weight.shape[-2:]) * (active_experts if weight.ndim == 3 else 1)
    return n_values * module.dtype.itemsize * 5 // 4


def gradient_checkpointing(module: Any) -> AbstractContextManager[None]:
    """Keep only each layer's input, and run the layer again in the backward pass.

    transformers' own switch works only in training mode, which would turn dropout on as well.
    """
    layers = decoder_layers(module)
    return replaced_forwards({layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})


def cache_bytes(cache: Any) -> int:
    """Of a transformers cache, whose layers may hold keys and values, or a recurrent state."""
    return sum(tensor.nbytes for layer in cache.layers for tensor in _tensors_in(vars(layer)) if tensor.ndim)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
