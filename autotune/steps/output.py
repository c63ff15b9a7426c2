"""What a step adds to a run's journal."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import polars as pl

from autotune.method.records import Record
from autotune.storage.deltas import LargeTable


class StepOutput(NamedTuple):
    record: Record
    tables: Mapping[str, pl.DataFrame] = {}
    draft: Path | None = None  # a folder from `Journal.draft` that holds the step's other files
    large_tables: Mapping[str, LargeTable] = {}
