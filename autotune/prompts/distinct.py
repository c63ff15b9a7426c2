"""A file's distinct prompts, checked and named by their content."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from autotune.config import Config
from autotune.config.sources import RecordedTeacher
from autotune.prompts.sheet import Sheet
from autotune.protocols import Verifier
from autotune.storage import tables
from autotune.types import with_answer
from autotune.verifiers.extract import extract

# Gold answers of these forms pass against themselves, so a large file of them needs no check.
_SOUND = {"exact": r"^[a-zA-Z0-9]{1,99}$", "number": r"^[0-9]{1,99}$", "math": r"^[0-9]{1,99}$", "choice": "^[a-zA-Z]$"}

# These three are part of the run format: another rule would move a stored run's prompts to other sides.
# A chat is held as JSON, where a line break is spelled out and a turn ends in a quote and a brace.
_SPACING = r"(?:[\s\u200b]|\\[NRT])+"
_BETWEEN_NUMBERS = rf"([0-9]){_SPACING}([0-9])"  # "1 23" is not a spelling of "12 3"
_FINAL_PUNCTUATION = ".?!:;,。、؟۔।‽"


def hashes(texts: pl.Series) -> pl.Series:
    """64 bits of BLAKE2b for each text. polars' own hash changes between versions."""
    blake = hashlib.blake2b
    joined = b"".join([blake(text, digest_size=8).digest() for text in texts.cast(pl.Binary)])
    return pl.Series(np.frombuffer(joined, ">u8").astype(np.uint64))


def digest_of(*columns: Iterable[int]) -> str:
    """Of a set of rows of hashes, whatever their order."""
    rows = pl.DataFrame({str(i): column for i, column in enumerate(columns)}).sort(pl.all())
    return hashlib.sha256(rows.to_numpy(order="c").astype(">u8").tobytes()).hexdigest()[:32]


def text_ids(prompts: pl.Series) -> pl.Series:
    """Names a prompt's text, whatever its answer. Unicode form, no-break spaces and margins make no difference."""
    return hashes(prompts.str.strip_chars().str.replace_all("[\u00a0\u202f]", " ").str.normalize("NFC"))


def canonical_ids(prompts: pl.Series, ignore_spelling: bool) -> pl.Series:
    """Names what must stay on one side of the split: a prompt, in any letter case, spacing or final punctuation."""
    if not ignore_spelling:
        return text_ids(prompts)
    text = prompts.str.normalize("NFKC").str.to_uppercase()
    for _ in range(2):  # matches cannot overlap, as those of "1 2 3" do
        text = _replaced(text, _BETWEEN_NUMBERS, "${1}_${2}")
    text = _replaced(text.str.replace_all(_SPACING, ""), rf'[{_FINAL_PUNCTUATION}]+"\}}', '"}')
    return hashes(text.str.strip_chars_end(_FINAL_PUNCTUATION))


def _replaced(texts: pl.Series, pattern: str, replacement: str) -> pl.Series:
    """For a pattern that few texts have: finding those is much quicker than replacing in all."""
    found = texts.str.contains(pattern).arg_true()
    return texts.clone().scatter(found, texts.gather(found).str.replace_all(pattern, replacement))


def read_prompts(path: Path, config: Config, verifier: Verifier, recorded: RecordedTeacher | None) -> pl.DataFrame:
    """A row for each of the file's: a pool's columns, with `text_id` and `group`. Conflicts are refused."""
    assert config.prompts
    with_traces, trace = recorded is not None, recorded.trace if recorded else None
    named = config.prompts
    sheet = Sheet(path, prompt=named.prompt, answer=named.answer, trace=trace, group=named.group)
    by_function = config.verifier.kind == "python"
    rows = sheet.prompts.drop("reply").hstack(sheet.answers(not by_function, with_traces))
    if with_traces and rows["trace"].is_null().all() and config.source.needs_recorded_trace:
        sheet.refuse([0], f"the recorded teacher finds no trace in {sheet.require('trace')}.")
    extra = sheet.extras(sheet.column("prompt"), sheet.column("answer")) if by_function else sheet.text(None)
    rows = rows.with_columns(
        extra=extra, text_id=text_ids(rows["prompt"]), group=sheet.text(sheet.column("group")).str.strip_chars()
    )
    rows = rows.with_columns(id=row_ids(rows))
    _refuse_conflicts(sheet, rows, verifier)
    _check_golds(sheet, rows, config.verifier.kind, verifier)
    return rows


def row_ids(rows: pl.DataFrame) -> pl.Series:
    """An edit of a row's answer or trace makes it another row."""
    parts = (pl.col(name).cast(pl.String).fill_null("") for name in ("text_id", "answer", "trace", "extra"))
    return hashes(rows.select(pl.concat_str(parts, separator="\x1f")).to_series())


def distinct(rows: pl.DataFrame) -> pl.DataFrame:
    """One row a prompt, chosen by content and not by place: one with a trace if there is one."""
    return rows.sort(pl.col("trace").is_null(), "id").filter(pl.col("text_id").is_first_distinct())


def _refuse_conflicts(sheet: Sheet, rows: pl.DataFrame, verifier: Verifier) -> None:
    variants = (
        rows.with_row_index()
        .filter(pl.col("text_id").is_duplicated())
        .unique(["text_id", "answer"], keep="first", maintain_order=True)
    )
    first: dict[int, tuple[int, str]] = {}
    for i, text_id, answer in (
        variants.filter(pl.col("text_id").is_duplicated()).select("index", "text_id", "answer").iter_rows()
    ):
        j, other = first.setdefault(text_id, (i, answer or ""))
        verdict = verifier.check(tables.prompts_of(rows[j]), [answer or ""]) if other and answer else []
        if verifier.normalise(other) != verifier.normalise(answer or "") or "wrong" in verdict:
            fault = f"this prompt has the answer {answer!r:.80} here and {other!r:.80} at {sheet.cells.place(j)}."
            sheet.refuse([i], f"{fault} Correct or remove one.")


def _check_golds(sheet: Sheet, rows: pl.DataFrame, kind: str, verifier: Verifier) -> None:
    """A gold answer that fails against itself would make its prompt wrong for ever, and worth buying."""
    rows = rows.with_row_index().filter(pl.col("answer").is_not_null())
    if kind in _SOUND:
        rows = rows.filter(pl.col("answer").is_first_distinct() & ~pl.col("answer").str.contains(_SOUND[kind]))
    for part in rows.iter_slices(256):
        read_back = [extract(with_answer("", gold)) or "" for gold in part["answer"]]
        verdicts = verifier.check(tables.prompts_of(part), read_back)
        for i, gold, verdict in zip(part["index"], part["answer"], verdicts, strict=True):
            if verdict != "correct":
                cause = f" ({verifier.fault})" if verdict == "error" and verifier.fault else ""
                fault = f"the gold answer {gold!r:.80} does not pass the {kind} verifier against itself{cause}."
                sheet.refuse([i], f"{fault} Correct it, or choose another verifier.kind.")
