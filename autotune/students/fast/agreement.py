"""Whether a model may take the fast path: try both paths on a few tokens, on the model's device, and compare."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autotune.students.decoding import Decoder
from autotune.students.fast.decoder import FastDecoder
from autotune.students.fast.onednn import MAX_COPIED_PARAMETERS
from autotune.students.stock_decoder import StockDecoder

_PROMPTS = [[5, 9, 8], [6, 4, 10, 3], [5, 9, 3, 7, 11]]  # of unlike lengths, and two with a shared prefix
_TOLERANCE = 1e-3  # for a row's mean difference in logits, as a share of their standard deviation
_ROUNDING_FACTOR = 4  # in bfloat16, the fast path may be this much further from float32 than the stock path is


def fast_token_bytes(module: Any, stock_logits: Tensor) -> int:
    """What the fast decoder caches for a token, or 0 if it does not suit the model, as with state-space layers.

    Float32 shows a wrong formula, which rounding would hide. The model's own dtype shows a faulty kernel.
    """
    try:
        fast = FastDecoder(module)
        found = trial_logits(fast, module.device)
        exact, found_exact = stock_logits, found
        if module.dtype != torch.float32:
            with _in_float32(module):
                exact = trial_logits(StockDecoder(module), module.device)
                found_exact = trial_logits(FastDecoder(module), module.device)
    except Exception:  # an architecture that does not pass the layout on, or a private name that is gone
        return 0
    rounding = _distance(stock_logits, exact)
    agrees = _distance(found_exact, exact) <= _TOLERANCE
    agrees_when_rounded = _distance(found, exact) <= _TOLERANCE + _ROUNDING_FACTOR * rounding
    return fast.token_bytes if agrees and agrees_when_rounded else 0


def trial_logits(decoder: Decoder, device: torch.device, after_each_pass: Callable[[], None] = lambda: None) -> Tensor:
    """Prefill, finish the first row, and take a step with a different token on each of the others."""
    first = decoder.add_rows(_PROMPTS)
    after_each_pass()
    rows = decoder.keep_rows(np.array([False, True, True]))
    second = decoder.step(torch.tensor(11 + rows, device=device))
    after_each_pass()
    return torch.cat([first, second[rows.argsort()]]).float()


def _distance(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).abs().mean(1) / expected.std(1)).max())


@contextmanager
def _in_float32(module: Any) -> Iterator[None]:
    """A large model is upcast a layer at a time, to spare memory."""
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
            if is_large and isinstance(layer, torch.nn.Embedding):  # of which a few rows are used
                undo.enter_context(layer.register_forward_hook(lambda _, __, output: output.float()))
                continue
            undo.enter_context(layer.register_forward_pre_hook(upcast))
            if is_large:
                undo.enter_context(layer.register_forward_hook(restore))
        yield
