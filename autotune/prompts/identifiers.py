"""Prompts and rows, named by their content. These names are part of the run format."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

# Another rule would move a stored run's prompts to other sides.
# A chat is held as JSON, where a line break is spelled out and a turn ends in a quote and a brace.
_OTHER_SPACING = r"[\s\u200b--\x00-\x7f]|\\[nrtNRT]"
_BETWEEN_NUMBERS = r"([0-9])[[:space:]]+([0-9])"  # "1 23" is not a spelling of "12 3"
_FINAL_PUNCTUATION = ".?!:;,。、؟۔।‽"
_END_OF_TURN = rf'[{_FINAL_PUNCTUATION}][{_FINAL_PUNCTUATION}[:space:]]*"[[:space:]]*\}}'
_ASCII_SPACING = " \t\n\r\x0b\x0c"


def hashes(texts: pl.Series) -> pl.Series:
    """64 bits of BLAKE2b for each text. polars' own hash changes between versions."""
    return _hashed(texts.cast(pl.Binary).to_list())


def _hashed(texts: Iterable[bytes]) -> pl.Series:
    blake = hashlib.blake2b
    joined = b"".join([blake(text, digest_size=8).digest() for text in texts])
    return pl.Series(np.frombuffer(joined, ">u8").astype(np.uint64))


def digest_of(*columns: Iterable[int]) -> str:
    """Of a set of rows of hashes, whatever their order."""
    rows = pl.DataFrame({str(i): column for i, column in enumerate(columns)}).sort("0")
    if (rows["0"] == rows["0"].shift()).any():  # seldom, and sorting by several columns is much slower
        rows = rows.sort(pl.all())
    return hashlib.sha256(rows.to_numpy(order="c").astype(">u8").tobytes()).hexdigest()[:32]


def text_ids(prompts: pl.Series) -> pl.Series:
    """Names a prompt's text, whatever its answer. Unicode form, no-break spaces and margins make no difference."""
    return hashes(_where_not_ascii(prompts.str.strip_chars(), _composed))


def _composed(texts: pl.Series) -> pl.Series:
    composed = [unicodedata.normalize("NFC", text) for text in texts.to_list()]
    return _replaced(pl.Series(composed, dtype=pl.String), "[\u00a0\u202f]", " ")


def _folded(texts: pl.Series) -> pl.Series:
    return pl.Series([unicodedata.normalize("NFKC", text).upper() for text in texts.to_list()], dtype=pl.String)


def canonical_ids(prompts: pl.Series, ignore_spelling: bool) -> pl.Series:
    """Names what must stay on one side of the split: a prompt, in any letter case, spacing or final punctuation."""
    if not ignore_spelling:
        return text_ids(prompts)
    texts = _replaced(_where_not_ascii(prompts, _folded), _OTHER_SPACING, " ")
    for _ in range(2):  # matches cannot overlap, as those of "1 2 3" do
        texts = _replaced(texts, _BETWEEN_NUMBERS, "${1}_${2}")
    texts = _replaced(texts, _END_OF_TURN, '"}').str.strip_chars_end(_FINAL_PUNCTUATION + _ASCII_SPACING)
    # What is left to do is at every word, where this is many times quicker than a pattern.
    upper_case, spacing = bytes(range(256)).upper(), _ASCII_SPACING.encode()
    return _hashed(text.translate(upper_case, spacing) for text in texts.cast(pl.Binary).to_list())


def row_ids(rows: pl.DataFrame) -> pl.Series:
    """An edit of a row's answer or trace makes it another row."""
    parts = (pl.col(name).cast(pl.String).fill_null("") for name in ("text_id", "answer", "trace", "extra"))
    return hashes(rows.select(pl.concat_str(parts, separator="\x1f")).to_series())


def identified(rows: pl.DataFrame, ignores_spelling: bool) -> pl.DataFrame:
    return rows.with_columns(
        text_id=text_ids(rows["prompt"]), canonical_id=canonical_ids(rows["prompt"], ignores_spelling)
    )


def _where_not_ascii(texts: pl.Series, change: Callable[[pl.Series], pl.Series]) -> pl.Series:
    found = (texts.str.len_bytes() != texts.str.len_chars()).arg_true()
    return texts.clone().scatter(found, change(texts.gather(found))) if len(found) else texts


def _replaced(texts: pl.Series, pattern: str, replacement: str) -> pl.Series:
    """For a pattern that few texts have: finding those is much quicker than replacing in all."""
    found = texts.str.contains(pattern).arg_true()
    return (
        texts.clone().scatter(found, texts.gather(found).str.replace_all(pattern, replacement)) if len(found) else texts
    )
