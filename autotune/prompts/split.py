"""The three-way split. A prompt's side follows from its content, and no prompt that was used ever changes sides."""

import numpy as np
import polars as pl

from autotune import draws
from autotune.config import Config
from autotune.errors import InputError
from autotune.method.certificate import HELD_OUT_SHARE, RESERVE_SHARE, held_out_sizes
from autotune.prompts.identifiers import hashes
from autotune.prompts.spill import Texts
from autotune.types import Floats

_SALT = draws.key("split")  # the same for every run, so that runs on one file hold out the same prompts


def with_units(rows: pl.DataFrame) -> pl.DataFrame:
    """A unit stays on one side. It is a prompt or a group; groups that share a prompt are one unit."""
    if rows["group"].is_null().all():
        return rows.with_columns(unit=pl.col("canonical_id"))
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups = hashes("group\x1f" + rows["group"].fill_null("")).zip_with(
        rows["group"].is_not_null(), rows["canonical_id"]
    )
    nodes, ends = np.unique(np.concatenate([rows["canonical_id"].to_numpy(), groups.to_numpy()]), return_inverse=True)
    edges = coo_array((np.ones(len(rows), bool), ends.reshape(2, -1)), shape=(len(nodes),) * 2)
    component = connected_components(edges, directed=False)[1][ends[: len(rows)]]
    rows = rows.with_columns(unit=groups, component=component)
    return rows.with_columns(pl.col("unit").sort_by(pl.col("group").is_null(), "unit").first().over("component")).drop(
        "component"
    )


def refuse_joined_groups(rows: pl.DataFrame, texts: Texts) -> None:
    """One prompt that many groups share would make them a single one, whose failures the bound would hardly see."""
    grouped = rows.drop_nulls("group")
    sizes = grouped.group_by("unit").agg(n=pl.col("group").n_unique()).sort("n", "unit")
    if len(sizes) and (n_joined := sizes["n"][-1]) > max(20, grouped["group"].n_unique() / 20):
        joined = grouped.filter(unit=sizes["unit"][-1])
        [shared] = texts.whole(joined.sort(pl.col("group").n_unique().over("canonical_id"), "text_id")[-1])["prompt"]
        raise InputError(
            f"{n_joined:,} groups are joined by prompts that they share, such as {shared!r:.80}, and would count as "
            "one. Remove the shared prompts, or choose another prompts.group."
        )


def split_draws(units: pl.Series) -> Floats:
    """A number in (0, 1] for each unit, from its hash. It decides the unit's side."""
    return draws.uniform(draws.mix(units.to_numpy(), _SALT))


def first_thresholds(rows: pl.DataFrame, config: Config) -> tuple[float, ...]:
    """Units whose draw is up to the first go to the certificate, and up to the second to validation."""
    assert config.prompts
    n_validation, n_certificate = held_out_sizes(config)
    unit_draws, most_rows = np.sort(split_draws(rows["unit"])), max(1, int(HELD_OUT_SHARE * len(rows)))

    def at(ordered: Floats, count: int) -> float:
        return float(ordered[min(count, len(ordered)) - 1]) if len(ordered) else 1.0

    def threshold(unit_draws: Floats, n_units: int, is_given: bool) -> float:
        """A held-out side uses one prompt a unit, so its size counts units and its cap counts rows."""
        return min(at(np.unique(unit_draws), n_units), 1.0 if is_given else at(unit_draws, most_rows))

    first = 0.0 if config.prompts.holdout else threshold(unit_draws, n_certificate, bool(config.split.certificate))
    return first, threshold(unit_draws[unit_draws > first], n_validation, bool(config.split.validation))


def sides_of(units: pl.Series, thresholds: tuple[float, ...], enlarged_from: float) -> pl.Series:
    names = pl.Series(["certificate", "validation", "pool", "certificate"])
    return names.gather(np.searchsorted([*thresholds, enlarged_from], split_draws(units)))


def keeping_sides(rows: pl.DataFrame, earlier: pl.DataFrame) -> pl.DataFrame:
    """Leave out each unit in which a prompt would change sides, as when a new row joins two groups."""
    before = rows.select("unit", "side", "canonical_id").join(earlier, on="canonical_id", suffix="_before")
    return rows.filter(~pl.col("unit").is_in(before.filter(pl.col("side") != pl.col("side_before"))["unit"].implode()))


def one_a_unit(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    """A held-out side as it is scored. Prompts of one unit are not independent, so one of them is drawn."""
    return in_order(rows, draws.key(side)).filter(pl.col("unit").is_first_distinct())


def reserve_last(pool: pl.DataFrame) -> pl.DataFrame:
    """Units with the highest draws are screened last of all, so that the certificate side can be enlarged with them."""
    return pool[np.argsort(np.maximum(split_draws(pool["unit"]), 1 - RESERVE_SHARE), kind="stable")]


def n_unreserved(pool: pl.DataFrame) -> int:
    """The rows that `reserve_last` puts ahead of the reserve."""
    return int((split_draws(pool["unit"]) <= 1 - RESERVE_SHARE).sum())


def in_order(rows: pl.DataFrame, key: int, known: pl.Series | None = None) -> pl.DataFrame:
    """Shuffled by a keyed draw, with the rows that are not `known` first."""
    rows = rows[np.argsort(draws.mix(rows["text_id"].to_numpy(), key), kind="stable")]
    return rows if known is None else rows.sort(pl.col("id").is_in(known.implode()), maintain_order=True)
