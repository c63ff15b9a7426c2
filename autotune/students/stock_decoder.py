"""The `Decoder` that suits any architecture: the calls of transformers' `generate`, on left-padded prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from autotune.students.tokens import Tokens
from autotune.types import Bools, Ints


class StockDecoder:
    can_refill = False

    def __init__(self, module: Any) -> None:
        self.module = module
        self.cache: Any = None
        self.attention_mask = torch.zeros(0, 0)

    @property
    def cached_tokens(self) -> int:
        return self.attention_mask.numel()

    def add_rows(self, prompts: Sequence[Tokens]) -> Tensor:
        width = max(len(prompt) for prompt in prompts)

        def left_padded(rows: Sequence[Tokens]) -> Tensor:
            return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=self.module.device)

        self.attention_mask = left_padded([[1] * len(prompt) for prompt in prompts])
        return self._forward(left_padded(prompts))

    def keep_rows(self, wanted: Bools) -> Ints:
        rows = np.flatnonzero(wanted)
        if not wanted.all():
            index = torch.from_numpy(rows).to(self.module.device)
            self.attention_mask = self.attention_mask[index]
            self.cache.reorder_cache(index)  # made for beam search, it is the one way that every kind of cache has
        return rows

    def step(self, tokens: Tensor) -> Tensor:
        self.attention_mask = pad(self.attention_mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self.attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = self.module.prepare_inputs_for_generation(  # in which Mamba, for one, drops the mask after the prompt
            tokens,
            attention_mask=self.attention_mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            cache=self.cache,
            is_first_iteration=self.cache is None,
        )
        output = self.module(**inputs)
        self.cache = output.cache
        return output.logits[:, -1]
