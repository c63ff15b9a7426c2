"""Which kinds of validation prompt a model fails: by the file's own columns, and by what any prompt has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from autotune.errors import InputError
from autotune.prompts.edition import open_sheet
from autotune.prompts.identifiers import text_ids
from autotune.prompts.layout import Layout
from autotune.storage.run import Run
from autotune.storage.tables import pack
from autotune.types import Prompt

MIN_PROMPTS = 5  # of a kind that is shown
MAX_KINDS = 10  # that are shown of one breakdown


class Kind(NamedTuple):
    name: str
    n: int
    n_wrong: int


def breakdowns(run: Run, prompts: Sequence[Prompt], is_wrong: Sequence[bool]) -> dict[str, list[Kind]]:
    """Those whose kinds cover most of the prompts. In each, the kinds that fail most often come first."""
    texts = pl.Series([pack(prompt.input)[0] for prompt in prompts])
    labellings = {
        **dict(_from_file(run, texts)),
        "gold answer": [prompt.answer for prompt in prompts],
        "length": _lengths(texts),
    }
    found = {}
    for title, labels in labellings.items():
        verdicts = defaultdict(list)
        for label, wrong in zip(labels, is_wrong, strict=True):
            verdicts[label].append(wrong)
        kinds = [
            Kind(label, len(own), sum(own)) for label, own in verdicts.items() if label and len(own) >= MIN_PROMPTS
        ]
        if len(kinds) > 1 and 2 * sum(kind.n for kind in kinds) > len(prompts):
            found[title] = sorted(kinds, key=lambda kind: (-kind.n_wrong / kind.n, kind.name))[:MAX_KINDS]
    return found


def _lengths(texts: pl.Series) -> list[str | None]:
    lengths = texts.str.len_chars().to_numpy()
    ends = np.unique(np.quantile(lengths, [0.25, 0.5, 0.75, 1], method="lower"))
    starts = [lengths.min(), *(ends[:-1] + 1)]
    return [f"{starts[i]:,} to {ends[i]:,} characters" for i in np.searchsorted(ends, lengths)]


def _from_file(run: Run, texts: pl.Series) -> Iterator[tuple[str, list[str | None]]]:
    """A run stores no column that it does not use, so these are there only while its file is."""
    files = run.config.prompts
    names = [*Layout.recorded(run.history.edition.layout).unused, *filter(None, [files.group])] if files else []
    with suppress(InputError):
        if names:
            sheet, wanted = open_sheet(run.config, run.history.first_config, run.editions[-1]), text_ids(texts)
            parts = [
                pl.DataFrame([page.text(name).alias(str(i)) for i, name in enumerate(names)])
                .with_columns(id=text_ids(sheet.questions(page)["prompt"]))
                .filter(pl.col("id").is_in(wanted.implode()))
                for page in sheet.cells.pages
            ]
            rows = wanted.to_frame("id").join(pl.concat(parts).unique("id"), on="id", how="left", maintain_order="left")
            yield from ((name, rows[str(i)].to_list()) for i, name in enumerate(names))
