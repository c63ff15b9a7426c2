"""The query step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from autotune.history import UNTRAINED, Plan, Queried, Sampled
from autotune.protocols import Errand
from autotune.sources.local import Local
from autotune.storage import tables
from autotune.storage.accounts import open_ledger
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.types import Reply, Request


@step(Queried)
def query(job: Job, plan: Plan) -> Done:
    """Get a verified trace for each selected prompt, within the budget."""
    run, history = job.run, job.run.history
    pool = run.prompts("pool")
    prompts = pool.take((run.by_round[plan.round, Sampled].table("selected")["position"] % len(pool)).to_list())
    latest = history.rounds[-1].trained.model if history.rounds else UNTRAINED
    with open_ledger(run) as ledger:
        errand = Errand(
            ledger, latest, lambda shards: job.map(write_shard, run, ((s, latest) for s in shards)), job.progress
        )
        delivery = run.parts.source.fetch(prompts, run.holdings, history.allowance(), errand)
        if ledger.recall():  # a batch is out that a lowered budget no longer asks for: it is paid for all the same
            run.parts.source.generator.generate([], errand)
        charges = ledger.charges()
    files = {
        "asked": tables.asked_table(delivery.asked),
        "traces": tables.traces_table(delivery.traces),
        "charges": charges,
    }
    return Done(summarise_query(run, plan, files, delivery.halt), files)


def write_shard(run: Run, requests: Sequence[Request], model: int) -> list[Reply]:
    generator = run.parts.source.generator
    assert isinstance(generator, Local)
    return generator.write(requests, model)


def summarise_query(run: Run, plan: Plan, files: Mapping[str, pl.DataFrame], halt: Any) -> Queried:
    asked, traces, charges = files["asked"], files["traces"], files["charges"]
    sampled = run.by_round[plan.round, Sampled]
    assert isinstance(sampled.record, Sampled)
    selected, holdings = sampled.table("selected"), run.holdings
    dealt_with = set(asked.filter(pl.col("state") != "interrupted")["key"])
    waiting = (i for i, key in enumerate(selected["key"]) if key not in dealt_with and not holdings.is_settled(key))
    n_served = next(waiting, len(selected))
    n_replies = int(traces.filter(pl.col("outcome") != "rejected")["n_replies"].sum())
    return Queried(
        n_served=n_served,
        cursor=selected["position"][n_served] if n_served < len(selected) else sampled.record.cursor,
        n_asked=len(asked),
        n_kept=int((asked["state"] == "kept").sum()),
        n_uncovered=int((asked["state"] == "uncovered").sum()),
        n_cot=0 if run.config.reference else n_replies,
        n_reference=n_replies if run.config.reference else 0,
        n_verifier=int(asked["n_checks"].sum()),
        n_paid=len(charges),
        usd=math.fsum(charges["usd"]),
        usd_standalone=math.fsum(traces["usd"]),
        n_hidden=int(traces["n_hidden"].sum()),
        halt=halt,
    )
