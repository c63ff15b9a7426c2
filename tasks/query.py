"""The query step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from autotune.history import UNTRAINED, Plan, Queried, Sampled
from autotune.protocols import Errand
from autotune.sources.holdings import NOT_A_REPLY
from autotune.sources.local import Local
from autotune.sources.paid.generator import collect_batch
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.storage.spending import discard_purchases, open_ledger
from autotune.tasks.job import Done, Job, step
from autotune.types import Prompt, Reply, Request


@step(Queried)
def query(job: Job, plan: Plan) -> Done:
    """Get a verified trace for each selected prompt, within the budget."""
    run, history = job.run, job.run.history
    latest = history.rounds[-1].trained.model if history.rounds else UNTRAINED
    discard_purchases(run)
    with open_ledger(run, job.usd_share) as ledger:
        errand = Errand(
            ledger,
            latest,
            spread=lambda shards: job.map(write_shard, run, ((shard, latest) for shard in shards)),
            progress=job.progress,
            warn=job.warn,
        )
        collect_batch(run.config.source, run.config.budget, errand)
        delivery = run.parts.source.fetch(selected_prompts(run, plan.round), run.holdings, history.allowance(), errand)
        charges = [(c.request, c.usd, c.state == "settled", c.reserved) for c in ledger.charges()]
    files = {
        "asked": tables.asked_table(delivery.asked),
        "traces": tables.traces_table(delivery.traces),
        "charges": tables.from_rows("charges", charges),
    }
    return Done(summarise_query(run, plan, files, delivery.halt, ledger.usd_left), files)


def selected_prompts(run: Run, round: int) -> list[Prompt]:
    pool = run.prompts("pool")
    return pool.take((run.by_round[round, Sampled].table("selected")["position"] % len(pool)).to_list())


def write_shard(run: Run, requests: Sequence[Request], model: int) -> list[Reply]:
    generator = run.parts.source.generator
    assert isinstance(generator, Local)
    return generator.write(requests, model)


def summarise_query(
    run: Run, plan: Plan, files: Mapping[str, pl.DataFrame], halt: Any, usd_left: float | None
) -> Queried:
    asked, traces, charges = files["asked"], files["traces"], files["charges"]
    sampled = run.by_round[plan.round, Sampled]
    assert isinstance(sampled.record, Sampled)
    selected, holdings = sampled.table("selected"), run.holdings
    dealt_with = set(asked.filter(pl.col("state") != "interrupted")["key"])
    waiting = (i for i, key in enumerate(selected["key"]) if key not in dealt_with and not holdings.is_settled(key))
    n_served = next(waiting, len(selected))
    n_replies = int(traces.filter(~pl.col("outcome").is_in(NOT_A_REPLY))["n_replies"].sum())
    counts = {"n_cot": 0, "n_reference": 0, run.config.source.count: n_replies}
    unconfirmed = charges.filter(~pl.col("settled"), pl.col("usd") > 0)
    return Queried(
        n_served=n_served,
        cursor=selected["position"][n_served] if n_served < len(selected) else sampled.record.cursor,
        n_asked=len(asked),
        n_kept=len(asked.filter(state="kept")),
        n_uncovered=len(asked.filter(state="uncovered")),
        n_deferred=len(asked.filter(state="deferred")),
        n_cot=counts["n_cot"],
        n_reference=counts["n_reference"],
        n_verifier=int(asked["n_checks"].sum()),
        n_paid=len(charges),
        usd=math.fsum(charges["usd"]),
        n_unconfirmed=len(unconfirmed),
        usd_unconfirmed=math.fsum(unconfirmed["usd"]),
        usd_standalone=math.fsum(traces["usd"]),
        usd_left=usd_left,
        n_hidden=int(traces["n_hidden"].sum()),
        halt=halt,
    )
