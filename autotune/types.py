"""The values that pass between curricula, sources, students and verifiers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Seeds = NDArray[np.uint64]
Texts = NDArray[np.object_]

Messages = list[dict[str, Any]]
Input = str | Messages
"""What a model is shown: plain text, or chat turns in OpenAI's form. The first turn holds the `tools`, if any."""

Verdict = Literal["correct", "wrong", "no_answer", "raised", "error"]
"""The last two are faults of the verifier: the user's function raised on this answer, or the check did not finish."""
Finish = Literal["complete", "cut_off", "refused", "rejected", "deferred"]
"""The last two are no reply: the server will not take this prompt, or keeps failing on it."""
Evidence = Literal["probability", "samples"]
"""What shows how sure a model is: the probability of its reply, or only how its samples vary."""
RequestId = tuple[int, int]
"""A prompt's key, and the number of the try."""
Progress = Callable[[int, int], None]
"""Called with (done, total) as long work advances."""


def silent(done: int, total: int) -> None:
    """The `Progress` that nobody watches."""


def as_messages(prompt: Input, template: str | None = None, system: str | None = None) -> Messages:
    """`prompt` as a chat. `template` wraps the user's last turn, and `system` leads the chat's own system turn."""
    turns, tools = split_tools([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
    if template:
        last = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
        turns[last] = turns[last] | {"content": template.replace("{prompt}", turns[last]["content"])}
    if system and turns[0]["role"] == "system":
        turns[0] = turns[0] | {"content": f"{system}\n\n{turns[0]['content']}"}
    elif system:
        turns.insert(0, {"role": "system", "content": system})
    return [turns[0] | {"tools": tools}, *turns[1:]] if tools else turns


def split_tools(messages: Messages) -> tuple[Messages, list[dict[str, Any]] | None]:
    """A chat's turns, and the tools that its first turn offers."""
    first, *rest = messages
    return [{key: value for key, value in first.items() if key != "tools"}, *rest], first.get("tools")


def with_answer(reasoning: str, answer: str) -> str:
    """A trace that ends by stating its answer in the form that every verifier reads."""
    return f"{reasoning}\nAnswer: {answer}" if reasoning else f"Answer: {answer}"


class Prompt(NamedTuple):
    """A row of a prompt set. Models are given `input` and nothing else."""

    id: int  # names the row; unsigned, 64 bits
    key: int  # names its content: equal to `id`, except among a built-in problem's repeats
    input: Input
    answer: str | None = None  # gold
    trace: str | None = None  # what the `recorded` teacher would reveal
    extra: Mapping[str, Any] | None = None  # the other columns, for a `python` verifier
    is_labelled: bool = True  # False: no reply to it can be verified


class Rollouts(NamedTuple):
    """What a model wrote, as columns: this is the hot path, so there is no object for each text."""

    texts: list[str]
    cut_off: Bools  # hit the token limit, or the prompt left no room
    log_probs: Floats | None = None  # of each text, where the model gets it at no cost


class Request(NamedTuple):
    prompt: Prompt
    sample: int  # 0 for a prompt's first try
    avoid: tuple[str, ...] = ()  # the same model's earlier replies to this prompt, which were wrong

    @property
    def id(self) -> RequestId:
        return self.prompt.key, self.sample


class Reply(NamedTuple):
    """A teacher's or reference's answer to one `Request`."""

    text: str  # reasoning that came in a field of its own leads, as <think>...</think>
    finish: Finish = "complete"
    cause: str = ""  # why it failed or was refused
    log_prob: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    hidden_tokens: int = 0  # reasoning that was billed and not sent
    stated_usd: float | None = None  # its cost, where that is not its tokens at the config's prices
    usd: float = 0.0  # its price, whether paid now or found in the trace store


class Example(NamedTuple):
    """One prompt to learn. The loss is weight * -log sum(p(target | input) for target in targets)."""

    input: Input
    targets: tuple[str, ...]
    weight: float = 1.0
    fresh: bool = True  # the model that training starts from has not seen it


@dataclass(frozen=True)
class TrainingRun:
    """One call of the base learner."""

    examples: Sequence[Example]
    start: Path | None  # the model to train on from; None is the untrained student
    seed: int
    scratch: Path  # survives an interruption: checkpoints go here
    progress: Progress = silent
    answers: Sequence[Example] = ()  # a second task, to be shown once: prompts that ask for the bare answer


@dataclass(frozen=True)
class TrainingResult:
    """A student's account of a `TrainingRun`."""

    loss: float | None = None
    steps: int = 0
    n_too_long: int = 0  # examples left out because they exceed the context
    fitted: bool = True  # False: more training on the same examples is likely to help
    note: str = ""  # anything else that shaped the result, such as a batch shrunk for memory
