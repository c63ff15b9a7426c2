"""Prompts with no gold answer. They follow the labelled ones in the pool, and are never held out."""

import polars as pl

from autotune import draws
from autotune.components import Components
from autotune.method.certificate import RESERVE_SHARE
from autotune.prompts import split
from autotune.prompts.distinct import distinct, read_prompts
from autotune.prompts.identifiers import canonical_ids, identified
from autotune.prompts.same_questions import user_turns
from autotune.prompts.sheet import Sheet, sheet_like
from autotune.prompts.spill import Texts
from autotune.sources.trace_set import TraceSet
from autotune.storage import tables


def read_unlabelled(components: Components, labelled: Sheet, texts: Texts, ignores_spelling: bool) -> pl.DataFrame:
    """The distinct prompts of `prompts.unlabelled`, built as those of the labelled file are."""
    config = components.config
    assert config.prompts and config.prompts.unlabelled
    sheet = sheet_like(config.prompts.unlabelled, config, labelled.layout, labelled.set_aside, ignores_gold=True)
    rows = distinct(split.with_units(read_prompts(sheet, components.verifier, texts, ignores_spelling)))
    labelled.cells.reading.notes += sheet.cells.reading.notes
    return rows


def usable_in_order(
    rows: pl.DataFrame, taken: pl.Series, thresholds: tuple[float, ...], seed: int, known: pl.Series | None
) -> pl.DataFrame:
    """Without the canonical ids in `taken`, and in the order in which they are screened.

    Those that would be held out if they had gold come last. A prompt that was learned can never certify anything, so
    this leaves a user free to label more of the same logs later.
    """
    rows = split.in_order(rows.filter(~pl.col("canonical_id").is_in(taken.implode())), draws.key(seed, "pool"), known)
    would_be_held_out = split.sides_of(rows["unit"], thresholds, 1 - RESERVE_SHARE) != "pool"
    return rows.sort(would_be_held_out, maintain_order=True)


def sides_of_learned(trace_set: TraceSet, ignores_spelling: bool) -> pl.DataFrame:
    """Unlabelled prompts with a trace stay on the pool's side, should they be given gold later."""
    texts = pl.Series([tables.pack(trace_set.inputs[key])[0] for key in trace_set.unverified], dtype=pl.String)
    ids = canonical_ids(texts, ignores_spelling).unique()
    return tables.table("sides", canonical_id=ids, side=["pool"] * len(ids))


def sides_of_learned_questions(trace_set: TraceSet, asked: pl.DataFrame, ignores_spelling: bool) -> pl.DataFrame:
    """So do the labelled prompts that ask what such a prompt, or an owned one, asked in another setting."""
    packed = [tables.pack(trace_set.inputs[key]) for key in {*trace_set.unverified, *trace_set.owned}]
    learned = pl.DataFrame(packed, {"prompt": pl.String, "is_chat": pl.Boolean}, orient="row")
    turns = user_turns([identified(learned, ignores_spelling)], ignores_spelling)
    return asked.join(turns, on="turn", how="semi").select("canonical_id", side=pl.lit("pool"))
