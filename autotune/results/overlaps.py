"""Runs that have looked at some of the same prompts. Picking the best of them weakens its bound."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl


def overlapping_runs(paths: Sequence[Path]) -> dict[str, list[str]]:
    """For each run that has any, by name. Runs on one file have the very same tables, each of which is read once."""
    runs_of, units = defaultdict(set), dict[bytes, np.ndarray]()
    for path in paths:
        for file in path.glob("steps/*-look/look*.parquet"):
            with suppress(OSError, pl.exceptions.PolarsError):  # a run's damage is for its own audit
                if not file.name.endswith("order.parquet"):  # the rows that a look keeps are in an earlier one
                    key = hashlib.sha256(content := file.read_bytes()).digest()
                    if key not in units:
                        units[key] = pl.read_parquet(content, columns=["unit"])["unit"].to_numpy()
                    runs_of[key].add(path.name)
    if not (keys := list(units)):
        return {}
    owners = np.repeat(np.arange(len(keys)), [len(own) for own in units.values()])
    looked = pl.DataFrame({"unit": np.concatenate(list(units.values())), "table": owners})
    shared = looked.filter(pl.col("unit").is_duplicated()).group_by("unit").agg("table")["table"].unique().to_list()
    others = defaultdict[str, set[str]](set)
    for group in (*shared, *([i] for i, key in enumerate(keys) if len(units[key]))):
        names = set().union(*(runs_of[keys[i]] for i in group))
        for name in names:
            others[name] |= names
    return {name: sorted(names - {name}) for name, names in others.items()}
