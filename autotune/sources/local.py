"""Generators that send no request: a column, a built-in problem, the student itself, or a function."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autotune import config, draws
from autotune.errors import SourceError
from autotune.plugins import load_object
from autotune.problems import Problem
from autotune.protocols import Errand, Model
from autotune.types import Reply, Request, Rollouts, Seeds, with_answer
from autotune.verifiers.extract import stated


def store_key(*decisive: Any) -> str:
    """A reply's key in the trace store: a hash of everything that decides it."""
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32]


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

    def probe(self) -> None:  # noqa: B027
        """Most have nothing that could fail."""

    def generate(self, requests: Sequence[Request], errand: Errand) -> list[Reply]:
        return self.write(requests, errand.model)


class Stored(Local):
    """Its replies take work, so each shard of them goes into the trace store as it arrives."""

    max_tokens = 0

    @abstractmethod
    def key(self, request: Request, errand: Errand) -> str: ...

    def generate(self, requests: Sequence[Request], errand: Errand) -> list[Reply]:
        keys = [self.key(request, errand) for request in requests]
        found = errand.ledger.find(keys, self.max_tokens)
        missing = [i for i, key in enumerate(keys) if key not in found]
        shards = [missing[i : i + self.shard_size] for i in range(0, len(missing), self.shard_size)]
        for shard, replies in zip(shards, errand.spread([[requests[i] for i in s] for s in shards]), strict=True):
            with errand.ledger.transaction():
                for i, reply in zip(shard, replies, strict=True):
                    errand.ledger.keep(keys[i], self.max_tokens, reply)
                    found[keys[i]] = reply
            errand.progress(len(found), len(keys))
        return [found[key] for key in keys]


def completed(trace: str, gold: str | None) -> str:
    """A recorded trace that states no answer gets the gold one."""
    return trace if gold is None or stated(trace) is not None else with_answer(trace.rstrip(), gold)


class Recorded(Local):
    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return [Reply(completed(prompt.trace or "", prompt.answer)) for prompt, _ in requests]


class GoldAnswers(Local):
    """The paper's section 3.3: supervision by the final answer alone."""

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return [Reply(with_answer("", prompt.answer or "")) for prompt, _ in requests]


@dataclass
class BuiltinTeacher(Local):
    problem: Problem
    seed: int

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return list(map(Reply, self.problem.solve([p.input for p, _ in requests], _seeds(self.seed, requests))))


@dataclass
class BuiltinReference(Local):
    problem: Problem
    seed: int
    settings: config.BuiltinReference

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        prompts, seeds = [request.prompt for request in requests], _seeds(self.seed, requests)
        return replies_of(self.problem.reference(prompts, seeds, self.settings.coverage, self.settings.uncovered))


@dataclass
class Student(Stored):
    """The latest student as its own reference, which is expert iteration."""

    models: Callable[[int], Model]
    seed: int
    shard_size = 256

    def key(self, request: Request, errand: Errand) -> str:
        return store_key("self", errand.ledger.run_id, errand.model, request.prompt.key, request.sample)

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        seeds = _seeds(self.seed, requests)[:, np.newaxis]
        return replies_of(self.models(model).sample([prompt.input for prompt, _ in requests], seeds))


@dataclass
class Function(Stored):
    spec: str
    folder: Path
    code: str  # the function's fingerprint
    shard_size = 1  # it may call something that costs money

    def key(self, request: Request, errand: Errand) -> str:
        return store_key("python", self.spec, self.code, request.prompt.input, request.sample)

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        return [self._call(load_object(self.spec, self.folder), request) for request in requests]

    def _call(self, function: Callable[..., Any], request: Request) -> Reply:
        try:
            result = function(request.prompt.input, request.sample)
        except Exception as error:
            raise SourceError(f"{self.spec} raised {type(error).__name__}: {error}. Fix that, and resume.") from error
        match result:
            case str(text):
                return Reply(text)
            case (str(text), float() | int() as log_prob):
                return Reply(text, log_prob=float(log_prob))
        raise SourceError(f"{self.spec} must return a trace or (trace, log_prob), and returned {result!r:.200}.")
