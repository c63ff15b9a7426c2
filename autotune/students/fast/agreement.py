"""Whether a model may take the fast path: try both paths on a few tokens, and compare."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autotune.students.decoding import Decoder, StockDecoder
from autotune.students.fast.decoder import FastDecoder
from autotune.students.fast.prepacked import MAX_COPIED_PARAMETERS

_PROMPTS = [[5, 9, 3, 7, 11], [5, 9, 8], [6, 4, 10, 3]]  # of unlike lengths, and two with a shared prefix
_TOLERANCE = 1e-3  # for a row's mean difference in logits, as a share of their standard deviation


def max_fast_length(module: Any, block_tokens: int) -> float:
    """The longest sequence that the fast path gets right: 0 if none, and infinite if all."""
    if not _fast_path_agrees(module, block_tokens):
        return 0
    # The fast path attends to all earlier tokens, which is right only while they fit in the model's window.
    config = module.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min((window for window in windows if window), default=math.inf)


@torch.no_grad()
def _fast_path_agrees(module: Any, block_tokens: int) -> bool:
    """State-space layers, ALiBi and attention sinks fail here."""
    fast = FastDecoder(module, block_tokens)
    try:
        with _in_float32(module):
            expected = _trial_logits(StockDecoder(module), module.device)
            found = _trial_logits(fast, module.device)
    except Exception:  # an architecture that does not pass the layout on can fail in any way
        return False
    if not fast.blocks[0].cache:  # the model never called our attention
        return False
    return bool(((found - expected).abs().mean(1) <= _TOLERANCE * expected.std(1)).all())


def _trial_logits(decoder: Decoder, device: torch.device) -> Tensor:
    """Prefill, finish the first row, and take a step with a different token on each of the others."""
    first = decoder.prefill(_PROMPTS)
    rows = decoder.keep_rows(np.array([False, True, True]))
    second = decoder.step(torch.tensor(11 + rows, device=device))
    return torch.cat([first, second[rows.argsort()]])


@contextmanager
def _in_float32(module: Any) -> Iterator[None]:
    """bfloat16's rounding would hide a wrong path. A large model is upcast a layer at a time, to spare memory."""
    originals = {parameter: parameter.data for parameter in module.parameters()}
    is_large = module.num_parameters() > MAX_COPIED_PARAMETERS

    def upcast(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters(recurse=False):
            parameter.data = parameter.data.float()

    def restore(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            parameter.data = originals[parameter]

    with ExitStack() as undo:
        undo.callback(restore, module)
        for layer in module.modules():
            undo.enter_context(layer.register_forward_pre_hook(upcast))
            if is_large:
                undo.enter_context(layer.register_forward_hook(restore))
        yield
