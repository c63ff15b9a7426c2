"""From a model's last hidden states to log-probabilities, without holding all the logits at once.

With a vocabulary of 150,000, the logits of one long trace and their gradients take as much memory as a 3B model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

CHUNK_LOGITS = 2**25  # 128 MiB in float32


class OutputLayer:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.head = module.get_output_embeddings()
        self.config = module.config.get_text_config()
        self._is_separable = self._check()

    def log_probs(self, forward: Callable[[], Tensor], at: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        """`forward` calls the model and returns its logits. `at` has the row and the position of each label."""
        if not self._is_separable:
            return _log_probs(forward()[at], labels)
        states = self._hidden_states(forward)[at]
        size = max(1, CHUNK_LOGITS // self.config.vocab_size)
        chunks = zip(states.split(size), labels.split(size), strict=True)
        return torch.cat([self._chunk_log_probs(*chunk) for chunk in chunks])

    def _chunk_log_probs(self, states: Tensor, labels: Tensor) -> Tensor:
        if not states.requires_grad or self.head.weight.requires_grad:
            return _log_probs(self._logits(states), labels)
        # Each result depends on one state alone. So its gradient can be taken now, and the logits freed.
        detached = states.detach().requires_grad_()
        log_probs = _log_probs(self._logits(detached), labels)
        [slopes] = torch.autograd.grad(log_probs.sum(), detached)
        zeros_with_that_gradient = ((states - states.detach()) * slopes).sum(1)
        return log_probs.detach() + zeros_with_that_gradient

    def _logits(self, states: Tensor) -> Tensor:
        logits = self.head(states.to(self.head.weight.dtype))
        if factor := getattr(self.config, "logit_scale", None):  # Cohere
            logits = logits * factor
        if divisor := getattr(self.config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):  # Gemma
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _hidden_states(self, forward: Callable[[], Tensor]) -> Tensor:
        """What `forward` hands to the output layer, which is given just one position of it."""
        seen = []

        def intercept(_: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:, :1].detach()

        with self.head.register_forward_pre_hook(intercept):
            forward()
        return seen[0]

    def _check(self) -> bool:
        """Whether `_logits` does all that the model does to its hidden states. It is tried on large ones."""
        if self.head is None:
            return False
        width, device = self.head.weight.shape[1], self.module.device
        states = torch.linspace(-30, 30, width, device=device).to(self.module.dtype).view(1, 1, width)
        with torch.no_grad():
            expected = self._logits(states)
            with self.head.register_forward_pre_hook(lambda *_: states):
                found = self.module(input_ids=torch.tensor([[5]], device=device), use_cache=False).logits
        return found.shape == expected.shape and torch.allclose(found.float(), expected.float())


def _log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return -cross_entropy(logits.float(), labels, reduction="none")
