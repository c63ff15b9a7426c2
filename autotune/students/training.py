"""Next-token training that can be interrupted anywhere and still end with the same weights."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from autotune.errors import AutoTuneError
from autotune.files import atomic
from autotune.students.network import Network
from autotune.students.tree import Tokens, by_tokens
from autotune.types import Learned, Lesson

CHECKPOINT_SECONDS = 30.0
MOST_REPLAY = 4  # earlier examples for each pass over a fresh one


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    continued_share: float  # of that rate, when training on from an earlier model
    weight_decay: float
    batch_size: int
    passes: int  # over the fresh examples; earlier ones are replayed among them
    min_steps: int
    fitted_loss: float  # nats a trace, below which more training on the same traces gains little
    few: float = math.inf  # examples, beyond which the rate and the decay fall


class Encoded(NamedTuple):
    prompt: Tokens
    targets: list[Tokens]
    weight: float
    fresh: bool

    @property
    def size(self) -> int:
        return sum(len(self.prompt) + len(target) for target in self.targets)


def schedule(examples: Sequence[Encoded], recipe: Recipe, seed: int) -> list[list[int]]:
    """The batches of a lesson. Its cost follows the fresh examples, so a run's total stays linear in its traces."""
    rng = np.random.default_rng(seed)
    is_fresh = np.array([example.fresh for example in examples])
    fresh, earlier = np.flatnonzero(is_fresh), np.flatnonzero(~is_fresh)

    def cycle(indices: np.ndarray, count: int) -> np.ndarray:
        laps = [rng.permutation(indices) for _ in range(math.ceil(count / len(indices)))] if len(indices) else []
        return np.concatenate([indices[:0], *laps])[:count]

    learned = cycle(fresh, recipe.passes * len(fresh))
    # Failures are a skewed sample, and a lesson that is half failures unlearns as much as it teaches.
    n_replayed = min(max(len(learned), min(len(earlier), MOST_REPLAY * len(learned))), recipe.passes * len(earlier))
    replayed = cycle(earlier, n_replayed or len(earlier))
    filler = cycle(
        np.arange(len(examples)), max(0, recipe.min_steps * recipe.batch_size - len(learned) - len(replayed))
    )
    # Spread each stream evenly over the lesson, so that an example's passes lie far apart.
    streams = (learned, replayed, filler)
    times = np.concatenate([np.linspace(0, 1, len(stream), endpoint=False) for stream in streams])
    order = np.concatenate(streams)[np.argsort(times, kind="stable")].tolist()
    return [order[i : i + recipe.batch_size] for i in range(0, len(order), recipe.batch_size)]


class Trainer:
    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        self.parameters = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, betas=(0.9, 0.98), fused=True)
        self.chunk_tokens = network.chunk_tokens
        self.losses: list[float] = []  # nats a trace, for each step taken

    def fit(self, examples: Sequence[Encoded], lesson: Lesson) -> Learned:
        batches = schedule(examples, self.recipe, lesson.seed)
        checkpoint = lesson.scratch / "checkpoint.safetensors"
        if checkpoint.exists():
            self._restore(checkpoint)
        # Large steps and strong decay keep a few examples from being memorised. Among many, they drown the rare ones.
        gentle = math.sqrt(min(1, self.recipe.few / len(examples)))
        self.optimizer.param_groups[0]["weight_decay"] = self.recipe.weight_decay * gentle
        peak = self.recipe.learning_rate * gentle * (self.recipe.continued_share if lesson.start else 1)
        # Adam starts each lesson afresh, and its first steps are full-sized whatever the gradient.
        warm_up, saved_at = max(4, len(batches) // 20), time.monotonic()
        for step in range(len(self.losses), len(batches)):
            scale = min((step + 1) / warm_up, (len(batches) - step) / max(1, len(batches) - warm_up + 1))
            self.optimizer.param_groups[0]["lr"] = peak * scale
            torch.manual_seed((lesson.seed + step) % 2**63)
            self._step([examples[i] for i in batches[step]])
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                self._save(checkpoint)
                saved_at = time.monotonic()
            lesson.progress(step + 1, len(batches))
        loss = float(np.mean(self.losses[-max(1, len(batches) // 5) :]))
        shrunk = self.chunk_tokens < self.network.chunk_tokens
        note = f"batches were cut to {self.chunk_tokens} tokens to fit in memory" if shrunk else ""
        return Learned(loss, len(batches), fitted=loss <= self.recipe.fitted_loss, note=note)

    def _step(self, batch: list[Encoded]) -> None:
        while True:
            self.optimizer.zero_grad()
            try:
                loss = self._backward(sorted(batch))
                break
            except torch.OutOfMemoryError as error:
                if self.chunk_tokens < min(example.size for example in batch):
                    raise AutoTuneError(
                        "One example does not fit in the device's memory. "
                        "Set student.gradient_checkpointing = true, and resume."
                    ) from error
                self.chunk_tokens //= 2
        if not math.isfinite(loss):
            raise AutoTuneError("Training diverged. Lower student.learning_rate, under a new run name.")
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.step()
        self.losses.append(loss)

    def _backward(self, batch: list[Encoded]) -> float:
        tokens = sum(example.weight * len(example.targets[0]) for example in batch)
        total = 0.0
        for chunk in by_tokens([example.size for example in batch], self.chunk_tokens):
            pairs = [(example.prompt, target) for example in batch[chunk] for target in example.targets]
            with self.network.attention_for(pairs):
                log_probs = self.network.log_probs(pairs)
                if len(pairs) > len(batch[chunk]):  # Algorithm 4: any one of a prompt's keepers will do
                    keepers = log_probs.split([len(example.targets) for example in batch[chunk]])
                    log_probs = torch.stack([own.logsumexp(0) for own in keepers])
                loss = -log_probs @ log_probs.new_tensor([example.weight for example in batch[chunk]])
                (loss / tokens).backward()
            total += loss.item()
        return total / sum(example.weight for example in batch)

    def _save(self, path: Path) -> None:
        tensors = {"losses": torch.tensor(self.losses, dtype=torch.float64), "chunk": torch.tensor(self.chunk_tokens)}
        for i, parameter in enumerate(self.parameters):
            tensors[f"{i}"] = parameter.detach()
            tensors |= {f"{i}.{name}": value for name, value in self.optimizer.state[parameter].items()}
        with atomic(path) as temporary:
            save_file(tensors, temporary)

    def _restore(self, path: Path) -> None:
        tensors = load_file(path)
        self.losses, self.chunk_tokens = tensors.pop("losses").tolist(), int(tensors.pop("chunk"))
        for key, value in tensors.items():
            index, _, name = key.partition(".")
            parameter = self.parameters[int(index)]
            if name:
                self.optimizer.state[parameter][name] = value.to(parameter.device, copy=True)
            else:
                parameter.data.copy_(value)
