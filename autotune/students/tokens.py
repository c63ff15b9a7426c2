"""Sequences of token ids, and batches of them."""

from collections.abc import Iterator, Sequence

Tokens = list[int]


def batches_by_tokens(sizes: Sequence[int], max_tokens: int) -> Iterator[slice]:
    """Cut a list into consecutive batches that hold at most `max_tokens` when padded, or else a single item."""
    start = longest = 0
    for i, size in enumerate(sizes):
        longest = max(longest, size)
        if i > start and longest * (i - start + 1) > max_tokens:
            yield slice(start, i)
            start, longest = i, size
    if sizes:
        yield slice(start, len(sizes))
