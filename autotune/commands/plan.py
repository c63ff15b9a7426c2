"""Check everything and estimate, before spending."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.commands.preview import Preview, preview
from autotune.components import Components
from autotune.config import Config
from autotune.config.loading import ConfigSource, Overrides, load_config
from autotune.curricula import gold_answers
from autotune.curricula.growing import SHORTLIST
from autotune.errors import HiddenReasoningError, InputError
from autotune.method import certificate
from autotune.method.forecast import Forecast, forecast
from autotune.method.history import History
from autotune.method.records import UNTRAINED
from autotune.problems import Drawn
from autotune.prompts.enlarging import enlargement
from autotune.protocols import RoundContext
from autotune.results.notes import certificate_notes, prompt_notes
from autotune.sources.judging import judge
from autotune.sources.local import Local
from autotune.sources.paid.generator import collect_batch
from autotune.steps.preparing import Prepared, prepare
from autotune.storage import tables
from autotune.storage.home_search import home_of_config
from autotune.storage.run import Run, runs_folder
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
    n_unlabelled: int
    traces_least: int
    traces_most: int
    screened_per_second: float
    seconds_most: float
    preview: Preview
    usd_per_trace: float | None = None
    usd_most: float | None = None
    price_basis: str = "at worst; --pilot N measures it"
    forecast: Forecast | None = None
    pilot: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)


def plan(config: ConfigSource, overrides: Overrides = (), pilot: int = 0) -> Estimate:
    """Spends nothing, unless `pilot` asks for that many traces. They go into the store, where runs find them."""
    loaded = load_config(config, overrides)
    with home_of_config(config, loaded):
        return _estimate(loaded, pilot)


def _estimate(loaded: Config, pilot: int) -> Estimate:
    run = Run(runs_folder() / loaded.name).refresh()
    prepared = prepare(run, loaded)
    components, (history, prompts) = prepared.components, _beginning(run, prepared, max(pilot, 256))
    edition = history.edition
    expected = forecast(history) if history.rounds and components.curriculum.can_tighten else None
    least, most = _traces(components, history, expected)
    rate = _screening_rate(components, prompts)
    # Rough: screening grows with 1/epsilon, and showing the student an example costs about two rollouts.
    rollouts = (
        min(edition.n_pool, 100 / loaded.epsilon) * 3
        + (2 * _showings_a_trace(components) + loaded.student.retries_or(components.student.retries))
        * min(most, edition.n_pool)
        + SHORTLIST * min(most, edition.n_unlabelled)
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
        n_unlabelled=edition.n_unlabelled,
        traces_least=least,
        traces_most=most,
        screened_per_second=rate,
        seconds_most=rollouts / rate,
        forecast=expected,
        preview=preview(components, prompts, prepared.sheet),
    )
    estimate.notes += [*certificate_notes(history), *prompt_notes(edition)]
    estimate.notes += prepared.sheet.cells.reading.notes if prepared.sheet else []
    if loaded.source.needs_recorded_trace:
        prompts, n_sampled = [prompt for prompt in prompts if prompt.trace], len(prompts)
        if len(prompts) < n_sampled:
            estimate.notes.append(f"About {1 - len(prompts) / n_sampled:.0%} of the pool has no trace, and is skipped.")
    estimate.notes += components.source.generator.probe(strict=True)
    estimate.notes += [text for text in prepared.warnings if text not in estimate.notes]
    estimate.usd_per_trace = components.source.generator.worst_price(prompts) if prompts else None
    if (n_bought := history.total(loaded.source.count)) and not (
        prepared.configured and prepared.configured.replaces_source
    ):
        _price_by_the_run(estimate, run, n_bought)
    if pilot:
        estimate.pilot = _pilot(run, components, prompts[:pilot], estimate.notes)
        estimate.usd_per_trace, estimate.price_basis = estimate.pilot["usd_per_reply"], "in the pilot"
        estimate.seconds_most += most * estimate.pilot["seconds_per_reply"]
    if history.allowance() == 0 and history.rounds and not certificate.is_certified(history):
        estimate.notes.append(f"budget.{loaded.source.budget_key} is spent. Raise it to go on.")
    if spent := open_account(loaded, run).spent:
        estimate.notes.append(f"${spent:,.4f} has been spent under the budget of {loaded.account!r} so far.")
    if estimate.usd_per_trace is not None:
        left = math.inf if loaded.budget.usd is None else max(0.0, loaded.budget.usd - spent)
        estimate.usd_most = min(most * estimate.usd_per_trace, left)
    return estimate


def _beginning(run: Run, prepared: Prepared, n_prompts: int) -> tuple[History, list[Prompt]]:
    """The history and the pool's first prompts that a run would begin its work with."""
    history, new_edition = copy.deepcopy(run.history), prepared.new_edition
    if prepared.configured:
        history.add(prepared.configured)
    if new_edition:
        history.add(new_edition.edition)
    if larger := enlargement(run, history, prepared.components.curriculum, new_edition):
        history.add((new_edition := larger).edition)
    n_prompts = min(n_prompts, history.edition.n_labelled)
    if new_edition and new_edition.sets:
        return history, tables.prompts_of(new_edition.sets["pool"].head(n_prompts))
    pool = Drawn(prepared.components.problem, "pool", history.edition.n_pool) if new_edition else run.prompts("pool")
    return history, pool.take(range(n_prompts))


def _traces(components: Components, history: History, expected: Forecast | None) -> tuple[int, int]:
    """Those still to be bought. With no curve to go by, that is the first quota, and what the limits allow."""
    config, n_pool, allowance = components.config, history.edition.n_pool, history.allowance()
    if certificate.is_certified(history):
        return 0, 0
    least, most = (
        config.weak_size or components.student.first_quota,
        n_pool * config.source.max_tries(n_pool, config.delta),
    )
    if expected:
        least, most = expected.traces_least or most, expected.traces_most or most
    most = most if allowance is None else min(most, allowance)
    return min(least, most), most


def _price_by_the_run(estimate: Estimate, run: Run, n_bought: float) -> None:
    estimate.seconds_most = estimate.traces_most * sum(step.seconds for step in run.journal.steps) / n_bought
    if usd := run.history.total("usd_standalone"):
        estimate.usd_per_trace, estimate.price_basis = usd / n_bought, "in this run so far"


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


def _showings_a_trace(components: Components) -> int:
    """Roughly: its passes, as many for earlier traces, and the gold answers that go with it."""
    config = components.config
    if not config.student.is_pretrained or config.source.is_the_student:
        return 5
    return 16 + (gold_answers.ANSWERS_A_TRACE if components.curriculum.learns_gold else 0)
