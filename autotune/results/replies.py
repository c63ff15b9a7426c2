"""A run's replies from its teacher or reference, with the prompts that they were for."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from autotune.method.records import Queried, Sampled
from autotune.sources.trace_set import LEARNED
from autotune.storage import tables
from autotune.storage.run import Run


def all_traces(run: Run) -> pl.LazyFrame:
    """Every reply, with its prompt, phase and round."""
    empty = pl.LazyFrame(schema={**tables.SCHEMAS["traces"], **tables.SCHEMAS["provenance"]})
    parts = [empty.with_columns(prompt=pl.lit(None, pl.String), **_place(None, None))]
    for round in run.history.rounds:
        if round.queried.n_asked:
            step = run.by_round[round.plan.round, Queried]
            joined = run.traces(step).join(step.scan("asked").select("key", "prompt"), on="key", maintain_order="left")
            parts.append(joined.with_columns(**_place(round.plan.phase, round.plan.round)))
    return pl.concat(parts)


def _place(phase: int | None, round: int | None) -> dict[str, pl.Expr]:
    return {"phase": pl.lit(phase, pl.Int64), "round": pl.lit(round, pl.Int64)}


def last_rejected(run: Run, keys: Iterable[int]) -> pl.DataFrame:
    """The last reply to each of these prompts, in the order in which they came."""
    is_wanted = pl.col("key").is_in(pl.Series(list(keys), dtype=pl.UInt64).implode()) & ~pl.col("outcome").is_in(
        LEARNED
    )
    return all_traces(run).filter(is_wanted).unique("key", keep="last", maintain_order=True).collect()


def with_gold(run: Run, replies: pl.DataFrame) -> list[dict[str, Any]]:
    """Rows of `all_traces`, each with the `gold` answer that it was judged against."""
    golds: dict[int, str | None] = {}
    for (number,), own in replies.group_by("round"):
        pool = run.prompts("pool", run.history.rounds[number].plan.edition)
        selected = run.by_round[number, Sampled].table("selected").filter(pl.col("key").is_in(own["key"].implode()))
        golds |= {
            prompt.key: prompt.answer for prompt in pool.take((selected["position"] % len(pool)).sort().to_list())
        }
    return [row | {"gold": golds.get(row["key"])} for row in replies.iter_rows(named=True)]
