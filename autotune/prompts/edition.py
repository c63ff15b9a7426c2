"""A run's prompts as they are today."""

import math
from typing import NamedTuple

import polars as pl

from autotune import draws
from autotune.components import Components
from autotune.config import Config
from autotune.config.sources import RecordedTeacher
from autotune.errors import InputError
from autotune.method.certificate import held_out_sizes
from autotune.method.records import Edition
from autotune.prompts import split
from autotune.prompts.distinct import canonical_ids, digest_of, distinct, hashes, read_prompts, row_ids, text_ids
from autotune.prompts.sheet import Sheet
from autotune.sources.local import completed
from autotune.storage import tables
from autotune.storage.journal import Step
from autotune.verifiers.extract import extract
from autotune.verifiers.grader import Grader


class NewEdition(NamedTuple):
    edition: Edition
    tables: dict[str, pl.DataFrame]


def read_edition(components: Components, last: Step | None) -> NewEdition | None:
    """The edition that follows `last`; None if nothing has changed. Bad input is refused here, before any work."""
    before = last.record if last else None
    assert before is None or isinstance(before, Edition)
    number = before.number + 1 if before else 0
    if components.config.problem:
        return _drawn(components, number, before)
    return _from_files(components, number, last, before)


def _drawn(components: Components, number: int, before: Edition | None) -> NewEdition | None:
    config = components.config
    assert config.problem
    n_pool = config.problem.prompts or math.ceil(components.curriculum.pool_size())
    sizes = (n_pool, *held_out_sizes(config))
    if before:  # a looser epsilon takes no prompts away
        sizes = (max(n_pool, before.n_pool), max(sizes[1], before.n_validation), max(sizes[2], before.n_certificate))
        if sizes == (before.n_pool, before.n_validation, before.n_certificate):
            return None
    digest = f"{draws.key(config.problem.model_dump_json(), config.seed):016x}"
    return NewEdition(Edition(number, digest, f"{digest} {sizes}", sum(sizes), *sizes), {})


def _from_files(components: Components, number: int, last: Step | None, before: Edition | None) -> NewEdition | None:
    config = components.config
    ignores_spelling = before.ignores_spelling if before else True
    in_file, in_holdout = _read_files(components, ignores_spelling)
    read = pl.concat([in_file, in_holdout])
    to_split = in_file.filter(~pl.col("unit").is_in(in_holdout["unit"].implode()))

    thresholds = before.thresholds if before else split.first_thresholds(to_split, config)
    enlarged_from = before.enlarged_from if before else 1.0
    by_hash = to_split.with_columns(side=split.sides_of(to_split["unit"], thresholds, enlarged_from))
    assigned = pl.concat([by_hash, in_holdout.with_columns(side=pl.lit("certificate"))])
    earlier_sides = last.table("sides") if last else tables.concat("sides", [])
    rows = split.keeping_sides(assigned, earlier_sides)
    n_unscorable = _count_unscorable(assigned, rows, config.epsilon)

    sides = pl.concat([earlier_sides, rows.select("canonical_id", "side")]).unique("canonical_id")
    owned, n_unusable = _owned(components, rows.filter(side="pool"), sides, ignores_spelling)
    sides = pl.concat([sides, owned.select("canonical_id", side=pl.lit("pool"))]).unique("canonical_id")
    sets = _ordered_sets(rows, config, last)
    fingerprint = fingerprint_of(sets, owned)
    if before and before.n_unscorable == n_unscorable:
        as_format_1 = sets | {"validation": rows.filter(side="validation")}  # which stored every prompt of a group
        if before.fingerprint in (fingerprint, fingerprint_of(as_format_1, owned)):
            return None
    edition = Edition(
        number=number,
        digest=digest_of(read["text_id"], hashes(read["answer"].fill_null(""))),
        fingerprint=fingerprint,
        n_prompts=read["text_id"].n_unique(),
        n_pool=len(sets["pool"]),
        n_validation=len(sets["validation"]),
        n_certificate=len(sets["certificate"]),
        n_owned=len(owned),
        n_left_out=len(read) - len(rows) + n_unusable,
        thresholds=thresholds,
        enlarged_from=enlarged_from,
        ignores_spelling=ignores_spelling,
        n_unscorable=n_unscorable,
    )
    stored = {name: part.select(*tables.SCHEMAS[name]) for name, part in (sets | {"owned": owned}).items()}
    return NewEdition(edition, stored | {"sides": sides.sort("canonical_id")})


def _read_files(components: Components, ignores_spelling: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The distinct prompts of `path` and of `holdout`, each with its unit."""
    config, files, first_teacher = components.config, components.config.prompts, components.began_with.teacher
    assert files
    # A row's id covers its trace, so a run goes on reading that when its teacher has been replaced.
    recorded = first_teacher if isinstance(first_teacher, RecordedTeacher) else None
    rows = read_prompts(files.path, config, components.verifier, recorded).with_columns(held=False)
    if files.holdout:
        rows = pl.concat([rows, read_prompts(files.holdout, config, components.verifier, None).with_columns(held=True)])
    rows = split.with_units(rows.with_columns(canonical_id=canonical_ids(rows["prompt"], ignores_spelling)))
    if ignores_spelling:
        split.refuse_joined_groups(rows)
    return distinct(rows.filter(held=False)), distinct(rows.filter(held=True))


def _count_unscorable(assigned: pl.DataFrame, kept: pl.DataFrame, epsilon: float) -> int:
    n_due, n_kept = (rows.filter(side="certificate")["unit"].n_unique() for rows in (assigned, kept))
    if n_due - n_kept > epsilon * n_due:
        raise InputError(
            f"{n_due - n_kept:,} of the {n_due:,} prompts or groups that now belong to the certificate were on another "
            "side of this run's split, as happens when groups are renamed or rows move to the holdout. Epsilon cannot "
            "be certified without them. Undo that, or start a run with a new name (--set name=NEW)."
        )
    return n_due - n_kept


def _ordered_sets(rows: pl.DataFrame, config: Config, last: Step | None) -> dict[str, pl.DataFrame]:
    """Each side in the order in which it is used."""
    files = config.prompts
    assert files
    known = last.table("pool", "id")["id"] if last else None
    certificate = split.one_a_unit(rows.filter(side="certificate"), "certificate")
    sets = {
        "pool": split.reserve_last(split.in_order(rows.filter(side="pool"), draws.key(config.seed, "pool"), known)),
        "validation": split.one_a_unit(rows.filter(side="validation"), "validation"),
        "certificate": certificate[: config.split.certificate] if files.holdout else certificate,
    }
    if empty := [side for side, prompts in sets.items() if prompts.is_empty()]:
        raise InputError(
            f"{files.path} has too few distinct prompts{' or groups' if files.group else ''} to split three ways: "
            f"none is left for the {empty[0]}. Add prompts, or lower the sizes under [split]."
        )
    return sets


def fingerprint_of(sets: dict[str, pl.DataFrame], owned: pl.DataFrame) -> str:
    return "".join(digest_of(part["id"], part["unit"])[:16] for part in sets.values()) + digest_of(row_ids(owned))[:16]


def _owned(
    components: Components, pool: pl.DataFrame, sides: pl.DataFrame, ignores_spelling: bool
) -> tuple[pl.DataFrame, int]:
    """The user's own traces that pass the verifier and are not held out, and how many others there were."""
    files = components.config.prompts
    assert files
    if not files.owned:
        return pool.clear(), 0
    sheet = Sheet(files.owned)
    rows = sheet.prompts.drop("reply").hstack(sheet.answers(required=False, with_traces=True))
    sheet.refuse(
        rows["trace"].is_null(), "an owned row needs a trace: a `reasoning` column, or an assistant's last turn."
    )
    rows = rows.with_columns(
        text_id=text_ids(rows["prompt"]),
        canonical_id=canonical_ids(rows["prompt"], ignores_spelling),
        extra=sheet.extras(sheet.column("prompt"), sheet.column("answer")),
    )
    matched = rows.select("text_id", "trace").join(pool.drop("trace"), on="text_id")  # judged by the pool's gold answer
    held_out = sides.filter(pl.col("side") != "pool")["canonical_id"]
    outside = rows.filter(
        ~pl.col("text_id").is_in(pool["text_id"].implode()), ~pl.col("canonical_id").is_in(held_out.implode())
    )
    # A prompt that the file lacks has no group, so it could belong to one that is held out.
    outside = (outside.clear() if files.group else outside).with_columns(id="text_id", unit="canonical_id")
    columns = [*tables.SCHEMAS["owned"], "text_id", "canonical_id"]
    owned = pl.concat([matched.select(columns), outside.select(columns)]).unique(["id", "trace"]).sort("id", "trace")
    owned = owned.with_columns(trace=pl.Series(map(completed, owned["trace"], owned["answer"]), dtype=pl.String))
    verdicts = Grader(components.verifier)(tables.prompts_of(owned), [extract(trace) for trace in owned["trace"]])
    owned = owned.filter(pl.Series([verdict == "correct" for verdict in verdicts], dtype=pl.Boolean))
    return owned, len(rows) - len(owned)
