"""A CPU's matrix products by oneDNN, which torch ships with and does not always use.

torch gives float32 products to MKL, which on AMD's processors runs at half oneDNN's speed. And oneDNN rearranges a
weight for every product, unless it is given a rearranged copy.
"""

from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from autotune.students.fast import private_api
from autotune.students.patching import replaced_forwards

MAX_COPIED_PARAMETERS = 1e9  # up to this size, a second copy of a model's weights is spent on speed
MIN_WIDTH = 256  # of a layer's input; a smaller product is done sooner than oneDNN is called
_EXPECTED_ROWS = 96  # of a decoding batch; oneDNN chooses the layout by it


@cache
def is_usable(dtype: torch.dtype) -> bool:
    """Whether this torch has the private calls, and they give what `linear` does on this processor."""
    weight, inputs = torch.arange(48.0).view(6, 8).to(dtype) % 5, torch.arange(24.0).view(3, 8).to(dtype) % 3
    try:
        layouts = (weight, weight.T.contiguous().T, private_api.prepack_linear_weight(weight, _EXPECTED_ROWS))
        found = [private_api.onednn_linear(inputs, layout, None) for layout in layouts]
    except AttributeError, RuntimeError, TypeError:
        return False
    return torch.cpu.get_capabilities().get("avx2", False) and all(f.equal(linear(inputs, weight)) for f in found)


class OneDnn:
    """A model's linear layers. Each context does nothing where it would not help."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._layers: list[torch.nn.Linear] = []
        if module.device.type == "cpu" and is_usable(module.dtype):
            linears = (layer for layer in module.modules() if type(layer) is torch.nn.Linear)
            self._layers = [layer for layer in linears if layer.in_features >= MIN_WIDTH]
        self._can_copy = module.num_parameters() <= MAX_COPIED_PARAMETERS
        self._prepacked: dict[torch.nn.Linear, Tensor] = {}

    def clear(self) -> None:
        """Call this whenever the model's weights change."""
        self._prepacked.clear()

    def for_decoding(self) -> AbstractContextManager[None]:
        """The copies are made at first use. They carry no gradients."""
        if not self._can_copy:
            return self.for_training()
        if not self._prepacked:
            prepack = partial(private_api.prepack_linear_weight, expected_rows=_EXPECTED_ROWS)
            self._prepacked = {layer: prepack(layer.weight) for layer in self._layers}
        return replaced_forwards(
            {
                layer: partial(private_api.onednn_linear, weight=weight, bias=layer.bias)
                for layer, weight in self._prepacked.items()
            }
        )

    def for_training(self) -> AbstractContextManager[None]:
        """For frozen layers, whose only gradient is that of their inputs."""
        frozen = [layer for layer in self._layers if not layer.weight.requires_grad]
        if self.module.dtype != torch.float32:  # torch uses oneDNN for bfloat16 by itself
            frozen = []
        return replaced_forwards({layer: partial(_FrozenLinear.apply, layer.weight, layer.bias) for layer in frozen})


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.weight = weight
        return private_api.onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, private_api.onednn_linear(gradient, context.weight.T, None)
