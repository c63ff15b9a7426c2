"""Generators that send no request: a column, a built-in problem, or the student itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune import draws
from autotune.method.records import UNTRAINED
from autotune.problems import Problem
from autotune.protocols import Model, RoundContext, Verifier
from autotune.sources.keys import store_key
from autotune.types import Prompt, Reply, Request, RequestId, Rollouts, Seeds


def replies_of(rollouts: Rollouts) -> list[Reply]:
    log_probs = [None] * len(rollouts.texts) if rollouts.log_probs is None else rollouts.log_probs.tolist()
    return [
        Reply(text, "cut_off" if cut_off else "complete", "", log_prob)
        for text, cut_off, log_prob in zip(rollouts.texts, rollouts.cut_off.tolist(), log_probs, strict=True)
    ]


def _seeds(seed: int, requests: Sequence[Request]) -> Seeds:
    streams = draws.mix(draws.key(seed, "source"), [request.prompt.key for request in requests])
    return draws.mix(streams, [request.sample for request in requests])


class Local(ABC):
    """Its replies are cheaper to write again than to store."""

    shard_size = 1 << 16

    @abstractmethod
    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        """Reply to one shard. This may run on a worker."""

    def probe(self, strict: bool = False) -> list[str]:
        return []

    def worst_price(self, prompts: Sequence[Prompt]) -> None:
        return None

    def generate(self, requests: Sequence[Request], context: RoundContext) -> list[Reply]:
        return self.write(requests, context.model)


class Stored(Local):
    """Its replies take work, so each shard of them goes into the trace store as it arrives."""

    max_tokens = 0
    writer: str

    @abstractmethod
    def keys(self, request: Request, context: RoundContext) -> list[str]:
        """In the trace store: the request's own, then those of requests whose replies would do as well."""

    def generate(self, requests: Sequence[Request], context: RoundContext) -> list[Reply]:
        ledger, keys = context.ledger, [self.keys(request, context) for request in requests]
        stored = ledger.find([key for own in keys for key in own], self.max_tokens)
        found = {i: stored[key] for i, own in enumerate(keys) for key in reversed(own) if key in stored}
        missing = [i for i in range(len(requests)) if i not in found]
        shards = [missing[i : i + self.shard_size] for i in range(0, len(missing), self.shard_size)]
        for shard, replies in zip(shards, context.map_shards([[requests[i] for i in s] for s in shards]), strict=True):
            with ledger.transaction():
                for i, reply in zip(shard, replies, strict=True):
                    ledger.keep(keys[i][0], self.max_tokens, reply, requests[i].id, self.writer)
                    found[i] = reply
            context.progress(len(found), len(requests))
        return [found[i] for i in range(len(requests))]


def completed(trace: str, gold: str | None, verifier: Verifier) -> str:
    """A recorded trace that states no answer gets the gold one."""
    if gold is None or verifier.stated(trace) is not None:
        return trace
    return (
        verifier.statement(gold)
        if trace.strip() == gold
        else f"{trace.rstrip()}\n{verifier.statement(gold)}".lstrip("\n")
    )


@dataclass
class Recorded(Local):
    verifier: Verifier

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return [Reply(completed(r.prompt.trace or "", r.prompt.answer, self.verifier)) for r in requests]


@dataclass
class GoldAnswerWriter(Local):
    """The paper's section 3.3: supervision by the final answer alone."""

    verifier: Verifier

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return [Reply(self.verifier.statement(request.prompt.answer or "")) for request in requests]


@dataclass
class ProblemTeacher(Local):
    problem: Problem
    seed: int

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return list(map(Reply, self.problem.solve([r.prompt.input for r in requests], _seeds(self.seed, requests))))


@dataclass
class ProblemReference(Local):
    problem: Problem
    seed: int
    coverage: float
    uncovered: float

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        prompts, seeds = [request.prompt for request in requests], _seeds(self.seed, requests)
        return replies_of(self.problem.reference(prompts, seeds, self.coverage, self.uncovered))


@dataclass
class OwnRollouts(Stored):
    """The latest student as its own reference, which is expert iteration."""

    models: Callable[[int], Model]
    seed: int
    writer: str
    starts_greedy: bool  # the untrained student's first try: its samples seldom keep to the answer's form
    shard_size = 256

    def keys(self, request: Request, context: RoundContext) -> list[str]:
        return [store_key("self", context.ledger.run_id, context.model, request.prompt.key, request.sample)]

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        greedy = [r for r in requests if self.starts_greedy and model == UNTRAINED and r.sample == 0]
        student, replies = self.models(model), dict[RequestId, Reply]()
        if greedy:
            rollouts = student.greedy([request.prompt.input for request in greedy])
            replies.update(zip([request.id for request in greedy], replies_of(rollouts), strict=True))
        if sampled := [request for request in requests if request.id not in replies]:
            seeds = _seeds(self.seed, sampled)[:, np.newaxis]
            rollouts = student.sample([request.prompt.input for request in sampled], seeds, [r.avoid for r in sampled])
            replies.update(zip([request.id for request in sampled], replies_of(rollouts), strict=True))
        return [replies[request.id] for request in requests]
