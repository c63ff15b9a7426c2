"""Ask for replies until each prompt has a verified trace or has had its tries.

With a teacher that is a paid query and a retry or two. With a reference it is Algorithm 4, which
departs from the paper in one way by default: a prompt is left at its first verified trace.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from autotune.config.roles import SourceConfig
from autotune.errors import SourceError
from autotune.method.allocation import WORTH_AVOIDING
from autotune.method.bounds import upper_bound
from autotune.protocols import RoundContext, TraceWriter, Verifier
from autotune.sources.judging import Judged, judge
from autotune.sources.trace_set import LEARNED, NOT_A_REPLY, NOT_A_TRY, Asked, State, Trace, TraceSet
from autotune.types import Prompt, Reply, Request
from autotune.verifiers.grader import Grader

FIRST_CHUNK, LARGEST_CHUNK = 32, 4096  # prompts; a source is trusted with more as it shows that it works
LARGEST_WAVE = 1 << 16  # requests
FEW_FAULTS = 8  # of the verifier, in one wave: more than this are no accident


@dataclass
class Delivery:
    asked: list[Asked] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    n_replies: int = 0  # n_cot, or n_reference
    halt: Literal["budget", "source_failing"] | None = None


@dataclass
class Source:
    settings: SourceConfig
    generator: TraceWriter
    verifier: Verifier
    writer: str
    delta: float

    def fetch(
        self,
        selected: Sequence[Prompt],
        trace_set: TraceSet,
        allowance: int | None,
        context: RoundContext,
        put_off_after: int | None = None,
    ) -> Delivery:
        """`allowance` is the most replies that the budget permits. What the run holds is not asked for again.

        With `put_off_after`, a prompt is left for a later round after so many tries, and the student is asked not
        to repeat itself in them.
        """
        wanted = [prompt for prompt in {p.key: p for p in selected}.values() if not trace_set.is_settled(prompt.key)]
        delivery, recent = Delivery(), trace_set.recent.copy()
        max_tries = self.settings.max_tries(max(1, len(selected)), self.delta)
        begun = {key for key, _ in context.ledger.received()}  # before an interruption
        n_begun = max((i + 1 for i, prompt in enumerate(wanted) if prompt.key in begun), default=0)
        while (start := len(delivery.asked)) < len(wanted) and not delivery.halt:
            chunk = wanted[start : max(n_begun, start + self._chunk_size(recent))]
            asked = _Chunk(self, chunk, trace_set, max_tries, put_off_after, allowance, context, delivery).serve()
            delivery.asked += asked
            recent.extend(prompt.state == "kept" for prompt in asked if prompt.is_judged)
            if not delivery.halt and upper_bound(sum(recent), len(recent), 0.05) < self.settings.least_yield:
                delivery.halt = "source_failing"
        return delivery

    def _chunk_size(self, recent: deque[bool]) -> int:
        if self.settings.is_batched:
            return LARGEST_WAVE if any(recent) else FIRST_CHUNK
        return LARGEST_CHUNK if sum(recent) >= 100 else max(FIRST_CHUNK, len(recent))


@dataclass
class _Chunk:
    """Prompts that are asked together, in waves: each wave has the next try of those that still lack a trace."""

    source: Source
    prompts: list[Prompt]
    trace_set: TraceSet
    max_tries: int
    put_off_after: int | None
    allowance: int | None
    context: RoundContext
    delivery: Delivery

    def __post_init__(self) -> None:
        self.settings, self.grader = self.source.settings, Grader(self.source.verifier)
        self.tries = {p.key: self.trace_set.tries.get(p.key, 0) for p in self.prompts}  # by key, as are the others
        self.last_try = {key: self.trace_set.earlier_tries.get(key, 0) + self.max_tries for key in self.tries}
        self.wrong_replies: dict[int, tuple[str, ...]] = defaultdict(tuple)  # those that might well come again
        self.rows: dict[tuple, Trace] = {}
        self.kept: set[int] = set()
        self.ended: dict[int, State] = {}  # asking these again would be of no use now

    def serve(self) -> list[Asked]:
        self._take_inherited()
        width = 1
        while (pending := list(filter(self._is_pending, self.prompts))) and not self.delivery.halt:
            self._ask(pending, width if self.settings.stops_at_first_keeper else max(1, LARGEST_WAVE // len(pending)))
            if self.settings.is_batched and self.max_tries <= 4:
                break  # another batch is better spent on the next round, which may select these again
            width *= 4 if self.settings.is_batched else 1
        self.delivery.traces += self.rows.values()
        return [
            Asked(p.id, p.key, p.input, self.tries[p.key], self._state(p), self.grader.checks[p.id])
            for p in self.prompts
        ]

    def _is_pending(self, prompt: Prompt) -> bool:
        is_done = prompt.key in self.ended or (prompt.key in self.kept and self.settings.stops_at_first_keeper)
        return not is_done and self.tries[prompt.key] < self.last_try[prompt.key]

    def _state(self, prompt: Prompt) -> State:
        if prompt.key in self.kept:
            return "kept"
        if self._is_pending(prompt):
            return "interrupted" if self.delivery.halt else "open"
        return self.ended.get(prompt.key, "uncovered")

    def _take_inherited(self) -> None:
        """Replies that the round bought before its source was replaced or mended."""
        by_key = {prompt.key: prompt for prompt in self.prompts}
        inherited = [
            (Request(by_key[key], sample), reply, writer)
            for (key, sample), replies in self.context.ledger.received().items()
            for writer, reply in replies.items()
            if key in by_key and writer != self.source.writer
        ]
        inherited = self._affordable(inherited)
        judged = self._judge([(request, reply) for request, reply, _ in inherited])
        for one, (*_, writer) in zip(judged, inherited, strict=True):
            self._record(one, writer)

    def _ask(self, pending: list[Prompt], width: int) -> None:
        wave = [
            Request(prompt, sample, self.wrong_replies[prompt.key])
            for prompt in pending
            for sample in range(self.tries[prompt.key], min(self.last_try[prompt.key], self.tries[prompt.key] + width))
        ]
        allowed = self._affordable(wave)
        replies = self.source.generator.generate(allowed, self.context) if allowed else []
        arrived = [(request, reply) for request, reply in zip(allowed, replies, strict=True) if reply]
        if len(arrived) < len(wave):
            self.delivery.halt = "budget"
        for judged in self._judge(arrived):
            self._record(judged, self.source.writer)
            key, outcome = judged.request.prompt.key, judged.outcome
            if outcome not in NOT_A_TRY:
                self.tries[key] += 1
            if outcome in ("deferred", "error"):
                self.ended[key] = "deferred"
            elif outcome in ("rejected", "hidden"):  # another try would meet the same end
                self.ended[key] = "uncovered"
            elif self.put_off_after and outcome not in LEARNED:
                self._put_off_if_due(key, judged.reply, self.put_off_after)

    def _put_off_if_due(self, key: int, wrong: Reply, most_tries: int) -> None:
        if self.settings.is_the_student and wrong.finish == "complete" and (wrong.log_prob or 0) > WORTH_AVOIDING:
            self.wrong_replies[key] += (wrong.text,)
        has_had_its_share = self.tries[key] - self.trace_set.tries.get(key, 0) >= most_tries
        if self.tries[key] >= self.last_try[key]:  # a wave may hold several of its tries
            self.ended[key] = "uncovered"
        elif has_had_its_share:
            self.ended[key] = "put_off"

    def _affordable(self, requests: list) -> list:
        return requests if self.allowance is None else requests[: self.allowance - self.delivery.n_replies]

    def _judge(self, arrived: list[tuple[Request, Reply]]) -> list[Judged]:
        """A check that times out says nothing of the trace. It is tried again, and then the run halts, once."""
        judged = judge(arrived, self.grader, self.settings)
        for _ in range(2):
            if 0 < sum(one.outcome == "error" for one in judged) <= FEW_FAULTS:
                self.grader.forget_errors()
                judged = judge(arrived, self.grader, self.settings)
        if not (faulted := [one.request.prompt.key for one in judged if one.outcome == "error"]):
            return judged
        ledger, verifier = self.context.ledger, self.source.verifier
        known = ledger.note("unchecked") or []
        is_broken = len(faulted) > FEW_FAULTS and not any(one.outcome in ("kept", "wrong") for one in judged)
        if is_broken or not set(faulted) <= set(known):
            ledger.write_note("unchecked", [*known, *faulted])
            raise SourceError(
                f"The verifier gave no verdict on {len(faulted)} of the {self.settings.role}'s replies: "
                f"{verifier.fault}. They are kept. Run again to check them, with a higher verifier.timeout if need "
                "be; the run then goes on without any few that still fail."
            )
        return judged

    def _record(self, judged: Judged, writer: str) -> None:
        request, reply, answer, outcome = judged
        key = request.prompt.key
        if outcome in LEARNED:
            self.kept.add(key)
        if outcome not in NOT_A_REPLY:
            self.delivery.n_replies += 1
        # A reference's many rejects are folded into one row for each prompt and outcome.
        variant = reply.text if outcome in LEARNED else request.sample if self.max_tries <= 4 else None
        if (row := self.rows.get((key, outcome, variant, writer))) is None:
            row = Trace(key, request.sample, outcome, reply.text, answer, reply.cause, reply.log_prob, writer)
            self.rows[key, outcome, variant, writer] = row
        row.n_replies += 1
        row.input_tokens += reply.input_tokens
        row.output_tokens += reply.output_tokens
        row.n_hidden += reply.hidden_tokens > 0
        row.usd += reply.usd
        row.is_stated |= reply.stated_usd is not None or writer != self.source.writer
