"""What a run has asked its source for, and what it has got."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autotune.types import Input

Outcome = Literal["kept", "wrong", "no_answer", "cut_off", "refused", "failed", "rejected", "improbable", "error"]
"""`improbable` is right but under Algorithm 4's probability floor; `error` is the verifier's fault."""


@dataclass(slots=True)
class Trace:
    """Replies to one prompt with one outcome. A reference's rejects are folded into their first."""

    key: int
    sample: int
    n_replies: int
    outcome: Outcome
    text: str
    answer: str | None
    cause: str
    log_prob: float | None
    input_tokens: int
    output_tokens: int
    n_hidden: int  # replies whose reasoning was billed and withheld
    usd: float


class Asked(NamedTuple):
    """A prompt that went to the source in some round."""

    id: int
    key: int
    input: Input
    tries: int  # so far in the run
    state: Literal["kept", "uncovered", "interrupted"]
    n_checks: int


@dataclass
class Holdings:
    inputs: dict[int, Input] = field(default_factory=dict)  # by key, as are the others
    bought: dict[int, tuple[str, ...]] = field(default_factory=dict)
    owned: dict[int, tuple[str, ...]] = field(default_factory=dict)  # the user's own
    solved: dict[int, tuple[str, ...]] = field(default_factory=dict)  # the student's own
    tries: dict[int, int] = field(default_factory=dict)
    uncovered: set[int] = field(default_factory=set)  # given up on: the eta of Remark 4.4
    first_cut_off: dict[int, int] = field(default_factory=dict)
    recent: deque[bool] = field(default_factory=lambda: deque(maxlen=200))  # whether each prompt gave a keeper
    answers: deque[str] = field(default_factory=lambda: deque(maxlen=1000))  # of the latest keepers

    def add(self, asked: Iterable[Asked], traces: Iterable[Trace]) -> None:
        for prompt in asked:
            self.inputs[prompt.key], self.tries[prompt.key] = prompt.input, prompt.tries
            if prompt.state == "uncovered":
                self.uncovered.add(prompt.key)
            if prompt.state != "interrupted":
                self.recent.append(prompt.state == "kept")
        for trace in traces:
            if trace.outcome == "kept":
                self.bought[trace.key] = (*self.bought.get(trace.key, ()), trace.text)
                self.answers.append(trace.answer or "")
            elif trace.outcome == "cut_off":
                self.first_cut_off.setdefault(trace.key, trace.sample)

    def traces_of(self, key: int) -> tuple[str, ...]:
        return self.bought.get(key) or self.owned.get(key) or self.solved.get(key, ())

    def is_settled(self, key: int) -> bool:
        return key in self.bought or key in self.owned or key in self.uncovered

    def reopen(self, more_tries: bool, longer_replies: bool) -> None:
        if more_tries:
            self.uncovered.clear()
        if longer_replies:
            self.uncovered -= self.first_cut_off.keys()
            self.tries |= self.first_cut_off
            self.first_cut_off.clear()
