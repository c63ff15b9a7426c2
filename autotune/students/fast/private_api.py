"""Every use of a private name of torch, transformers or peft. Each has a test in tests/test_students.py.

If one goes away, the check in `agreement` or in `onednn` fails, and plain torch and transformers do the work.
"""

from typing import Any

import torch
from torch import Tensor


def get_attention_implementation(module: Any) -> str:
    """transformers has no public getter."""
    return module.config._attn_implementation


def set_attention_implementation(module: Any, name: str) -> None:
    """The public `set_attn_implementation` walks every submodule, and this is called twice for each decoded token."""
    module.config._attn_implementation = name


def prepack_linear_weight(weight: Tensor, expected_rows: int) -> Tensor:
    """A copy of `weight` in oneDNN's blocked layout. Publicly, only `torch.compile` makes one."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, expected_rows)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` by oneDNN, with no gradient. The last three arguments say: fuse no activation."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
