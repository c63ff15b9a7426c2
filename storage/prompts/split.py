"""The three-way split. A prompt's side follows from its content, and never changes."""

import numpy as np
import polars as pl

from autotune import draws
from autotune.certificate import held_out_sizes
from autotune.config import Config
from autotune.storage.prompts.distinct import hashes
from autotune.types import Floats

_SALT = draws.key("split")  # the same for every run, so that runs on one file hold out the same prompts


def with_units(rows: pl.DataFrame) -> pl.DataFrame:
    """A unit stays on one side. It is a prompt or a group; groups that share a prompt are one unit."""
    if rows["group"].is_null().all():
        return rows
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups = hashes("group\x1f" + rows["group"].fill_null("")).zip_with(rows["group"].is_not_null(), rows["slot"])
    nodes, ends = np.unique(np.concatenate([rows["slot"].to_numpy(), groups.to_numpy()]), return_inverse=True)
    edges = coo_array((np.ones(len(rows), bool), ends.reshape(2, -1)), shape=(len(nodes),) * 2)
    component = connected_components(edges, directed=False)[1][ends[: len(rows)]]
    rows = rows.with_columns(unit=groups, component=component)
    return rows.with_columns(pl.col("unit").sort_by(pl.col("group").is_null(), "unit").first().over("component")).drop(
        "component"
    )


def lot(units: pl.Series) -> Floats:
    return draws.uniform(draws.mix(units.to_numpy(), _SALT))


def first_thresholds(rows: pl.DataFrame, config: Config) -> tuple[float, ...]:
    """Lots up to the first go to the certificate, and up to the second to validation."""
    assert config.prompts
    n_validation, n_certificate = held_out_sizes(config)
    lots, fifth = np.sort(lot(rows["unit"])), max(1, len(rows) // 5)

    def at(ordered: Floats, count: int) -> float:
        return float(ordered[min(count, len(ordered)) - 1]) if len(ordered) else 1.0

    first = 0.0
    if not config.prompts.holdout:  # the bound takes one prompt a unit, so count units
        first = min(at(np.unique(lots), n_certificate), 1.0 if config.split.certificate else at(lots, fifth))
    return first, at(lots[lots > first], n_validation if config.split.validation else min(n_validation, fifth))


def with_sides(rows: pl.DataFrame, thresholds: tuple[float, ...]) -> pl.DataFrame:
    sides = pl.Series(["certificate", "validation", "pool"]).gather(np.searchsorted(thresholds, lot(rows["unit"])))
    return rows.with_columns(side=sides)


def keeping_sides(rows: pl.DataFrame, earlier: pl.DataFrame) -> pl.DataFrame:
    """Leave out each unit in which a prompt would change sides, as when a new row joins two groups."""
    before = rows.select("slot", "unit", "side").join(earlier, on="slot", suffix="_before")
    return rows.filter(~pl.col("unit").is_in(before.filter(pl.col("side") != pl.col("side_before"))["unit"].implode()))


def in_order(rows: pl.DataFrame, key: int, known: pl.Series | None = None) -> pl.DataFrame:
    """Shuffled by a keyed draw, with the rows that are not `known` first."""
    rows = rows[np.argsort(draws.mix(rows["slot"].to_numpy(), key), kind="stable")]
    return rows if known is None else rows.sort(pl.col("id").is_in(known.implode()), maintain_order=True)
