"""What an architecture needs and allows, found by trying it on a few tokens: configs word these things too freely."""

import math
from typing import Any, NamedTuple

import torch

from autotune.errors import InputError
from autotune.students.fast.agreement import fast_token_bytes, trial_logits
from autotune.students.memory import cache_bytes
from autotune.students.stock_decoder import StockDecoder


class Traits(NamedTuple):
    max_fast_length: float  # the longest sequence that the fast path gets right: 0 if none, and infinite if all
    rope_switch: float  # longer sequences have other rotary frequencies throughout; infinite for most models
    token_bytes: int  # that the cache holds for each token
    row_bytes: int  # and for each row, however long: a recurrent state


@torch.inference_mode()
def traits_of(module: Any) -> Traits:
    stock = StockDecoder(module)
    sizes: list[tuple[float, float]] = []  # of one row: its tokens and its bytes

    def note_size() -> None:
        n_rows = len(stock.attention_mask)
        sizes.append((stock.cached_tokens / n_rows, cache_bytes(stock.cache) / n_rows))

    try:
        stock_logits = trial_logits(stock, module.device, after_each_pass=note_size)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"A {module.config.model_type} model cannot decode a batch on {module.device} in {module.dtype} "
            f"({type(error).__name__}: {error}). Choose another model, device or dtype."
        ) from error
    (_, before), (n_tokens, after) = sizes
    token_bytes = max(0, round(after - before))
    in_fast_cache = fast_token_bytes(module, stock_logits)
    config = module.config.get_text_config()
    return Traits(
        max_fast_length=_attention_window(config) if in_fast_cache else 0,
        rope_switch=_rope_switch(config),
        token_bytes=max(token_bytes, in_fast_cache),
        row_bytes=max(0, round(after - n_tokens * token_bytes)),
    )


def _attention_window(config: Any) -> float:
    """The fast path attends to all earlier tokens, which is right only while they fit in the model's window."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    return min((window for window in windows if window), default=math.inf)


def _rope_switch(config: Any) -> float:
    """With longrope, transformers chooses the frequencies of a whole batch by its highest position."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]  # it may differ by kind of layer
    switches = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(switches, default=math.inf)
