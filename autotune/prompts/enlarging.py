"""More certificate prompts, which are cheaper than more traces.

They are the pool's prompts whose draw is above a threshold. That samples old and new rows alike, as the split does.
The threshold stays above every prompt that was ever screened or trained on: taking only those that were screened and
not bought would take the easy ones.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from autotune.config import Config
from autotune.curricula import Curriculum
from autotune.method import certificate
from autotune.method.history import History
from autotune.method.records import Measured, Ranked
from autotune.prompts import split
from autotune.prompts.distinct import canonical_ids, text_ids
from autotune.prompts.edition import NewEdition, fingerprint_of
from autotune.storage.run import Run

_TABLES = ("pool", "validation", "certificate", "owned", "sides")


def enlargement(
    run: Run, history: History, curriculum: Curriculum, unstored: NewEdition | None = None
) -> NewEdition | None:
    """The next edition, if the certificate side should be larger and can be. `plan` passes one that is not stored."""
    config, edition = history.config, history.edition
    level = certificate.look_delta(config.delta, certificate.next_share(history))
    if (
        isinstance(history.records[-1], Measured)  # a round can only have used more of the pool
        or (history.rounds and not curriculum.can_tighten)  # it would start a new ensemble
        or certificate.is_certified(history)
        or certificate.due_look(history)
        or certificate.enlarged_size(config, edition, level, n_spare=edition.n_pool) == edition.n_certificate
    ):
        return None
    stored = unstored.tables if unstored else {name: run.editions[-1].table(name) for name in _TABLES}
    return _enlarged(NewEdition(edition, stored), config, level, used_prompts(run))


def used_prompts(run: Run) -> pl.DataFrame:
    """The `prompt` and `unit` of all that the run has screened, or has been given traces for."""
    used = [step.table("owned", "prompt", "unit") for step in run.editions]
    for number, step in enumerate(run.editions):
        rounds = [round.plan.round for round in run.history.rounds if round.plan.edition == number]
        if rounds:
            screened = pl.concat(run.by_round[round, Ranked].table("ranks", "id") for round in rounds)
            used.append(step.scan("pool").join(screened.lazy(), on="id", how="semi").select("prompt", "unit").collect())
    return pl.concat([pl.DataFrame(schema={"prompt": pl.String, "unit": pl.UInt64}), *used])


def _enlarged(new_edition: NewEdition, config: Config, level: float, used: pl.DataFrame) -> NewEdition | None:
    edition, stored = new_edition
    pool, owned = stored["pool"], stored["owned"]
    used = pl.concat([used, owned.select("prompt", "unit")])
    canonical = canonical_ids(pool["prompt"], edition.ignores_spelling)
    is_used = canonical.is_in(canonical_ids(used["prompt"], edition.ignores_spelling).implode()).to_numpy()
    unit_draws = split.split_draws(pool["unit"])
    # A prompt's unit changes when its group is joined to another, so both its draws count.
    lowest = max(
        1 - certificate.RESERVE_SHARE, unit_draws.min(), *unit_draws[is_used], *split.split_draws(used["unit"])
    )
    spare = np.unique(unit_draws[unit_draws > lowest])
    n_more = certificate.enlarged_size(config, edition, level, len(spare)) - edition.n_certificate
    if not n_more:
        return None

    enlarged_from = float([lowest, *spare][-n_more - 1])
    is_taken = unit_draws > enlarged_from
    held_out = pl.concat([stored["certificate"], pool.filter(is_taken)])
    held_out = split.one_a_unit(held_out.with_columns(text_id=text_ids(held_out["prompt"])), "certificate").drop(
        "text_id"
    )
    sets = {"pool": pool.filter(~is_taken), "validation": stored["validation"], "certificate": held_out}
    has_moved = pl.col("canonical_id").is_in(canonical.filter(is_taken).implode())
    sides = stored["sides"].with_columns(side=pl.when(has_moved).then(pl.lit("certificate")).otherwise("side"))
    edition = replace(
        edition,
        number=edition.number + 1,
        fingerprint=fingerprint_of(sets, owned.with_columns(text_id=text_ids(owned["prompt"]))),
        n_pool=len(sets["pool"]),
        n_certificate=len(held_out),
        enlarged_from=enlarged_from,
    )
    return NewEdition(edition, sets | {"owned": owned, "sides": sides})
