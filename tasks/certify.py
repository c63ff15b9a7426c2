"""Looks at the certificate prompts, which decide nothing but the bound."""

from functools import lru_cache

import polars as pl

from autotune.certificate import held_out_sizes, look_delta, most_wrong, upper_bound
from autotune.history import Look, Scored
from autotune.rules import SPREAD_SAMPLES, pass_at_k
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.tasks.panels import costs, panel_of, totals


def next_look(run: Run, members: tuple[int, ...]) -> Done:
    history, config = run.history, run.config
    series, prompts = _series(run, history.edition.number, len(history.certificates))
    t = 1 + sum(certificate.look.series == series for certificate in history.certificates)
    level = look_delta(config.delta, t)
    look = Look(
        len(history.certificates), history.edition.number, members, series, t, level, len(prompts), config.epsilon
    )
    return Done(look, {"look": prompts})


def bar(run: Run) -> float:
    """The highest error with which the next look would certify epsilon; below 0 if none would."""
    look = next_look(run, ()).record
    assert isinstance(look, Look)
    return most_wrong(look.n_holdout, look.look_delta, look.epsilon) / look.n_holdout


@lru_cache(1)
def _series(run: Run, edition: int, n_looks: int) -> tuple[int, pl.DataFrame]:
    """Changed prompts earn a fresh delta only if enough of them are unscored. Otherwise the first delta goes on."""
    looks = [certificate.look for certificate in run.history.certificates]
    if looks and looks[-1].edition == edition:
        return looks[-1].series, run.by_look[n_looks - 1, Look].table("look")
    prompts = run.identifiers("certificate").select(pl.int_range(pl.len()).alias("position"), "id", "unit")
    scored = tables.concat("look", (run.by_look[look.number, Look].table("look") for look in looks))
    unscored = prompts.filter(~pl.col("unit").is_in(scored["unit"].implode()))
    if looks and len(unscored) >= min(held_out_sizes(run.config)[1], run.edition(0).n_certificate):
        return 1 + max(look.series for look in looks), unscored
    return 0, prompts


@step(Scored)
def certify(job: Job, look: Look) -> Done:
    """Score a frozen model on the look's prompts, and bound its error."""
    parts = []
    for part in job.tables(certify_shard, look_shards(job.run, look)):
        parts.append(part)
        job.progress(sum(map(len, parts)), look.n_holdout)
    verdicts = tables.concat("verdicts", parts)
    return Done(summarise_verdicts(look, verdicts), {"verdicts": verdicts})


def look_shards(run: Run, look: Look) -> list[tuple[tuple[int, ...], list[int]]]:
    positions, size = run.by_look[look.number, Look].table("look")["position"], run.history.configured.shard_size
    return [(look.members, positions[start : start + size].to_list()) for start in range(0, len(positions), size)]


def certify_shard(run: Run, members: tuple[int, ...], positions: list[int]) -> pl.DataFrame:
    panel, rule = panel_of(run, run.prompts("certificate").take(positions)), run.parts.curriculum.rule
    answers = rule.vote(panel, members).answers
    correct, spread = panel.correct(panel.everyone, answers), rule.spread(panel, members)
    n_right = [None] * len(correct) if spread is None else spread
    return tables.table(
        "verdicts", id=panel.ids, answer=answers.tolist(), correct=correct, n_right=n_right, **costs(panel)
    )


def summarise_verdicts(look: Look, verdicts: pl.DataFrame) -> Scored:
    n_wrong, n_right = int((~verdicts["correct"]).sum()), verdicts["n_right"].drop_nulls().to_numpy()
    return Scored(
        n_wrong,
        upper_bound(n_wrong, len(verdicts), look.look_delta),
        *totals(verdicts),
        share_accurate=float((n_right >= 3 / 5 * SPREAD_SAMPLES).mean()) if len(n_right) else None,
        pass_at_k=tuple(pass_at_k(n_right).tolist()) if len(n_right) else (),
    )
