"""Next-token training that can be interrupted anywhere and still end with the same weights."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune.errors import AutoTuneError
from autotune.students.checkpoint import load_checkpoint, save_checkpoint
from autotune.students.hardware import is_out_of_memory, release_memory
from autotune.students.memory import gradient_checkpointing
from autotune.students.network import Network
from autotune.students.tokens import Tokens, batches_by_tokens
from autotune.types import Ints, TrainingResult, TrainingRun

CHECKPOINT_SECONDS = 30.0
MAX_REPLAY_RATIO = 4  # earlier examples for each showing of a fresh one
SHORT_TRACE_TOKENS = 64  # up to this length, a student can learn to write a trace word for word
MAX_ACTIVATION_BYTES = 3 * 2**30  # a forward pass that would keep more is checkpointed, by default


class TooLargeError(AutoTuneError):
    """One example does not fit in the device's memory."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A kind of student's hyperparameters."""

    learning_rate: float
    warm_start_lr_factor: float  # scales that rate when training on from an earlier model
    weight_decay: float
    batch_size: int
    passes: int  # over the fresh examples; earlier ones are replayed among them
    min_steps: int
    fitted_loss: float  # nats a trace, below which more training on the same traces gains little
    fitted_token_loss: float  # and for a long trace, nats a token: its wording cannot all be foreseen
    full_rate_examples: float = math.inf  # with more examples than this, the rate and the decay fall
    gradient_checkpointing: bool | Literal["auto"] = "auto"

    def is_fitted(self, loss: float, n_tokens: float) -> bool:
        """For a mean loss on traces of a mean length."""
        return loss <= max(self.fitted_loss, self.fitted_token_loss * (n_tokens - SHORT_TRACE_TOKENS))


class EncodedExample(NamedTuple):
    """An `Example` in tokens."""

    prompt: Tokens
    targets: list[Tokens]
    weight: float
    fresh: bool

    @property
    def n_tokens(self) -> int:
        return sum(len(self.prompt) + len(target) for target in self.targets)


def plan_batches(examples: Sequence[EncodedExample], recipe: Recipe, seed: int) -> list[list[int]]:
    """Each step's examples, by index. The cost follows the fresh ones, so a run's total stays linear in its traces."""
    rng = np.random.default_rng(seed)
    is_fresh = np.array([example.fresh for example in examples])
    fresh, earlier = np.flatnonzero(is_fresh), np.flatnonzero(~is_fresh)

    n_fresh = recipe.passes * len(fresh)
    n_replayed = _n_replayed(n_fresh, len(earlier), recipe.passes)
    n_filler = max(0, recipe.min_steps * recipe.batch_size - n_fresh - n_replayed)
    streams = [
        _shuffled_passes(fresh, n_fresh, rng),
        _shuffled_passes(earlier, n_replayed, rng),
        _shuffled_passes(np.arange(len(examples)), n_filler, rng),
    ]
    # Spread each stream evenly over the training run, so that an example's showings lie far apart.
    times = np.concatenate([np.linspace(0, 1, len(stream), endpoint=False) for stream in streams])
    order = np.concatenate(streams)[np.argsort(times, kind="stable")].tolist()
    return [order[i : i + recipe.batch_size] for i in range(0, len(order), recipe.batch_size)]


def _n_replayed(n_fresh: int, n_earlier: int, passes: int) -> int:
    """How many showings of earlier examples go with `n_fresh` showings of fresh ones."""
    if n_fresh == 0:
        return n_earlier
    # Failures are a skewed sample, and a training run that is half failures unlearns as much as it teaches.
    wanted = max(n_fresh, min(n_earlier, MAX_REPLAY_RATIO * n_fresh))
    return min(wanted, passes * n_earlier)


def _shuffled_passes(indices: Ints, count: int, rng: np.random.Generator) -> Ints:
    """`count` of the indices, from one shuffle after another."""
    if count == 0:
        return np.zeros(0, np.int64)
    passes = [rng.permutation(indices) for _ in range(math.ceil(count / len(indices)))]
    return np.concatenate(passes)[:count]


def _lr_schedule(step: int, n_steps: int) -> float:
    """The share of the peak rate: a linear warm-up, then a linear decay."""
    # Adam starts each training run afresh, and its first steps are full-sized whatever the gradient.
    warm_up = max(4, n_steps // 20)
    return min((step + 1) / warm_up, (n_steps - step) / max(1, n_steps - warm_up + 1))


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

    def fit(self, examples: Sequence[EncodedExample], training_run: TrainingRun) -> TrainingResult:
        batches = plan_batches(examples, self.recipe, training_run.seed)
        checkpoint = training_run.scratch / "checkpoint.bin"
        state = load_checkpoint(checkpoint)
        if state is not None and self._is_of_these_parameters(state):
            self._load_state(state)

        # Large steps and strong decay keep a few examples from being memorised. Among many, they drown the rare ones.
        damping = math.sqrt(min(1, self.recipe.full_rate_examples / len(examples)))
        peak_lr = self.recipe.learning_rate * damping
        if training_run.start:
            peak_lr *= self.recipe.warm_start_lr_factor
        [param_group] = self.optimizer.param_groups
        param_group["weight_decay"] = self.recipe.weight_decay * damping

        saved_at = time.monotonic()
        for step in range(len(self.losses), len(batches)):
            param_group["lr"] = peak_lr * _lr_schedule(step, len(batches))
            torch.manual_seed((training_run.seed + step) % 2**63)  # for each step, so that a resumed run draws the same
            self._step([examples[i] for i in batches[step]])
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                save_checkpoint(checkpoint, self._state())
                saved_at = time.monotonic()
            training_run.progress(step + 1, len(batches))
        return self._summary(examples, len(batches))

    def _summary(self, examples: Sequence[EncodedExample], n_steps: int) -> TrainingResult:
        last_fifth = self.losses[-max(1, n_steps // 5) :]
        loss = float(np.mean(last_fifth))
        note = ""
        if self.micro_batch_tokens < self.network.micro_batch_tokens:
            note = f"batches were cut to {self.micro_batch_tokens} tokens to fit in memory"
        n_tokens = float(np.mean([len(example.targets[0]) for example in examples]))
        return TrainingResult(loss=loss, steps=n_steps, fitted=self.recipe.is_fitted(loss, n_tokens), note=note)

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
