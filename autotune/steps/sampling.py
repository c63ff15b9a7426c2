"""Algorithm 2's rejection sampling, and its ABORT."""

from dataclasses import dataclass, field

import polars as pl

from autotune.method.ranking import acceptance_draws, accepted
from autotune.method.records import Plan, Sampled
from autotune.steps.output import StepOutput
from autotune.steps.workbench import total

SURE = 0.9  # from this confidence, a failure may well be the gold answer's, and a right answer is seldom luck


@dataclass
class Acceptor:
    """Picks the accepted rows from successive tables of ranks."""

    seed: int
    plan: Plan
    seen: set[int] = field(default_factory=set)
    n_accepted: int = 0  # toward the quota: a shortlist counts as one
    _n_places: int = 0

    def __call__(self, ranks: pl.DataFrame) -> pl.DataFrame:
        ids, rank, faulted = (ranks[column].to_numpy() for column in ("id", "rank", "faulted"))
        chosen = ranks.filter(accepted(self.plan.accept, acceptance_draws(self.seed, self.plan, ids), rank, faulted))
        if self.plan.skip_settled:  # a repeat would be owned by the time that its turn came
            is_new = pl.Series([key not in self.seen for key in chosen["key"]], dtype=pl.Boolean)
            chosen = chosen.filter(pl.col("key").is_first_distinct() & is_new)
            self.seen.update(chosen["key"])
        is_shortlisted = (chosen["confidence"] >= (SURE if self.plan.doubts_gold else 0)).fill_null(False)
        places = (~is_shortlisted).cast(pl.Int64) * (self.plan.shortlist - 1) + 1
        is_in_time = self._n_places + places.cum_sum() - places < self.plan.quota * self.plan.shortlist
        self._n_places += int(places.sum())
        self.n_accepted = self._n_places // self.plan.shortlist
        return chosen.filter(is_in_time)


def accept(seed: int, plan: Plan, ranks: pl.DataFrame) -> pl.DataFrame:
    """Up to the quota, in the pool's order. Of those that have a confidence, the least sure."""
    chosen = Acceptor(seed, plan)(ranks).sort("confidence", nulls_last=False, maintain_order=True).head(plan.quota)
    if plan.doubts_reasoning:
        unsure = _unsure_right_answers(ranks).head(len(chosen) // 2)
        chosen = pl.concat([chosen.head(plan.quota - len(unsure)), unsure])
    return chosen.sort("position").select("position", "id", "key", "rank")


def _unsure_right_answers(ranks: pl.DataFrame) -> pl.DataFrame:
    """The least sure first. Their reasoning is often wrong, which a check of the answer cannot see.

    There are none if most right replies are unlikely, as in free prose: doubt is then about the wording.
    """
    right = ranks.filter(pl.col("rank") > 0, pl.col("key").is_first_distinct())
    unsure = right.filter(pl.col("confidence") < SURE, pl.col("confidence").median() >= 1 / 2)
    return unsure.sort("confidence", maintain_order=True)


def selection(plan: Plan, chosen: pl.DataFrame, retries: pl.DataFrame | None) -> StepOutput:
    """The accepted prompts that go to the source: those that no retry has solved."""
    aborted = len(chosen) < plan.quota  # equation 12
    cursor = chosen["position"][-1] + 1 if len(chosen) and not aborted else plan.start + plan.length
    n_unsure = int((chosen["rank"] > 0).sum()) if plan.doubts_reasoning else 0
    chosen = chosen.drop("rank")
    if retries is None:
        return StepOutput(Sampled(len(chosen), aborted, cursor, n_unsure=n_unsure), {"selected": chosen})
    selected = chosen.join(retries.drop_nulls("trace"), on="key", how="anti", maintain_order="left")
    record = Sampled(
        n_selected=len(selected),
        aborted=aborted,
        cursor=cursor,
        n_solved=len(chosen) - len(selected),
        n_student=total(retries, "n_rollouts"),
        n_verifier=total(retries, "n_checks"),
        n_cut_off=total(retries, "n_cut_off"),
    )
    return StepOutput(record, {"selected": selected, "retries": retries})
