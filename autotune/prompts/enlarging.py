"""More certificate prompts, which are cheaper than more traces.

They are the pool's prompts whose draw is above a threshold. That samples old and new rows alike, as the split does.
The threshold stays above every prompt that was ever screened or trained on: taking only those that were screened and
not bought would take the easy ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from autotune.config import Config
from autotune.curricula import Curriculum
from autotune.method import certificate
from autotune.method.history import History
from autotune.method.records import Edition, Measured, Ranked
from autotune.prompts import split
from autotune.prompts.edition import SIDES, NewEdition, fingerprint_of, sides_so_far
from autotune.prompts.identifiers import canonical_ids, identified
from autotune.prompts.same_questions import user_turns
from autotune.prompts.spill import PromptTable, Texts
from autotune.prompts.unlabelled import learned_turns
from autotune.storage import tables
from autotune.storage.run import Run, StoredPrompts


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
        or certificate.enlarged_size(config, edition, level, n_spare=edition.n_labelled) == edition.n_certificate
    ):
        return None
    return _enlarged(unstored or _reopened(run, edition), config, level, used_prompts(run))


def used_prompts(run: Run) -> pl.DataFrame:
    """The `canonical_id` and `unit` of all that the run has screened, learned from, or been given traces for."""
    used = [pl.DataFrame(schema={"canonical_id": pl.UInt64, "unit": pl.UInt64})]
    if run.history.total("n_unverified"):
        learned = learned_turns(run.trace_set, run.history.edition.ignores_spelling)
        used += [learned.select(canonical_id=column, unit=column) for column in ("canonical_id", "turn")]
    for number, (step, edition) in enumerate(zip(run.editions, run.history.editions, strict=True)):
        rounds = [round.plan.round for round in run.history.rounds if round.plan.edition == number]
        ranks = [tables.with_all_columns("ranks", run.by_round[round, Ranked].table("ranks")) for round in rounds]
        is_labelled = pl.col("position") % edition.n_pool < edition.n_labelled
        screened = tables.concat("ranks", ranks).filter(is_labelled)["id"].unique().implode()
        in_pool = (rows.filter(pl.col("id").is_in(screened)) for rows in step.stored("pool").blocks()) if ranks else ()
        for rows in chain(step.stored("owned").blocks(), in_pool, learned_gold(run, number)):
            ids = canonical_ids(rows["prompt"], edition.ignores_spelling)
            used.append(pl.DataFrame({"canonical_id": ids, "unit": rows["unit"]}))
        chats = (identified(rows.filter("is_chat"), edition.ignores_spelling) for rows in step.stored("owned").blocks())
        used.append(user_turns(chats, edition.ignores_spelling).select(canonical_id="turn", unit="turn"))
    return pl.concat(used)


def learned_gold(run: Run, edition: int) -> Iterator[pl.DataFrame]:
    """The rows of one edition's pool whose gold answers were learned."""
    rounds = [round for round in run.history.rounds if round.plan.edition == edition]
    if isinstance(pool := run.prompts("pool", edition), StoredPrompts):  # a built-in problem's are never learned
        yield from pool.rows([position for round in rounds for position in round.gold_positions])


def _reopened(run: Run, edition: Edition) -> NewEdition:
    step, texts = run.editions[-1], Texts()
    sets = {
        side: PromptTable(
            pl.concat(texts.add(identified(rows, edition.ignores_spelling)) for rows in step.stored(side).blocks()),
            texts,
        )
        for side in SIDES
    }
    return NewEdition(
        edition,
        sets,
        {"owned": step.table("owned"), "sides": sides_so_far(run, edition.ignores_spelling).sort("canonical_id")},
    )


def _enlarged(new_edition: NewEdition, config: Config, level: float, used: pl.DataFrame) -> NewEdition | None:
    edition, stored = new_edition.edition, {side: table.index for side, table in new_edition.sets.items()}
    pool, unlabelled = stored["pool"][: edition.n_labelled], stored["pool"][edition.n_labelled :]
    owned = identified(new_edition.others["owned"], edition.ignores_spelling)
    used = pl.concat([used, owned.select(used.columns)])
    is_used = pool["canonical_id"].is_in(used["canonical_id"].implode()).to_numpy()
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
    held_out = split.one_a_unit(pl.concat([stored["certificate"], pool.filter(is_taken)]), "certificate")
    has_moved = pl.col("canonical_id").is_in(pool["canonical_id"].filter(is_taken).implode())
    if config.prompts and not config.prompts.group:  # so do prompts that have been deleted, should they come back
        all_draws = split.split_draws(new_edition.others["sides"]["canonical_id"])
        has_moved |= (pl.col("side") == "pool") & pl.lit(pl.Series(all_draws > enlarged_from))
    sides = new_edition.others["sides"].with_columns(
        side=pl.when(has_moved).then(pl.lit("certificate")).otherwise("side")
    )
    unlabelled = unlabelled.join(sides.filter(side="certificate"), on="canonical_id", how="anti", maintain_order="left")
    rest = pl.concat([pool.filter(~is_taken), unlabelled])
    sets = {"pool": rest, "validation": stored["validation"], "certificate": held_out}
    edition = replace(
        edition,
        number=edition.number + 1,
        fingerprint=fingerprint_of(sets, owned),
        n_pool=len(sets["pool"]),
        n_unlabelled=len(unlabelled),
        n_certificate=len(held_out),
        enlarged_from=enlarged_from,
    )
    texts = new_edition.sets["pool"].texts
    sides_now = {side: PromptTable(index, texts) for side, index in sets.items()}
    return NewEdition(edition, sides_now, {**new_edition.others, "sides": sides})
