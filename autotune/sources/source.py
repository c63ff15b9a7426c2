"""Ask for replies until each prompt has a keeper or has had its tries.

With a teacher that is a paid query and a retry or two. With a reference it is Algorithm 4, which
departs from the paper in one way by default: a prompt is left at its first keeper.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from autotune.bounds import upper_bound
from autotune.config import Config
from autotune.errors import SourceError
from autotune.protocols import Errand, Generator, Verifier
from autotune.sources.holdings import Asked, Holdings, Outcome, Trace
from autotune.types import Prompt, Reply, Request, Rollouts
from autotune.verifiers.grader import Grader, answers_of

FIRST_CHUNK, LARGEST_CHUNK = 32, 4096  # prompts; a source is trusted with more as it shows that it works
LARGEST_WAVE = 1 << 16  # requests
FLOOR_TOLERANCE = 1e-6  # in logs: a trace of probability exactly 1/coverage must pass


@dataclass
class Delivery:
    asked: list[Asked] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    n_replies: int = 0  # n_cot, or n_reference
    halt: Literal["budget", "source_failing"] | None = None


class Source:
    def __init__(self, config: Config, generator: Generator, verifier: Verifier) -> None:
        self.config, self.generator, self.verifier = config, generator, verifier
        self.reference = reference = config.reference
        self.log_floor = -math.log(reference.coverage) - FLOOR_TOLERANCE if reference and reference.coverage else None
        self.early_stop = not reference or reference.early_stop
        self.least_yield = 0.02 if reference else 0.1  # a weak reference is still of use: the student builds on it

    def most_tries(self, n_prompts: int) -> int:
        if not self.reference:
            return getattr(self.config.teacher, "attempts", 4 if getattr(self.config.problem, "slip", 0) else 1)
        if (coverage := self.reference.coverage) and not self.reference.rollouts:
            return math.ceil(coverage * math.log(4 * n_prompts * coverage / self.config.delta))  # Algorithm 4's m
        return self.reference.rollouts or 16

    def fetch(self, selected: Sequence[Prompt], holdings: Holdings, allowance: int | None, errand: Errand) -> Delivery:
        """`allowance` is the most replies that the budget permits. What the run holds is not asked for again."""
        wanted = [prompt for prompt in {p.key: p for p in selected}.values() if not holdings.is_settled(prompt.key)]
        delivery, recent = Delivery(), holdings.recent.copy()
        done = 0
        while done < len(wanted) and not delivery.halt:
            trusted = LARGEST_CHUNK if sum(recent) >= 100 else max(FIRST_CHUNK, len(recent))
            chunk = wanted[done : done + trusted]
            tries = {prompt.key: holdings.tries.get(prompt.key, 0) for prompt in chunk}
            asked = self._serve(chunk, tries, self.most_tries(len(selected)), allowance, errand, delivery)
            delivery.asked += asked
            recent.extend(prompt.state == "kept" for prompt in asked if prompt.state != "interrupted")
            done += len(chunk)
            if not delivery.halt and self._is_failing(recent):
                delivery.halt = "source_failing"
        return delivery

    def _is_failing(self, recent: deque[bool]) -> bool:
        return upper_bound(sum(recent), len(recent), 0.05) < self.least_yield

    def _serve(
        self,
        chunk: list[Prompt],
        tries: dict[int, int],
        cap: int,
        allowance: int | None,
        errand: Errand,
        delivery: Delivery,
    ) -> list[Asked]:
        grader, rows = Grader(self.verifier), dict[tuple, Trace]()
        kept, hopeless = set[int](), set[int]()
        pending = [prompt for prompt in chunk if tries[prompt.key] < cap]
        while pending and not delivery.halt:
            width = 1 if self.early_stop else max(1, LARGEST_WAVE // len(pending))
            wave = [
                Request(p, sample) for p in pending for sample in range(tries[p.key], min(cap, tries[p.key] + width))
            ]
            allowed = wave if allowance is None else wave[: allowance - delivery.n_replies]
            replies = self.generator.generate(allowed, errand) if allowed else []
            arrived = [(request, reply) for request, reply in zip(allowed, replies, strict=True) if reply]
            if len(arrived) < len(wave):
                delivery.halt = "budget"
            for (request, reply), answer, outcome in zip(arrived, *self.judge(arrived, grader), strict=True):
                key = request.prompt.key
                self._fold(rows, request, reply, answer, outcome)
                if outcome != "rejected":
                    tries[key], delivery.n_replies = request.sample + 1, delivery.n_replies + 1
                if outcome == "kept":
                    kept.add(key)
                elif outcome in ("error", "rejected"):  # another reply would meet the same end
                    hopeless.add(key)
            over = hopeless | kept if self.early_stop else hopeless
            pending = [prompt for prompt in pending if prompt.key not in over and tries[prompt.key] < cap]
        delivery.traces += rows.values()
        waiting = {prompt.key for prompt in pending}
        return [
            Asked(
                p.id,
                p.key,
                p.input,
                tries[p.key],
                "kept" if p.key in kept else "interrupted" if p.key in waiting else "uncovered",
                grader.checks[p.id],
            )
            for p in chunk
        ]

    def judge(self, arrived: list[tuple[Request, Reply]], grader: Grader) -> tuple[list[str | None], list[Outcome]]:
        unfinished = np.array([reply.finish != "complete" for _, reply in arrived], bool)
        answers = answers_of(Rollouts([reply.text for _, reply in arrived], unfinished))
        outcomes: list[Outcome] = []
        for (_, reply), verdict in zip(arrived, grader([r.prompt for r, _ in arrived], answers), strict=True):
            if reply.finish != "complete":
                outcomes.append(reply.finish)
            elif verdict != "correct":
                outcomes.append(verdict)
            elif self.log_floor is None:
                outcomes.append("kept")
            elif reply.log_prob is None:
                raise SourceError(
                    "reference.coverage needs log-probabilities, and this reference gives none. Remove it."
                )
            else:
                outcomes.append("kept" if reply.log_prob >= self.log_floor else "improbable")
        return answers, outcomes

    def _fold(
        self, rows: dict[tuple, Trace], request: Request, reply: Reply, answer: str | None, outcome: Outcome
    ) -> None:
        key = request.prompt.key
        name = (key, outcome, reply.text if outcome == "kept" else None if self.reference else request.sample)
        if (row := rows.get(name)) is None:
            row = Trace(key, request.sample, 0, outcome, reply.text, answer, reply.cause, reply.log_prob, 0, 0, 0, 0.0)
            rows[name] = row
        row.n_replies += 1
        if reply.input_tokens:
            row.input_tokens += reply.input_tokens
            row.output_tokens += reply.output_tokens
            row.n_hidden += reply.hidden_tokens > 0
            row.usd += reply.usd
