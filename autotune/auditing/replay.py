"""Run the stored models again. Only this, or MLflow's digest, shows a forgery that is consistent throughout."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from scipy.special import bdtr

from autotune.auditing.checks import require
from autotune.config.students import NeuralConfig
from autotune.method.history import ThresholdTest
from autotune.method.records import Plan, Ranked, Sampled, Scored, ThresholdLook, ThresholdScored
from autotune.steps import inputs
from autotune.steps.calibrating import confidence_shard
from autotune.steps.retrying import retry_shard, retry_shards
from autotune.steps.sampling import accept
from autotune.steps.scoring import certify_shard
from autotune.steps.screening import pool_shards, rank_shard
from autotune.steps.shards import in_chunks
from autotune.storage.journal import Step
from autotune.storage.run import Run

_COMPARED: dict[type, tuple[str, dict[str, Any]]] = {
    Scored: ("verdicts", {"id": "id", "right": "correct"}),
    Ranked: ("ranks", {"id": "id", "right": "rank"}),
    Sampled: ("retries", {"id": "key", "right": pl.col("trace").is_not_null()}),
}


def _compared(run: Run, step: Step) -> tuple[str, dict[str, Any]]:
    """A step's table, and how to read from it how well each prompt went."""
    look = run.history.open_thresholds
    if not (isinstance(look, ThresholdLook) and isinstance(step.record, ThresholdScored)):
        return _COMPARED[type(step.record)]
    is_confident = pl.col("confidence") >= min(ThresholdTest(look, step.record).passed or look.thresholds)
    outcome = pl.when(~is_confident).then(0).when("correct").then(1).otherwise(-1)
    return "confidences", {"id": "id", "right": outcome}


@dataclass
class Replay:
    """At least `n` prompts each of the last look of either kind, the screenings and the retries, in their shards."""

    n: int
    steps: list[Step]
    n_replayed: int = 0
    n_differing: int = 0
    chosen: dict[Step, int] = field(default_factory=dict)  # how many prompts to replay

    def __post_init__(self) -> None:
        for kind in (Scored, ThresholdScored):
            self.chosen |= dict.fromkeys([s for s in self.steps if isinstance(s.record, kind)][-1:], self.n)
        records = [(step, step.record) for step in self.steps]
        screenings = [(s, r.n_screened) for s, r in records if isinstance(r, Ranked) and r.n_student]
        retries = [(s, r.n_accepted) for s, r in records if isinstance(r, Sampled) and r.n_solved]
        for sizes in (screenings, retries):
            wanted = self.n
            for step, size in random.sample(sizes, len(sizes)):  # unseeded: a forger must not know which
                if wanted > 0:
                    self.chosen[step], wanted = wanted, wanted - size

    def check(self, run: Run, step: Step) -> None:
        if step not in self.chosen:
            return
        name, columns = _compared(run, step)
        parts = []
        for part in self._shards(run, step):
            parts.append(part.select(**columns))
            if sum(map(len, parts)) >= self.chosen[step]:
                break
        pairs = pl.concat(parts).join(step.table(name).select(**columns), on="id", suffix="_recorded")
        flattered = int((pairs["right"] < pairs["right_recorded"]).sum())
        slighted = int((pairs["right"] > pairs["right_recorded"]).sum())
        differing = flattered + slighted
        # Other hardware rounds a network's sums otherwise. That changes a few answers, and in both directions.
        is_rounding = (
            isinstance(run.config.student, NeuralConfig)
            and (differing <= 0.1 * len(pairs) or name == "retries")  # one flipped token sends a sample its own way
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
        workbench, size = inputs.workbench_of(run), run.history.configured.shard_size
        if look := run.history.open_look:
            chunks = in_chunks(range(look.n_holdout - look.n_unscorable), size)
            return (certify_shard(workbench, look.members, chunk) for chunk in random.sample(chunks, len(chunks)))
        if move := run.history.open_thresholds:
            chunks = in_chunks(range(len(run.prompts(move.side))), size)
            shuffled = random.sample(chunks, len(chunks))
            return (confidence_shard(workbench, move.side, move.members, chunk) for chunk in shuffled)
        if isinstance(step.record, Sampled):
            accepted = accept(run.config.seed, plan, inputs.ranks(run, plan))
            chunks = retry_shards(plan, inputs.to_retry(run, accepted), size)
            return (retry_shard(workbench, plan, chunk) for chunk in random.sample(chunks, len(chunks)))
        last = step.table("ranks", "position")["position"][-1]
        ends = [shard for shard in pool_shards(plan) if shard[0] <= last]
        return (rank_shard(workbench, plan, *shard) for shard in random.sample(ends, len(ends)))
