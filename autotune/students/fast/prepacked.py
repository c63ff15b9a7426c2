"""oneDNN rearranges a bfloat16 weight for every matrix product, unless it is given a rearranged copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune.students.fast.attention import is_cpu_bfloat16
from autotune.students.fast.private_api import prepack_linear_weight, prepacked_linear

MAX_COPIED_PARAMETERS = 1e9  # up to this size, a second copy of a model's weights is spent on speed
_EXPECTED_ROWS = 96  # of a decoding batch; oneDNN chooses the layout by it


class PrepackedWeights:
    """Copies of a model's linear weights, made at first use. They carry no gradients."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._weights: dict[torch.nn.Linear, Tensor] = {}

    def clear(self) -> None:
        """Call this whenever the model's weights change."""
        self._weights.clear()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the linear layers use the copies. It does nothing where they would not help."""
        if not self._weights and self._would_help():
            layers = [layer for layer in self.module.modules() if type(layer) is torch.nn.Linear]
            self._weights = {layer: prepack_linear_weight(layer.weight, _EXPECTED_ROWS) for layer in layers}
        for layer, weight in self._weights.items():
            layer.forward = partial(prepacked_linear, weight=weight, bias=layer.bias)
        try:
            yield
        finally:
            for layer in self._weights:
                del layer.forward  # which uncovers the class's own

    def _would_help(self) -> bool:
        return is_cpu_bfloat16(self.module) and self.module.num_parameters() <= MAX_COPIED_PARAMETERS
