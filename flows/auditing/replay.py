"""Run the stored models again. Only this, or MLflow's digest, shows a forgery that is consistent throughout."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from scipy.special import bdtr

from autotune.config import NeuralStudent
from autotune.flows.auditing.rules import require
from autotune.history import Plan, Ranked, Scored
from autotune.storage.journal import Step
from autotune.storage.run import Run
from autotune.tasks.certify import certify_shard, look_shards
from autotune.tasks.rank import pool_shards, rank_shard


@dataclass
class Replay:
    """At least `n` of the last look's prompts and `n` screened ones, in whole shards, since a batch is its shard's."""

    n: int
    steps: list[Step]
    n_replayed: int = 0
    n_differing: int = 0
    chosen: dict[Step, int] = field(default_factory=dict)  # how many prompts to replay

    def __post_init__(self) -> None:
        self.chosen = dict.fromkeys([s for s in self.steps if isinstance(s.record, Scored)][-1:], self.n)
        screenings = [
            (s, s.record.n_screened) for s in self.steps if isinstance(s.record, Ranked) and s.record.n_student
        ]
        wanted = self.n
        for step, size in random.sample(screenings, len(screenings)):  # unseeded: a forger must not know which
            if wanted > 0:
                self.chosen[step], wanted = wanted, wanted - size

    def check(self, run: Run, step: Step) -> None:
        if step not in self.chosen:
            return
        name, column = ("verdicts", "correct") if isinstance(step.record, Scored) else ("ranks", "rank")
        recorded, parts = step.table(name, "id", column), []
        for part in self._shards(run, step):
            parts.append(part.select("id", column))
            if sum(map(len, parts)) >= self.chosen[step]:
                break
        pairs = pl.concat(parts).join(recorded, on="id", suffix="_recorded")
        flattered, slighted = (
            int(test.sum())
            for test in (pairs[column] < pairs[f"{column}_recorded"], pairs[column] > pairs[f"{column}_recorded"])
        )
        differing = flattered + slighted
        # Other hardware rounds a network's sums otherwise. That changes a few answers, and in both directions.
        is_rounding = (
            isinstance(run.config.student, NeuralStudent)
            and differing <= 0.1 * len(pairs)
            and bdtr(slighted, differing, 0.5) > 0.01
        )
        require(
            not differing or is_rounding,
            name,
            f"the stored models must give what is recorded: {differing} of {len(pairs)} differ",
        )
        self.n_replayed += len(pairs)
        self.n_differing += differing

    def _shards(self, run: Run, step: Step) -> Iterator[pl.DataFrame]:
        plan: Any = run.history.open_round.get(Plan)
        if look := run.history.open_look:
            shards = look_shards(run, look)
            return (certify_shard(run, *shard) for shard in random.sample(shards, len(shards)))
        last = step.table("ranks", "position")["position"][-1]
        ends = [shard for shard in pool_shards(plan) if shard[0] <= last]
        return (rank_shard(run, plan, *shard) for shard in random.sample(ends, len(ends)))
