"""Traces that the user already has."""

from collections.abc import Callable

import polars as pl

from autotune.components import Components
from autotune.prompts.distinct import one_a_trace
from autotune.prompts.identifiers import identified
from autotune.prompts.layout import Layout
from autotune.prompts.same_questions import asking_any
from autotune.prompts.sheet import Sheet
from autotune.prompts.spill import PromptTable
from autotune.sources.local import completed
from autotune.storage import tables
from autotune.verifiers.grader import Grader


def read_owned(
    components: Components,
    layout: Layout,
    pool: PromptTable,
    sides: pl.DataFrame,
    asked: Callable[[], pl.DataFrame],
    ignores_spelling: bool,
) -> tuple[pl.DataFrame, int]:
    """The user's own traces that are not held out, and pass the verifier or have no gold; and how many others.

    `asked` gives the `questions` of the labelled prompts.
    """
    files, verifier = components.config.prompts, components.verifier
    assert files
    if not files.owned:
        return pool.texts.whole(pool.index.clear()), 0
    like = Layout(is_format_1=layout.is_format_1)
    sheet = Sheet(files.owned, verifier=components.config.verifier, like=like, with_traces=True, needs_gold=False)
    parts = []
    for page, own in sheet.rows(verifier):
        fault = "an owned row needs a trace: a `reasoning` column, or an assistant's last turn."
        page.refuse(own["traces"].is_null(), fault)
        marks = page.values("verified") if "verified" in sheet.cells.columns else [True] * len(own)
        is_verified = pl.Series([str(mark).lower() != "false" for mark in marks])
        own = own.with_columns(
            answer=pl.when(is_verified).then("answer"),  # otherwise it is the teacher's own, and no gold
            extra=pl.when(is_verified).then("extra").otherwise(pl.lit(tables.UNVERIFIED)),
        )
        parts.append(identified(one_a_trace(own), ignores_spelling))
    rows = pl.concat(parts)
    in_pool = pool.texts.whole(pool.index.filter(pl.col("text_id").is_in(rows["text_id"].implode())))
    matched = rows.select("text_id", "trace").join(in_pool.drop("trace"), on="text_id")  # judged by the pool's gold
    held_out = sides.filter(pl.col("side") != "pool")
    in_other_chats = asking_any(asked().join(held_out, on="canonical_id", how="semi"), [rows], ignores_spelling)
    is_held_out = pl.col("canonical_id").is_in(pl.concat([held_out["canonical_id"], in_other_chats]).implode())
    outside = rows.filter(~pl.col("text_id").is_in(in_pool["text_id"].implode()), ~is_held_out)
    # A prompt that the file lacks has no group, so it could belong to one that is held out.
    outside = (outside.clear() if files.group else outside).with_columns(id="text_id", unit="canonical_id")
    columns = [*tables.SCHEMAS["owned"], "text_id", "canonical_id"]
    owned = pl.concat([matched.select(columns), outside.select(columns)]).unique(["id", "trace"]).sort("id", "trace")
    traces = [completed(trace, gold, verifier) for trace, gold in owned.select("trace", "answer").iter_rows()]
    owned = owned.with_columns(trace=pl.Series(traces, dtype=pl.String))
    is_checked = owned["extra"].ne_missing(tables.UNVERIFIED)
    checked = owned.filter(is_checked)
    verdicts = Grader(verifier).of_replies(tables.prompts_of(checked), checked["trace"])
    owned = owned.filter((~is_checked).scatter(is_checked.arg_true(), [verdict == "correct" for verdict in verdicts]))
    return owned, len(rows) - len(owned)
