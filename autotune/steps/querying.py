"""What a round asks its source for, and the count of what it got."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from autotune.config.roles import SourceConfig
from autotune.config.run import Budget
from autotune.method.records import Queried
from autotune.sources.local import Local
from autotune.sources.trace_set import NOT_A_REPLY, TraceSet
from autotune.steps.workbench import Workbench, total
from autotune.types import Prompt, Reply, Request


@dataclass(frozen=True)
class Wanted:
    prompts: list[Prompt]  # those that were selected
    positions: list[int]  # theirs in the pool, and then the one after the last that was screened for them
    trace_set: TraceSet  # what the run has already
    budget: Budget
    allowance: int | None  # the replies that it still permits
    latest_model: int


def write_shard(workbench: Workbench, requests: Sequence[Request], model: int) -> list[Reply]:
    generator = workbench.components.source.generator
    assert isinstance(generator, Local)
    return generator.write(requests, model)


def summarise_query(
    wanted: Wanted, source: SourceConfig, files: Mapping[str, pl.DataFrame], halt: Any, usd_left: float | None
) -> Queried:
    asked, traces, charges = files["asked"], files["traces"], files["charges"]
    dealt_with = set(asked.filter(pl.col("state") != "interrupted")["key"])
    is_served = [prompt.key in dealt_with or wanted.trace_set.is_settled(prompt.key) for prompt in wanted.prompts]
    n_served = [*is_served, False].index(False)
    n_replies = total(traces.filter(~pl.col("outcome").is_in(NOT_A_REPLY)), "n_replies")
    unconfirmed = charges.filter(~pl.col("settled"), pl.col("usd") > 0)
    first_answers = traces.filter(pl.col("outcome").is_in(["kept", "wrong"]), sample=0)
    return Queried(
        n_served=n_served,
        cursor=wanted.positions[n_served],
        n_asked=len(asked),
        n_kept=len(asked.filter(state="kept")),
        n_uncovered=len(asked.filter(state="uncovered")),
        n_deferred=len(asked.filter(state="deferred")),
        n_cot=n_replies if source.count == "n_cot" else 0,
        n_reference=n_replies if source.count == "n_reference" else 0,
        n_verifier=total(asked, "n_checks"),
        n_paid=len(charges),
        usd=math.fsum(charges["usd"]),
        n_unconfirmed=len(unconfirmed),
        usd_unconfirmed=math.fsum(unconfirmed["usd"]),
        usd_standalone=math.fsum(traces["usd"]),
        usd_left=usd_left,
        n_hidden=total(traces, "n_hidden"),
        halt=halt,
        n_unverified=traces.filter(outcome="unverified")["key"].n_unique(),
        n_first_answers=len(first_answers),
        n_first_wrong=len(first_answers.filter(outcome="wrong")),
    )
