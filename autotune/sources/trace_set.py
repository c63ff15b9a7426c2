"""What a run has asked its source for, and what it has got."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from autotune.method.records import Plan
from autotune.types import Input

Outcome = Literal[
    "kept",
    "unverified",  # kept as well: it states an answer, and the prompt has no gold
    "wrong",
    "no_answer",
    "cut_off",
    "refused",  # by the model
    "rejected",  # by the server, which will not take this prompt
    "hidden",  # a bare answer, whose reasoning the server withheld
    "improbable",  # right, but under Algorithm 4's probability floor
    "deferred",  # the server's fault
    "error",  # the verifier's fault
]
LEARNED = ("kept", "unverified")
NOT_A_REPLY = ("rejected", "deferred")  # not counted in n_cot or n_reference
NOT_A_TRY = (*NOT_A_REPLY, "error")
LIMITED = ("cut_off", "rejected", "hidden")  # a change of the source's limits may cure these

State = Literal[
    "kept",
    "uncovered",  # given up on: the eta of Remark 4.4
    "open",  # it has tries left for a later round
    "put_off",  # the same, because the round's rollouts were better spent on others
    "deferred",  # left alone until the run is next started
    "interrupted",  # the budget ran out first
]


@dataclass(slots=True)
class Trace:
    """Replies to one prompt with one outcome. A reference's rejects are folded into their first."""

    key: int
    sample: int
    outcome: Outcome
    text: str
    answer: str | None
    cause: str
    log_prob: float | None
    writer: str
    n_replies: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    n_hidden: int = 0  # replies whose reasoning was billed and withheld
    usd: float = 0.0
    is_stated: bool = False  # `usd` is not its tokens at the config's prices


class Asked(NamedTuple):
    """A prompt that went to the source in some round."""

    id: int
    key: int
    input: Input
    tries: int  # so far, with this source
    state: State
    n_checks: int

    @property
    def is_judged(self) -> bool:
        """It says something of how good the source is."""
        return self.state not in ("interrupted", "deferred", "put_off")


@dataclass
class TraceSet:
    inputs: dict[int, Input] = field(default_factory=dict)  # by key, as are the others
    bought: dict[int, tuple[str, ...]] = field(default_factory=dict)
    unverified: set[int] = field(default_factory=set)  # of what was bought or is owned
    writers: dict[int, str] = field(default_factory=dict)  # of what was bought
    owned: dict[int, tuple[str, ...]] = field(default_factory=dict)  # the user's own
    solved: dict[int, tuple[str, ...]] = field(default_factory=dict)  # the student's own
    tries: dict[int, int] = field(default_factory=dict)
    earlier_tries: dict[int, int] = field(default_factory=dict)  # with `self`: those of students before the latest
    uncovered: set[int] = field(default_factory=set)
    put_off: set[int] = field(default_factory=set)
    deferred: set[int] = field(default_factory=set)
    first_limited: dict[int, int] = field(default_factory=dict)  # the first sample that met one of the source's limits
    recent: deque[bool] = field(default_factory=lambda: deque(maxlen=200))  # whether each prompt gave a trace
    answers: deque[str] = field(default_factory=lambda: deque(maxlen=1000))  # of the latest traces

    def add(self, asked: Iterable[Asked], traces: Iterable[Trace]) -> None:
        for prompt in asked:
            self.inputs[prompt.key], self.tries[prompt.key] = prompt.input, prompt.tries
            self.uncovered.discard(prompt.key)
            self.put_off.discard(prompt.key)
            if prompt.state == "uncovered":
                self.uncovered.add(prompt.key)
            elif prompt.state == "put_off":
                self.put_off.add(prompt.key)
            elif prompt.state == "deferred":
                self.deferred.add(prompt.key)
            if prompt.is_judged:
                self.recent.append(prompt.state == "kept")
        for trace in traces:
            if trace.outcome == "unverified":
                self.unverified.add(trace.key)
            if trace.outcome in LEARNED:
                self.bought[trace.key] = (*self.bought.get(trace.key, ()), trace.text)
                self.writers[trace.key] = trace.writer
                self.answers.append(trace.answer or "")
            elif trace.outcome in LIMITED:
                self.first_limited.setdefault(trace.key, trace.sample)

    def traces_of(self, key: int) -> tuple[str, ...]:
        return self.bought.get(key) or self.owned.get(key) or self.solved.get(key, ())

    def is_settled(self, key: int) -> bool:
        if key in self.bought or key in self.owned or key in self.deferred:
            return True
        return key in self.uncovered and self.tries[key] != self.earlier_tries.get(key)

    def as_seen_by(self, plan: Plan) -> Self:
        """To check the teacher, it is asked even where the user has a trace."""
        return replace(self, owned={}) if plan.checks_teacher else self

    def offer_to_new_student(self) -> None:
        """Expert iteration: what one student could not solve, the next has all its tries for."""
        self.earlier_tries = {key: n for key, n in self.tries.items() if key not in self.bought}

    def start_again(self, new_source: bool = False, more_tries: bool = False, new_limits: bool = False) -> None:
        """The config or the prompts have changed, or the run was started again."""
        self.recent.clear()
        self.deferred.clear()
        if new_source or more_tries:
            self.uncovered.clear()
        if new_source:
            self.tries.clear()
            self.earlier_tries.clear()
            self.first_limited.clear()
        if new_limits:
            self.uncovered -= self.first_limited.keys()
            self.tries |= self.first_limited
            self.first_limited.clear()
