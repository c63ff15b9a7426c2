"""Check everything and estimate, before spending."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.components import Components
from autotune.config import Config
from autotune.config.loading import ConfigSource, load_config
from autotune.errors import HiddenReasoningError, InputError
from autotune.method.history import History
from autotune.method.records import UNTRAINED
from autotune.problems import Drawn
from autotune.prompts.enlarging import enlargement
from autotune.protocols import PromptSet, RoundContext
from autotune.results.notes import certificate_notes, prompt_notes
from autotune.sources.judging import judge
from autotune.sources.local import Local
from autotune.sources.paid.generator import collect_batch
from autotune.steps.preparing import Prepared, prepare
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, StoredPrompts, runs_folder
from autotune.storage.spending import open_account, pilot_ledger
from autotune.types import Prompt, Request
from autotune.verifiers.grader import Grader


@dataclass
class Estimate:
    """docs/results.md explains each field."""

    name: str
    method: str
    epsilon: float
    n_prompts: int
    prompts_digest: str
    n_pool: int
    n_validation: int
    n_certificate: int
    n_owned: int
    traces_least: int
    traces_most: int
    screened_per_second: float
    seconds_most: float
    usd_per_trace: float | None = None
    usd_most: float | None = None
    pilot: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)


def plan(config: ConfigSource, overrides: Sequence[str] = (), pilot: int = 0) -> Estimate:
    """Spends nothing, unless `pilot` asks for that many traces. They go into the store, where runs find them."""
    loaded = load_config(config, overrides)
    with home_of_config(config, loaded):
        return _estimate(loaded, pilot)


def _estimate(loaded: Config, pilot: int) -> Estimate:
    run = Run(runs_folder() / loaded.name).refresh()
    prepared = prepare(run, loaded)
    components, (history, pool) = prepared.components, _preview(run, prepared)
    edition = history.edition
    prompts = pool.take(range(min(len(pool), max(pilot, 256))))
    least, most = _traces(components, len(pool))
    rate = _screening_rate(components, prompts)
    # Rough: screening grows with 1/epsilon, and learning a trace costs about ten rollouts, after its retries.
    rollouts = (
        min(len(pool), 100 / loaded.epsilon) * 3
        + (10 + components.student.retries) * min(most, len(pool))
        + 5 * edition.n_validation
        + edition.n_certificate
    )
    estimate = Estimate(
        name=loaded.name,
        method=loaded.method,
        epsilon=loaded.epsilon,
        n_prompts=edition.n_prompts,
        prompts_digest=edition.digest,
        n_pool=edition.n_pool,
        n_validation=edition.n_validation,
        n_certificate=edition.n_certificate,
        n_owned=edition.n_owned,
        traces_least=least,
        traces_most=most,
        screened_per_second=rate,
        seconds_most=rollouts / rate,
    )
    estimate.notes += [*certificate_notes(history), *prompt_notes(edition)]
    if loaded.source.needs_recorded_trace:
        prompts, n_sampled = [prompt for prompt in prompts if prompt.trace], len(prompts)
        if len(prompts) < n_sampled:
            estimate.notes.append(f"About {1 - len(prompts) / n_sampled:.0%} of the pool has no trace, and is skipped.")
    estimate.notes += components.source.generator.probe(strict=True)
    estimate.notes += [text for text in prepared.warnings if text not in estimate.notes]
    estimate.usd_per_trace = components.source.generator.worst_price(prompts) if prompts else None
    if pilot:
        estimate.pilot = _pilot(run, components, prompts[:pilot], estimate.notes)
        estimate.usd_per_trace = estimate.pilot["usd_per_reply"]
        estimate.seconds_most += most * estimate.pilot["seconds_per_reply"]
    if spent := open_account(loaded, run).spent:
        estimate.notes.append(f"${spent:,.4f} has been spent under the budget of {loaded.account!r} so far.")
    if estimate.usd_per_trace is not None:
        left = math.inf if loaded.budget.usd is None else max(0.0, loaded.budget.usd - spent)
        estimate.usd_most = min(most * estimate.usd_per_trace, left)
    return estimate


def _preview(run: Run, prepared: Prepared) -> tuple[History, PromptSet]:
    """The history and the pool that a run would begin its work with."""
    history, new_edition = copy.deepcopy(run.history), prepared.new_edition
    if prepared.configured:
        history.add(prepared.configured)
    if new_edition:
        history.add(new_edition.edition)
    if larger := enlargement(run, history, prepared.components.curriculum, new_edition):
        history.add((new_edition := larger).edition)
    if not new_edition:
        return history, run.prompts("pool")
    if new_edition.tables:
        return history, StoredPrompts(new_edition.tables["pool"].lazy(), new_edition.edition.n_pool)
    return history, Drawn(prepared.components.problem, "pool", new_edition.edition.n_pool)


def _traces(components: Components, n_pool: int) -> tuple[int, int]:
    """How soon a student learns cannot be known beforehand: this is the first quota, and what the limits allow."""
    config = components.config
    limit = config.max_replies
    most = min(n_pool * config.source.max_tries(n_pool, config.delta), math.inf if limit is None else limit)
    return int(min(config.weak_size or components.student.first_quota, most)), int(most)


def _screening_rate(components: Components, prompts: Sequence[Prompt]) -> float:
    model, inputs = (
        components.student.load(None),
        [prompt.input for prompt in prompts[: max(8, components.student.shard_size // 32)]],
    )
    started = time.perf_counter()
    model.greedy(inputs)
    return len(inputs) / (time.perf_counter() - started)


def _pilot(run: Run, components: Components, prompts: Sequence[Prompt], notes: list[str]) -> dict[str, Any]:
    config, generator = components.config, components.source.generator
    requests = [Request(prompt, 0) for prompt in prompts[: config.max_replies]]

    def map_shards(shards: list[list[Request]]) -> Any:
        assert isinstance(generator, Local)
        return (generator.write(shard, UNTRAINED) for shard in shards)

    with pilot_ledger(config, run) as ledger:
        context, started, before = RoundContext(ledger, UNTRAINED, map_shards), time.perf_counter(), ledger.own_spent
        collect_batch(config.source, config.budget, context)
        try:
            replies = generator.generate(requests, context)
        except HiddenReasoningError as error:
            replies = error.replies
            notes.append(str(error))
        seconds, usd = time.perf_counter() - started, ledger.own_spent - before
    arrived = [(request, reply) for request, reply in zip(requests, replies, strict=True) if reply]
    if not arrived:
        raise InputError("What is left of the budget does not cover one request. Raise it, or lower max_tokens.")
    rows = [
        {"prompt": request.prompt.input, "gold": request.prompt.answer, "answer": answer, "outcome": outcome}
        | {"trace": reply.text, "cause": reply.cause, "usd": reply.usd}
        for request, reply, answer, outcome in judge(arrived, Grader(components.verifier), config.source)
    ]
    return {
        "accuracy": sum(row["outcome"] == "kept" for row in rows) / len(rows),
        "usd": usd,
        "usd_per_reply": sum(reply.usd for _, reply in arrived) / len(rows),
        "seconds_per_reply": seconds / len(rows),
        "n_hidden": sum(reply.hidden_tokens > 0 for _, reply in arrived),
        "replies": rows,
    }
