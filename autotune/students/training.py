"""Next-token training that can be interrupted anywhere and still end with the same weights."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from autotune.errors import AutoTuneError
from autotune.students.checkpoint import load_checkpoint, save_checkpoint
from autotune.students.hardware import is_out_of_memory, release_memory
from autotune.students.memory import gradient_checkpointing
from autotune.students.network import Network
from autotune.students.recipe import EncodedExample, Recipe, TrainingStep, mean_target_length, plan_steps
from autotune.students.tokens import batches_by_tokens
from autotune.types import TrainingResult, TrainingRun

CHECKPOINT_SECONDS = 30.0
MAX_ACTIVATION_BYTES = 3 * 2**30  # a forward pass that would keep more is checkpointed, by default


class TooLargeError(AutoTuneError):
    """One example does not fit in the device's memory."""


class Trainer:
    """Trains those of the network's parameters that require gradients, for one training run."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.network = network
        self.recipe = recipe
        self.parameters = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, betas=(0.9, 0.98), fused=True)
        self.micro_batch_tokens = network.micro_batch_tokens  # halved whenever memory runs out
        self.checkpointing = recipe.gradient_checkpointing  # turned on when it first does
        self.losses: list[float] = []  # nats a trace, for each step taken

    def fit(
        self, examples: Sequence[EncodedExample], answers: Sequence[EncodedExample], training_run: TrainingRun
    ) -> TrainingResult:
        steps = plan_steps(examples, answers, self.recipe, training_run.seed, is_warm=training_run.start is not None)
        checkpoint = training_run.scratch / "checkpoint.bin"
        state = load_checkpoint(checkpoint)
        if state is not None and self._is_of_these_parameters(state):
            self._load_state(state)

        # Large steps and strong decay keep a few examples from being memorised. Among many, they drown the rare ones.
        damping = math.sqrt(min(1, self.recipe.full_rate_examples / len(examples)))
        peak_lr = self.recipe.learning_rate * damping
        [param_group] = self.optimizer.param_groups
        param_group["weight_decay"] = self.recipe.weight_decay * damping

        saved_at = time.monotonic()
        for step in range(len(self.losses), len(steps)):
            param_group["lr"] = peak_lr * steps[step].lr_factor
            torch.manual_seed((training_run.seed + step) % 2**63)  # for each step, so that a resumed run draws the same
            self._step(steps[step].batch)
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                save_checkpoint(checkpoint, self._state())
                saved_at = time.monotonic()
            training_run.progress(step + 1, len(steps))
        return self._summary(examples, steps)

    def _summary(self, examples: Sequence[EncodedExample], steps: Sequence[TrainingStep]) -> TrainingResult:
        last_fifth = self.losses[-max(1, sum(step.is_closing for step in steps) // 5) :]
        loss = float(np.mean(last_fifth))
        note = ""
        if self.micro_batch_tokens < self.network.micro_batch_tokens:
            note = f"batches were cut to {self.micro_batch_tokens} tokens to fit in memory"
        fitted = self.recipe.is_fitted(loss, mean_target_length(examples))
        return TrainingResult(loss=loss, steps=len(steps), fitted=fitted, note=note)

    def _step(self, batch: list[EncodedExample]) -> None:
        loss = self._backward_within_memory(sorted(batch))  # sorted, like prompts share their prefixes
        if not math.isfinite(loss):
            raise AutoTuneError("Training diverged. Lower student.learning_rate, under a new run name.")
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.losses.append(loss)

    def _backward_within_memory(self, batch: list[EncodedExample]) -> float:
        while True:
            self.optimizer.zero_grad()
            try:
                return self._backward(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._use_less_memory([example.n_tokens for example in batch])
            release_memory(self.network.module.device)

    def _use_less_memory(self, sizes: list[int]) -> None:
        """Checkpointing comes first, since it leaves the weights as they would have been."""
        if self.checkpointing is not True:
            self.checkpointing = True
        elif len(list(batches_by_tokens(sizes, self.micro_batch_tokens))) < len(sizes):
            self.micro_batch_tokens //= 2
        else:
            raise TooLargeError(
                f"An example of {max(sizes):,} tokens does not fit in the device's memory, even with gradient "
                "checkpointing. Free some of its memory or use a larger device, and resume: the traces are kept."
            )

    def _checkpoints(self, n_tokens: int) -> bool:
        if self.checkpointing == "auto":
            return n_tokens * self.network.activation_bytes > MAX_ACTIVATION_BYTES
        return self.checkpointing

    def _backward(self, batch: list[EncodedExample]) -> float:
        """Accumulate the gradient of the loss per token, and return the loss per trace."""
        n_target_tokens = sum(example.weight * len(example.targets[0]) for example in batch)
        total = 0.0
        for part in batches_by_tokens([example.n_tokens for example in batch], self.micro_batch_tokens):
            micro_batch = batch[part]
            pairs = [(example.prompt, target) for example in micro_batch for target in example.targets]
            checkpoints = self._checkpoints(sum(example.n_tokens for example in micro_batch))
            with (
                self.network.scoring(pairs),
                gradient_checkpointing(self.network.module) if checkpoints else nullcontext(),
            ):
                loss = _weighted_loss(self.network.log_probs(pairs), micro_batch)
                (loss / n_target_tokens).backward()
            total += loss.item()
        return total / sum(example.weight for example in batch)

    def _state(self) -> dict[str, Tensor]:
        """Parameter 3 is stored as "3", and the optimizer's state for it as "3.exp_avg" and so on."""
        state = {
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "micro_batch_tokens": torch.tensor(self.micro_batch_tokens),
        }
        for i, parameter in enumerate(self.parameters):
            state[str(i)] = parameter.detach()
            for name, value in self.optimizer.state[parameter].items():
                state[f"{i}.{name}"] = value
        return state

    def _is_of_these_parameters(self, state: dict[str, Tensor]) -> bool:
        """Another version may have adapted other layers. Training then starts over."""
        shapes = {key: value.shape for key, value in state.items() if key.isdigit()}
        return shapes == {str(i): parameter.shape for i, parameter in enumerate(self.parameters)}

    def _load_state(self, state: dict[str, Tensor]) -> None:
        self.losses = state.pop("losses").tolist()
        self.micro_batch_tokens = int(state.pop("micro_batch_tokens"))
        for key, value in state.items():
            index, _, name = key.partition(".")
            parameter = self.parameters[int(index)]
            if name:
                self.optimizer.state[parameter][name] = value.to(parameter.device, copy=True)
            else:
                parameter.data.copy_(value)


def _weighted_loss(log_probs: Tensor, examples: Sequence[EncodedExample]) -> Tensor:
    """`log_probs` has one entry for each target of each example."""
    if len(log_probs) > len(examples):  # Algorithm 4: any one of a prompt's targets will do
        by_example = log_probs.split([len(example.targets) for example in examples])
        log_probs = torch.stack([own.logsumexp(0) for own in by_example])
    return -log_probs @ log_probs.new_tensor([example.weight for example in examples])
