"""The sample step: Algorithm 2's rejection sampling."""

from dataclasses import dataclass, field

import polars as pl

from autotune.history import Plan, Ranked, Sampled
from autotune.ranking import accepted, eta
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.tasks.panels import totals
from autotune.tasks.retry import retry


@dataclass
class Acceptor:
    """Picks the accepted rows from successive tables of ranks."""

    seed: int
    plan: Plan
    seen: set[int] = field(default_factory=set)

    def __call__(self, ranks: pl.DataFrame) -> pl.DataFrame:
        ids, rank, faulted = (ranks[column].to_numpy() for column in ("id", "rank", "faulted"))
        chosen = ranks.filter(accepted(self.plan.accept, eta(self.seed, self.plan, ids), rank, faulted))
        if self.plan.skip_owned:  # a repeat would be owned by the time that its turn came
            chosen = chosen.filter(
                pl.col("key").is_first_distinct()
                & pl.Series([k not in self.seen for k in chosen["key"]], dtype=pl.Boolean)
            )
            self.seen.update(chosen["key"])
        return chosen.select("position", "id", "key")


@step(Sampled)
def sample(job: Job, plan: Plan) -> Done:
    """Accept each prompt with the probability that its rank has, up to the quota. Select those that need the source."""
    chosen = accept(job.run, plan)
    return select(plan, chosen, retry(job, plan, chosen) if plan.retries else None)


def accept(run: Run, plan: Plan) -> pl.DataFrame:
    return Acceptor(run.config.seed, plan)(run.by_round[plan.round, Ranked].table("ranks")).head(plan.quota)


def select(plan: Plan, chosen: pl.DataFrame, retries: pl.DataFrame | None) -> Done:
    aborted = len(chosen) < plan.quota
    cursor = chosen["position"][-1] + 1 if len(chosen) and not aborted else plan.start + plan.length
    if retries is None:
        return Done(Sampled(len(chosen), aborted, cursor), {"selected": chosen})
    selected = chosen.join(retries.drop_nulls("trace"), on="key", how="anti", maintain_order="left")
    record = Sampled(len(selected), aborted, cursor, len(chosen) - len(selected), *totals(retries)[:3])
    return Done(record, {"selected": selected, "retries": retries})
