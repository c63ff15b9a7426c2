"""A file's distinct prompts, checked."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from autotune.errors import InputError, warn
from autotune.prompts.bad_rows import BadRowsError, refuse_or_set_aside
from autotune.prompts.cells import Page, as_text, parsed
from autotune.prompts.formats.rows import FILE, ROW
from autotune.prompts.identifiers import hashes, identified, row_ids
from autotune.prompts.sheet import Sheet
from autotune.prompts.spill import Texts
from autotune.protocols import Verifier
from autotune.storage import tables
from autotune.types import Prompt, Verdict
from autotune.verifiers.grader import Grader

_PATIENCE = 10.0  # seconds of checking gold answers, after which the user is told


def read_prompts(
    sheet: Sheet,
    verifier: Verifier,
    texts: Texts,
    ignores_spelling: bool,
    before: Callable[[], pl.Series] | None = None,
) -> pl.DataFrame:
    """The identifiers and `group` of each row, once for each of its traces. The long columns go into `texts`.

    `before` gives the ids of the rows that the run has read already.
    """
    parts, checked = [], set[int]()
    for page, rows in _sound_rows(sheet, verifier, checked):
        rows = identified(rows, ignores_spelling).with_columns(answer_id=hashes(rows["answer"].fill_null("")))
        rows = one_a_trace(rows.hstack(page.places))
        parts.append(texts.add(rows.with_columns(id=row_ids(rows), has_trace=pl.col("trace").is_not_null())))
    if not parts:
        raise InputError(f"{sheet.path} has no row that can be used.")
    index = _without_conflicts(sheet, pl.concat(parts), verifier, texts, before)
    return index.with_columns(trace_rank=_trace_ranks(index, verifier, texts)).drop(FILE, ROW)


def _sound_rows(sheet: Sheet, verifier: Verifier, checked: set[int]) -> Iterator[tuple[Page, pl.DataFrame]]:
    """A page is read again without each row that is set aside."""
    for page in sheet.cells.pages:
        while len(page):
            try:
                check_golds(page, rows := sheet.rows_of(page, verifier), sheet, verifier, checked)
            except BadRowsError as error:
                refuse_or_set_aside(error, sheet.set_aside)
                page = page.without(error.numbers)
                assert sheet.set_aside
                sheet.set_aside.require_few(sum(map(len, sheet.cells.pages)))
            else:
                yield page, rows
                break


def one_a_trace(rows: pl.DataFrame) -> pl.DataFrame:
    """A row with no trace stays."""
    return rows.rename({"traces": "trace"}).explode("trace", keep_nulls=True)


def distinct(rows: pl.DataFrame) -> pl.DataFrame:
    """One row a prompt, chosen by content and not by place: the one with the best trace."""
    return rows.sort("trace_rank", "id").filter(pl.col("text_id").is_first_distinct())


def _trace_ranks(index: pl.DataFrame, verifier: Verifier, texts: Texts) -> pl.Series:
    """0 for a right trace, 1 for one that states no answer, 2 for a wrong one, 3 for none. Only rivals are checked."""
    ranks = 3 * (~index["has_trace"]).cast(pl.Int8)
    with_traces = index.with_row_index().filter("has_trace")
    rivals = with_traces.filter(pl.col("text_id").is_duplicated())
    for rows in texts.restored(rivals.filter(pl.col("id").n_unique().over("text_id") > 1)):
        verdicts = Grader(verifier).of_replies(tables.prompts_of(rows), rows["trace"])
        found = [
            0 if verdict == "correct" else 1 if verifier.stated(trace) is None else 2
            for trace, verdict in zip(rows["trace"], verdicts, strict=True)
        ]
        ranks.scatter(rows["index"], found)
    return ranks


def _without_conflicts(
    sheet: Sheet, index: pl.DataFrame, verifier: Verifier, texts: Texts, before: Callable[[], pl.Series] | None
) -> pl.DataFrame:
    """Where rows may be set aside, the answer that the run has stands. Of two new ones, neither does."""
    repeated = index.filter(pl.col("text_id").is_duplicated())
    repeated = repeated.filter(pl.col("answer_id").n_unique().over("text_id") > 1)
    known = before() if before and sheet.set_aside and len(repeated) else pl.Series(dtype=pl.UInt64)
    repeated = repeated.with_columns(is_new=~pl.col("id").is_in(known.implode())).sort("is_new", maintain_order=True)
    first, refused = dict[int, tuple[dict[str, Any], str]](), list[dict[str, Any]]()
    for rows in texts.restored(repeated.unique(["text_id", "answer_id"], keep="first", maintain_order=True)):
        for prompt, row in zip(tables.prompts_of(rows), rows.iter_rows(named=True), strict=True):
            file, answer = sheet.cells.files[row[FILE]], row["answer"] or ""
            other, place = first.setdefault(row["text_id"], (row, f"{file}, row {row[ROW]}"))
            if other is row or (answer and other["answer"] and _passes(verifier, prompt, other["answer"]) == "correct"):
                continue
            fault = f"this prompt has the answer {answer!r:.80} here and {other['answer'] or ''!r:.80} at {place}."
            unused = ", ".join(sheet.layout.doubtful)
            advice = (
                f" Or, if the question goes on in another column ({unused}), set prompts.template." if unused else ""
            )
            refuse_or_set_aside(
                BadRowsError(file, [row[ROW]], f"{fault} Correct or remove one.{advice}"), sheet.set_aside
            )
            refused += [row, other] if other["is_new"] else [row]
    keys = index.select("text_id", "answer_id")
    return (
        index.join(pl.DataFrame(refused, keys.schema), on=keys.columns, how="anti", maintain_order="left")
        if refused
        else index
    )


def _passes(verifier: Verifier, prompt: Prompt, answer: str) -> Verdict:
    return Grader(verifier).of_replies([prompt], [verifier.statement(answer)])[0]


def check_golds(page: Page, rows: pl.DataFrame, sheet: Sheet, verifier: Verifier, checked: set[int]) -> None:
    """A gold answer that fails against itself would make its prompt wrong for ever, and worth buying.

    `checked` has the hashes of what has passed already.
    """
    rows = rows.with_row_index("id").filter(pl.col("answer").is_not_null()).with_columns(trace=None)
    if sheet.gold_may_be_input:
        return
    if verifier.sound_gold:
        rows = rows.filter(~pl.col("answer").str.contains(verifier.sound_gold))
    depends_on = ["answer", "extra", "prompt"] if sheet.verifier.function else ["answer", "extra"]
    keys = hashes(rows.select(pl.concat_str(depends_on, separator="\x1f", ignore_nulls=True)).to_series())
    started, kind = time.monotonic(), sheet.verifier.kind
    for n_done, (key, prompt) in enumerate(zip(keys, tables.prompts_of(rows), strict=True)):
        if key not in checked and (verdict := _passes(verifier, prompt, gold := prompt.answer or "")) != "correct":
            listed = parsed(gold) if sheet.verifier.function else None  # of answers, any one of which may do
            if isinstance(listed, list) and listed and _passes(verifier, prompt, as_text(listed[0])) == "correct":
                continue
            cause = f" ({verifier.fault})" if verdict != "wrong" and verifier.fault else ""
            fault = f"the gold answer {gold!r:.80} does not pass the {kind} verifier against itself{cause}."
            if verdict == "error" and sheet.verifier.function:  # no fault of the row, which is not set aside
                raise InputError(f"{page.file}, row {page.places[ROW][prompt.id]}: {fault} See verifier.timeout.")
            several_lines = ": text, json, sql and python take answers of several lines" if "\n" in gold else ""
            page.refuse([prompt.id], f"{fault} Correct it, or choose another verifier{several_lines}.")
        checked.add(key)
        if (seconds := time.monotonic() - started) > _PATIENCE:
            n_rows, started = sum(map(len, sheet.cells.pages)), math.inf
            warn(f"The verifier is checking gold answers, at {seconds / (n_done + 1):.1g} s each for {n_rows:,} rows.")
