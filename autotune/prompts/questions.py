"""A page's prompts: each question with all that belongs to it."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from autotune.prompts.cells import NESTED, Cells, Page, as_text, nulls, without_nulls
from autotune.prompts.chats import read_chat, read_tools
from autotune.prompts.formats.rows import fold
from autotune.prompts.layout import Layout
from autotune.prompts.names import CHATS
from autotune.prompts.options import options_of, written_out
from autotune.prompts.template import pieces_of
from autotune.storage import tables
from autotune.types import Messages

MAX_PROMPT = 1_000_000  # characters
_SCHEMA = {"prompt": pl.String, "is_chat": pl.Boolean, "reply": pl.String}
_TYPED_LIST = r"^\s*\["  # a list that was typed as text, as it must be in CSV
_TYPED_CHAT = r"""^\[\{['"](?:role|content|from)['"]:"""


def questions_of(page: Page, layout: Layout, cells: Cells) -> pl.DataFrame:
    """`prompt` and `is_chat`; and `reply`, the assistant's turn where one ends a chat."""
    if layout.template:
        texts, is_chat = pl.Series(_filled(page, layout, cells), dtype=pl.String), pl.Series([False] * len(page))
    else:
        texts = page.text(layout.prompt)
        typed = _TYPED_LIST if fold(layout.prompt or "") in CHATS else None if layout.is_format_1 else _TYPED_CHAT
        pattern = f"{NESTED}|{typed}" if typed else NESTED
        is_chat = page.raw(layout.prompt).str.contains(pattern)
    page.refuse(
        texts.is_null(), f"the prompt in {layout.prompt or 'the template'} is empty. Fill it in, or remove the row."
    )
    if (
        is_chat.any()
        or layout.system
        or layout.tools
        or (layout.prompt and (layout.before or layout.after or layout.options))
    ):
        rows = pl.DataFrame(_assembled(page, layout, cells, texts, is_chat), _SCHEMA, orient="row")
    else:
        rows = pl.DataFrame({"prompt": texts, "is_chat": False, "reply": nulls(len(page))})
    if (rows["prompt"].str.len_bytes() > MAX_PROMPT).any():
        is_too_long = rows["prompt"].str.len_chars() > MAX_PROMPT
        page.refuse(is_too_long, f"the prompt is longer than the limit of {MAX_PROMPT:,} characters.")
    return rows


def _filled(page: Page, layout: Layout, cells: Cells) -> list[str | None]:
    """The template for each row; None where all its columns are empty."""
    pieces = pieces_of(layout.template or "", cells)
    values = {column: list(map(as_text, page.values(column))) for _, column in pieces if column}
    if len(layout.options) == 1:
        values[layout.options[0]] = list(map(written_out, options_of(page, layout.options)))
    return [
        "".join(text + (values[column][i] if column else "") for text, column in pieces).strip()
        if any(own[i].strip() for own in values.values())
        else None
        for i in range(len(page))
    ]


def _assembled(
    page: Page, layout: Layout, cells: Cells, texts: pl.Series, is_chat: pl.Series
) -> Iterator[tuple[str, bool, str | None]]:
    before, after = ([list(map(as_text, page.values(name))) for name in part] for part in (layout.before, layout.after))
    options = options_of(page, layout.options) if layout.options and layout.prompt else None
    systems, tools = page.text(layout.system).to_list(), page.values(layout.tools)
    for i, (text, has_turns) in enumerate(zip(texts.to_list(), is_chat.to_list(), strict=True)):
        try:
            turns, reply = read_chat(text) if has_turns else ([{"role": "user", "content": text}], None)
            own_tools = (
                read_tools(without_nulls(tools[i]) if cells.reading.pads_objects else tools[i]) if tools[i] else []
            )
        except ValueError as error:
            page.refuse([i], str(error))
        _join(turns, [column[i] for column in before], [column[i] for column in after], options[i] if options else [])
        if systems[i] and not any(systems[i].strip() in turn["content"] for turn in turns if turn["role"] == "system"):
            turns.insert(0, {"role": "system", "content": systems[i]})
        if own_tools:
            turns[0]["tools"] = own_tools
        is_plain = len(turns) == 1 and not own_tools
        yield *tables.pack(turns[0]["content"] if is_plain else turns), reply


def _join(turns: Messages, before: list[str], after: list[str], options: Any) -> None:
    """Put the other parts around the user's last turn, less those that the chat says already."""
    if not (before or after or options):
        return
    said = "\n".join(turn["content"] for turn in turns)
    last = next(turn for turn in reversed(turns) if turn["role"] == "user" or turn is turns[0])

    def new(parts: list[str]) -> list[str]:
        # A word or two may be in the question by chance, as the input "5" is in "Add 5 to it".
        parts = [part.strip() for part in parts]
        return [part for part in parts if part != said.strip() and not (part.count(" ") >= 2 and part in said)]

    parts = [
        *new(before),
        last["content"].strip(),
        *(part.strip() for part in after if part.strip() != said.strip()),
        written_out(options, said),
    ]
    if sum(map(bool, parts)) > 1:
        last["content"] = "\n\n".join(filter(None, parts))
