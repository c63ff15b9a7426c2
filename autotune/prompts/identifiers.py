"""Prompts and rows, named by their content. These names are part of the run format."""

import hashlib
from collections.abc import Iterable

import numpy as np
import polars as pl

# Another rule would move a stored run's prompts to other sides.
# A chat is held as JSON, where a line break is spelled out and a turn ends in a quote and a brace.
_SPACING = r"(?:[\s\u200b]|\\[NRT])+"
_BETWEEN_NUMBERS = rf"([0-9]){_SPACING}([0-9])"  # "1 23" is not a spelling of "12 3"
_FINAL_PUNCTUATION = ".?!:;,。、؟۔।‽"
_END_OF_TURN = rf'[{_FINAL_PUNCTUATION}]+"\}}'

# The same for ASCII text, where bytes.translate is many times quicker than a pattern.
_UPPER_CASE = bytes(range(256)).upper()
_ASCII_SPACING = b" \t\n\r\x0b\x0c"
_ASCII_PUNCTUATION = b".?!:;,"
_NEEDS_PATTERNS = r'\\[nrtNRT]|"\s*\}'


def hashes(texts: pl.Series) -> pl.Series:
    """64 bits of BLAKE2b for each text. polars' own hash changes between versions."""
    return _hashed(texts.cast(pl.Binary).to_list())


def _hashed(texts: Iterable[bytes]) -> pl.Series:
    blake = hashlib.blake2b
    joined = b"".join([blake(text, digest_size=8).digest() for text in texts])
    return pl.Series(np.frombuffer(joined, ">u8").astype(np.uint64))


def digest_of(*columns: Iterable[int]) -> str:
    """Of a set of rows of hashes, whatever their order."""
    rows = pl.DataFrame({str(i): column for i, column in enumerate(columns)}).sort(pl.all())
    return hashlib.sha256(rows.to_numpy(order="c").astype(">u8").tobytes()).hexdigest()[:32]


def text_ids(prompts: pl.Series) -> pl.Series:
    """Names a prompt's text, whatever its answer. Unicode form, no-break spaces and margins make no difference."""
    texts = prompts.str.strip_chars()
    others = _is_not_ascii(texts).arg_true()
    normalised = texts.gather(others).str.replace_all("[\u00a0\u202f]", " ").str.normalize("NFC")
    return hashes(texts.scatter(others, normalised))


def canonical_ids(prompts: pl.Series, ignore_spelling: bool) -> pl.Series:
    """Names what must stay on one side of the split: a prompt, in any letter case, spacing or final punctuation."""
    if not ignore_spelling:
        return text_ids(prompts)
    needs_patterns = _is_not_ascii(prompts) | prompts.str.contains(_NEEDS_PATTERNS)
    simple = _numbers_apart(prompts.filter(~needs_patterns)).cast(pl.Binary).to_list()
    ids = np.empty(len(prompts), np.uint64)
    ids[(~needs_patterns).to_numpy()] = _hashed(
        text.translate(_UPPER_CASE, _ASCII_SPACING).rstrip(_ASCII_PUNCTUATION) for text in simple
    )
    ids[needs_patterns.to_numpy()] = hashes(canonical_texts(prompts.filter(needs_patterns)))
    return pl.Series(ids)


def canonical_texts(prompts: pl.Series) -> pl.Series:
    text = _numbers_apart(prompts.str.normalize("NFKC").str.to_uppercase())
    text = _replaced(text.str.replace_all(_SPACING, ""), _END_OF_TURN, '"}')
    return text.str.strip_chars_end(_FINAL_PUNCTUATION)


def row_ids(rows: pl.DataFrame) -> pl.Series:
    """An edit of a row's answer or trace makes it another row."""
    parts = (pl.col(name).cast(pl.String).fill_null("") for name in ("text_id", "answer", "trace", "extra"))
    return hashes(rows.select(pl.concat_str(parts, separator="\x1f")).to_series())


def identified(rows: pl.DataFrame, ignores_spelling: bool) -> pl.DataFrame:
    return rows.with_columns(
        text_id=text_ids(rows["prompt"]), canonical_id=canonical_ids(rows["prompt"], ignores_spelling)
    )


def _numbers_apart(texts: pl.Series) -> pl.Series:
    for _ in range(2):  # matches cannot overlap, as those of "1 2 3" do
        texts = _replaced(texts, _BETWEEN_NUMBERS, "${1}_${2}")
    return texts


def _is_not_ascii(texts: pl.Series) -> pl.Series:
    return texts.str.len_bytes() != texts.str.len_chars()


def _replaced(texts: pl.Series, pattern: str, replacement: str) -> pl.Series:
    """For a pattern that few texts have: finding those is much quicker than replacing in all."""
    found = texts.str.contains(pattern).arg_true()
    return texts.clone().scatter(found, texts.gather(found).str.replace_all(pattern, replacement))
