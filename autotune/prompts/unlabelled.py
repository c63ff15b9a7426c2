"""Prompts with no gold answer. They follow the labelled ones in the pool, and are never held out."""

import polars as pl

from autotune import draws
from autotune.components import Components
from autotune.config import Config
from autotune.config.prompts import Prompts
from autotune.method.certificate import RESERVE_SHARE
from autotune.prompts import split
from autotune.prompts.distinct import distinct, read_prompts
from autotune.prompts.formats.rows import ROW, fold
from autotune.prompts.identifiers import canonical_ids, identified
from autotune.prompts.names import USUAL_NAMES
from autotune.prompts.same_questions import user_turns
from autotune.prompts.sheet import Sheet, sheet_like
from autotune.prompts.spill import Texts
from autotune.sources.trace_set import TraceSet
from autotune.storage import tables


def read_unlabelled(components: Components, labelled: Sheet, texts: Texts, ignores_spelling: bool) -> pl.DataFrame:
    """The distinct prompts of `prompts.unlabelled`, built as those of the labelled file are."""
    sheet = _open(components.config, labelled)
    if column := sheet.question.prompt:  # logs have heartbeats and other events, and no gold is lost with them
        n_rows = sum(map(len, sheet.cells.pages))
        pages = [
            page.without(page.places[ROW].filter(page.text(column).is_null()).to_list()) for page in sheet.cells.pages
        ]
        sheet.cells.pages[:] = filter(len, pages)
        if n_empty := n_rows - sum(map(len, pages)):
            sheet.cells.reading.notes.append(
                f"{sheet.path.name}: {n_empty:,} of its rows have no prompt, and were skipped."
            )
    rows = distinct(split.with_units(read_prompts(sheet, components.verifier, texts, ignores_spelling)))
    labelled.cells.reading.notes += sheet.cells.reading.notes
    return rows.filter(pl.col("canonical_id").is_first_distinct())


def _open(config: Config, labelled: Sheet) -> Sheet:
    files = config.prompts
    assert files and files.unlabelled
    if files.unlabelled_prompt:
        keys = Prompts(path=files.unlabelled, prompt=files.unlabelled_prompt)
        sheet = Sheet(
            keys.path, keys, config.verifier, usual_part=None, set_aside=labelled.set_aside, ignores_gold=True
        )
    else:
        sheet = sheet_like(files.unlabelled, config, labelled.layout, labelled.set_aside, ignores_gold=True)
    columns = sheet.columns
    columns.remedies["prompt"] = "name the right one with prompts.unlabelled_prompt"
    found = sheet.question.prompt
    sure_names = (*USUAL_NAMES["prompt"][0], fold(labelled.layout.prompt or ""))
    rivals = [name for name in columns.unused() if columns.is_prose(name) and columns.may_be_asked(name)]
    if found and rivals and not files.unlabelled_prompt and fold(found) not in sure_names:  # `text` may be the reply
        columns.refuse("prompt", f"could have its prompt in {' or '.join([found, *rivals])}")
    return sheet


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
    turns = learned_turns(trace_set, ignores_spelling)
    return asked.join(turns, on="turn", how="semi").select("canonical_id", side=pl.lit("pool"))


def learned_turns(trace_set: TraceSet, ignores_spelling: bool) -> pl.DataFrame:
    """The `user_turns` of the unverified prompts and the owned ones."""
    packed = [tables.pack(trace_set.inputs[key]) for key in {*trace_set.unverified, *trace_set.owned}]
    learned = pl.DataFrame(packed, {"prompt": pl.String, "is_chat": pl.Boolean}, orient="row")
    return user_turns([identified(learned, ignores_spelling)], ignores_spelling)
