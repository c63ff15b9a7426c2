"""A run's prompts as they are today."""

import math
from typing import NamedTuple

import polars as pl

from autotune import draws
from autotune.certificate import held_out_sizes
from autotune.errors import InputError
from autotune.history import Edition
from autotune.parts import Parts
from autotune.sources.local import completed
from autotune.storage import tables
from autotune.storage.journal import Step
from autotune.storage.prompts import split
from autotune.storage.prompts.distinct import digest_of, distinct, hashes, identify, read_prompts, slots
from autotune.storage.prompts.sheet import Sheet
from autotune.verifiers.extract import extract
from autotune.verifiers.grader import Grader


class Reading(NamedTuple):
    edition: Edition
    tables: dict[str, pl.DataFrame]


def read_edition(parts: Parts, last: Step | None) -> Reading | None:
    """The edition that follows `last`; None if nothing has changed. Bad input is refused here, before any work."""
    before = last.record if last else None
    assert before is None or isinstance(before, Edition)
    number = before.number + 1 if before else 0
    reading = _drawn(parts, number) if parts.config.problem else _from_files(parts, number, last, before)
    return None if before and reading.edition.fingerprint == before.fingerprint else reading


def _drawn(parts: Parts, number: int) -> Reading:
    config = parts.config
    assert config.problem
    sizes = (config.problem.prompts or math.ceil(parts.curriculum.pool_size()), *held_out_sizes(config))
    digest = f"{draws.key(config.problem.model_dump_json(), config.seed):016x}"
    return Reading(Edition(number, digest, f"{digest} {sizes}", sum(sizes), *sizes), {})


def _from_files(parts: Parts, number: int, last: Step | None, before: Edition | None) -> Reading:
    config, files = parts.config, parts.config.prompts
    assert files
    recorded = config.teacher is not None and config.teacher.kind == "recorded"
    rows = read_prompts(files.path, config, parts.verifier, recorded).with_columns(held=False)
    if files.holdout:
        rows = pl.concat([rows, read_prompts(files.holdout, config, parts.verifier, False).with_columns(held=True)])
    rows = split.with_units(rows)
    held, rows = distinct(rows.filter("held")), distinct(rows.filter(~pl.col("held")))
    read = pl.concat([rows, held])
    digest, n_prompts = digest_of(read["slot"], hashes(read["answer"].fill_null(""))), read["slot"].n_unique()

    rows = rows.filter(~pl.col("unit").is_in(held["unit"].implode()))
    thresholds = before.thresholds if before else split.first_thresholds(rows, config)
    rows = pl.concat([split.with_sides(rows, thresholds), held.with_columns(side=pl.lit("certificate"))])
    sides = last.table("sides") if last else tables.concat("sides", [])
    rows = split.keeping_sides(rows, sides)
    sides = pl.concat([sides, rows.select("slot", "side")]).unique("slot").sort("slot")

    pool, validation, certificate = (
        rows.filter(pl.col("side") == side) for side in ("pool", "validation", "certificate")
    )
    owned, n_unusable = _owned(parts, pool, sides)
    sides = pl.concat([sides, owned.select("slot", side=pl.lit("pool"))]).unique("slot").sort("slot")
    certificate = split.in_order(certificate, draws.key("certificate")).filter(pl.col("unit").is_first_distinct())
    sets = {
        "pool": split.in_order(pool, draws.key(config.seed, "pool"), last.table("pool", "id")["id"] if last else None),
        "validation": split.in_order(validation, draws.key("validation")),
        "certificate": certificate[: config.split.certificate if files.holdout else None],
    }
    if empty := [side for side, prompts in sets.items() if prompts.is_empty()]:
        raise InputError(
            f"{files.path} has too few distinct prompts{' or groups' * bool(files.group)} to split three ways: "
            f"none is left for the {empty[0]}. Add prompts, or lower the sizes under [split]."
        )
    fingerprint = fingerprint_of(sets, owned)
    n_left_out = len(read) - len(rows) + n_unusable
    sizes = (len(pool), len(validation), len(sets["certificate"]), len(owned))
    edition = Edition(number, digest, fingerprint, n_prompts, *sizes, n_left_out, thresholds)
    stored = {name: part.select(*tables.SCHEMAS[name]) for name, part in (sets | {"owned": owned}).items()}
    return Reading(edition, stored | {"sides": sides})


def fingerprint_of(sets: dict[str, pl.DataFrame], owned: pl.DataFrame) -> str:
    return "".join(digest_of(part["id"], part["unit"])[:16] for part in sets.values()) + digest_of(identify(owned))[:16]


def _owned(parts: Parts, pool: pl.DataFrame, sides: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """The user's own traces that pass the verifier and are not held out, and how many others there were."""
    files = parts.config.prompts
    assert files
    if not files.owned:
        return pool.clear(), 0
    sheet = Sheet(files.owned)
    rows = sheet.prompts.drop("reply").hstack(sheet.answers(required=False, with_traces=True))
    sheet.refuse(
        rows["trace"].is_null(), "an owned row needs a trace: a `reasoning` column, or an assistant's last turn."
    )
    rows = rows.with_columns(
        slot=slots(rows["prompt"]), extra=sheet.extras(sheet.column("prompt"), sheet.column("answer"))
    )
    matched = rows.select("slot", "trace").join(pool.drop("trace"), on="slot")  # judged by the pool's gold answer
    outside = rows.filter(
        ~pl.col("slot").is_in(pl.concat([pool["slot"], sides.filter(pl.col("side") != "pool")["slot"]]).implode())
    )
    # A prompt that the file lacks has no group, so it could belong to one that is held out.
    outside = outside.with_columns(id=pl.col("slot"), unit=pl.col("slot"))[: 0 if files.group else None]
    columns = [*tables.SCHEMAS["owned"], "slot"]
    owned = pl.concat([matched.select(columns), outside.select(columns)]).unique(["id", "trace"]).sort("id", "trace")
    owned = owned.with_columns(trace=pl.Series(map(completed, owned["trace"], owned["answer"]), dtype=pl.String))
    verdicts = Grader(parts.verifier)(tables.prompts_of(owned), [extract(trace) for trace in owned["trace"]])
    owned = owned.filter(pl.Series([verdict == "correct" for verdict in verdicts], dtype=pl.Boolean))
    return owned, len(rows) - len(owned)
