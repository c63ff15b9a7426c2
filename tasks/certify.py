"""Looks at the certificate prompts, which decide nothing but the bound."""

from collections.abc import Sequence

import polars as pl

from autotune.certificate import bound_of
from autotune.history import Configured, Look, Scored
from autotune.rules import SPREAD_SAMPLES, pass_at_k
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.tasks.panels import costs, panel_of, totals


def look_table(run: Run) -> pl.DataFrame:
    return run.identifiers("certificate").select(pl.int_range(pl.len()).alias("position"), "id", "unit")


@step(Scored)
def certify(job: Job, look: Look) -> Done:
    """Score a frozen model on the certificate prompts that it has not met before, and bound its error over all."""
    run = job.run
    prompts, parts = run.by_look[look.number, Look].table("look"), [earlier_verdicts(run, look)]
    unscored = prompts.join(parts[0], on="id", how="anti", maintain_order="left")["position"].to_list()
    for part in job.tables(certify_shard, look_shards(run, look, unscored)):
        parts.append(part)
        job.progress(sum(map(len, parts[1:])), len(unscored))
    verdicts = prompts.select("id").join(tables.concat("verdicts", parts), on="id", maintain_order="left")
    return Done(summarise_verdicts(look, verdicts), {"verdicts": verdicts})


def earlier_verdicts(run: Run, look: Look) -> pl.DataFrame:
    """Those of the latest look at the same models, at no cost; none if the code that judges has changed since."""
    history = run.history
    earlier = [c.look.number for c in history.certificates if c.look.members == look.members]
    if earlier:
        scored = run.by_look[earlier[-1], Scored]
        before = reversed(history.records[: run.journal.steps.index(scored)])
        if next(record.code for record in before if isinstance(record, Configured)) == history.configured.code:
            free = {name: pl.lit(0, tables.Int) for name in ("n_rollouts", "n_checks", "n_cut_off")}
            return scored.table("verdicts").filter(~pl.col("faulted")).with_columns(**free)
    return tables.concat("verdicts", [])


def look_shards(run: Run, look: Look, positions: Sequence[int]) -> list[tuple[tuple[int, ...], Sequence[int]]]:
    size = run.history.configured.shard_size
    return [(look.members, positions[start : start + size]) for start in range(0, len(positions), size)]


def certify_shard(run: Run, members: tuple[int, ...], positions: Sequence[int]) -> pl.DataFrame:
    panel, rule = panel_of(run, run.prompts("certificate").take(positions)), run.parts.curriculum.rule
    answers = rule.vote(panel, members).answers
    correct, spread = panel.correct(panel.everyone, answers), rule.spread(panel, members)
    n_right = [None] * len(correct) if spread is None else spread
    return tables.table(
        "verdicts", id=panel.ids, answer=answers.tolist(), correct=correct, n_right=n_right, **costs(panel)
    )


def summarise_verdicts(look: Look, verdicts: pl.DataFrame) -> Scored:
    n_wrong, n_right = (
        int((~verdicts["correct"]).sum()) + look.n_unscorable,
        verdicts["n_right"].drop_nulls().to_numpy(),
    )
    return Scored(
        n_wrong,
        bound_of(look, n_wrong),
        *totals(verdicts),
        share_accurate=float((n_right >= 3 / 5 * SPREAD_SAMPLES).mean()) if len(n_right) else None,
        pass_at_k=tuple(pass_at_k(n_right).tolist()) if len(n_right) else (),
    )
