"""A file's distinct prompts, checked."""

import polars as pl

from autotune.errors import InputError
from autotune.prompts.cells import Page
from autotune.prompts.formats.rows import FILE, ROW
from autotune.prompts.identifiers import hashes, identified, row_ids
from autotune.prompts.sheet import Sheet
from autotune.prompts.spill import Texts
from autotune.protocols import Verifier
from autotune.storage import tables
from autotune.verifiers.grader import Grader

_CHECKS_AT_ONCE = 256


def read_prompts(sheet: Sheet, verifier: Verifier, texts: Texts, ignores_spelling: bool) -> pl.DataFrame:
    """The identifiers and `group` of each row, once for each of its traces. The long columns go into `texts`."""
    parts, checked = [], set[int]()
    for page, rows in sheet.rows(verifier):
        rows = identified(rows, ignores_spelling).with_columns(answer_id=hashes(rows["answer"].fill_null("")))
        _check_golds(page, rows, sheet, verifier, checked)
        rows = one_a_trace(rows.hstack(page.places))
        parts.append(texts.add(rows.with_columns(id=row_ids(rows), has_trace=pl.col("trace").is_not_null())))
    index = pl.concat(parts)
    _refuse_conflicts(sheet, index, verifier, texts)
    return index.with_columns(trace_rank=_trace_ranks(index, verifier, texts)).drop(FILE, ROW)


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


def _refuse_conflicts(sheet: Sheet, index: pl.DataFrame, verifier: Verifier, texts: Texts) -> None:
    variants = index.filter(pl.col("text_id").is_duplicated()).unique(
        ["text_id", "answer_id"], keep="first", maintain_order=True
    )
    first: dict[int, tuple[str, str]] = {}
    for rows in texts.restored(variants.filter(pl.col("text_id").is_duplicated())):
        places = (f"{sheet.cells.files[file]}, row {row}" for file, row in rows.select(FILE, ROW).iter_rows())
        for prompt, text_id, place in zip(tables.prompts_of(rows), rows["text_id"], places, strict=True):
            other, other_place = first.setdefault(text_id, (prompt.answer or "", place))
            if other == (answer := prompt.answer or ""):
                continue
            if other and answer:
                [verdict] = Grader(verifier).of_replies([prompt], [verifier.statement(other)])
            if not (other and answer) or verdict != "correct":
                unused = ", ".join(sheet.layout.doubtful)
                advice = (
                    f" Or, if the question goes on in another column ({unused}), set prompts.template."
                    if unused
                    else ""
                )
                raise InputError(
                    f"{place}: this prompt has the answer {answer!r:.80} here and {other!r:.80} at {other_place}. "
                    f"Correct or remove one.{advice}"
                )


def _check_golds(page: Page, rows: pl.DataFrame, sheet: Sheet, verifier: Verifier, checked: set[int]) -> None:
    """A gold answer that fails against itself would make its prompt wrong for ever, and worth buying."""
    rows = rows.with_row_index("id").filter(pl.col("answer").is_not_null()).with_columns(trace=None)
    if verifier.sound_gold:
        rows = rows.filter(~pl.col("answer").str.contains(verifier.sound_gold))
    if sheet.verifier.columns == []:  # the verdict depends on the gold answer alone
        rows = rows.filter(pl.col("answer_id").is_first_distinct())
        rows = rows.filter(pl.Series([answer not in checked for answer in rows["answer_id"]], dtype=pl.Boolean))
        checked.update(rows["answer_id"])
    for part in rows.iter_slices(_CHECKS_AT_ONCE):
        verdicts = Grader(verifier).of_replies(tables.prompts_of(part), map(verifier.statement, part["answer"]))
        for i, gold, verdict in zip(part["id"], part["answer"], verdicts, strict=True):
            if verdict != "correct":
                cause = f" ({verifier.fault})" if verdict != "wrong" and verifier.fault else ""
                fault = f"the gold answer {gold!r:.80} does not pass the {sheet.verifier.kind} verifier against itself"
                several_lines = ": text, json, sql and python take answers of several lines" if "\n" in gold else ""
                page.refuse([i], f"{fault}{cause}. Correct it, or choose another verifier{several_lines}.")
