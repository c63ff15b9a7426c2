"""The same question in another setting: logs often have a system turn, or earlier turns, that labelled rows lack."""

import json
from collections.abc import Iterable

import polars as pl

from autotune.prompts.identifiers import canonical_ids
from autotune.prompts.spill import Texts

MOST_SHARING = 8  # a last turn that more labelled prompts have is a stock phrase, and tells none of them apart


def questions(labelled: pl.DataFrame, texts: Texts, ignores_spelling: bool) -> pl.DataFrame:
    """Each prompt's `canonical_id`, with that of its last user turn as `turn`."""
    turns = user_turns(texts.restored(labelled.select("canonical_id", "text_row")), ignores_spelling)
    return turns.unique("canonical_id", keep="last").filter(pl.len().over("turn") <= MOST_SHARING)


def asking_any(wanted: pl.DataFrame, blocks: Iterable[pl.DataFrame], ignores_spelling: bool) -> pl.Series:
    """The canonical ids of the prompts in `blocks` that ask one of these `questions`, in any turn."""
    return user_turns(blocks, ignores_spelling).join(wanted, on="turn", how="semi")["canonical_id"]


def user_turns(blocks: Iterable[pl.DataFrame], ignores_spelling: bool) -> pl.DataFrame:
    """A row for each, in order. A prompt that is no chat is its own turn."""
    parts = [pl.DataFrame(schema={"canonical_id": pl.UInt64, "turn": pl.UInt64})]
    for rows in blocks:
        parts.append(rows.filter(~pl.col("is_chat")).select("canonical_id", turn="canonical_id"))
        said = [
            (id, message["content"])
            for id, chat in rows.filter("is_chat").select("canonical_id", "prompt").iter_rows()
            for message in json.loads(chat)
            if message["role"] == "user"
        ]
        turns = pl.DataFrame(said, {"canonical_id": pl.UInt64, "turn": pl.String}, orient="row")
        parts.append(turns.with_columns(turn=canonical_ids(turns["turn"], ignores_spelling)))
    return pl.concat(parts)
