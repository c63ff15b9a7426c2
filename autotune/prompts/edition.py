"""A run's prompts as they are today."""

import math
from typing import NamedTuple

import polars as pl

from autotune import draws
from autotune.components import Components
from autotune.config.sources import RecordedTeacher
from autotune.errors import InputError
from autotune.method.certificate import held_out_sizes
from autotune.method.records import Edition
from autotune.prompts import split
from autotune.prompts.distinct import digest_of, distinct, hashes, identify, problem_ids, read_prompts, text_ids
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
    return (
        _drawn(components, number, before)
        if components.config.problem
        else _from_files(components, number, last, before)
    )


def _drawn(components: Components, number: int, before: Edition | None) -> NewEdition | None:
    config = components.config
    assert config.problem
    sizes = (config.problem.prompts or math.ceil(components.curriculum.pool_size()), *held_out_sizes(config))
    if before:  # a looser epsilon takes no prompts away
        earlier = (before.n_pool, before.n_validation, before.n_certificate)
        if (sizes := tuple(map(max, sizes, earlier))) == earlier:  # type: ignore[assignment]
            return None
    digest = f"{draws.key(config.problem.model_dump_json(), config.seed):016x}"
    return NewEdition(Edition(number, digest, f"{digest} {sizes}", sum(sizes), *sizes), {})


def _from_files(components: Components, number: int, last: Step | None, before: Edition | None) -> NewEdition | None:
    config, files = components.config, components.config.prompts
    assert files
    ignores_spelling = before.ignores_spelling if before else True
    # A row's id covers its trace, so a run goes on reading that when its teacher has been replaced.
    recorded = components.began_with.teacher if isinstance(components.began_with.teacher, RecordedTeacher) else None
    rows = read_prompts(files.path, config, components.verifier, recorded).with_columns(held=False)
    if files.holdout:
        rows = pl.concat([rows, read_prompts(files.holdout, config, components.verifier, None).with_columns(held=True)])
    rows = split.with_units(rows.with_columns(problem=problem_ids(rows["prompt"], ignores_spelling)))
    if ignores_spelling:
        split.refuse_joined_groups(rows)
    held, rows = distinct(rows.filter("held")), distinct(rows.filter(~pl.col("held")))
    read = pl.concat([rows, held])
    digest, n_prompts = digest_of(read["text_id"], hashes(read["answer"].fill_null(""))), read["text_id"].n_unique()

    rows = rows.filter(~pl.col("unit").is_in(held["unit"].implode()))
    thresholds = before.thresholds if before else split.first_thresholds(rows, config)
    enlarged_from = before.enlarged_from if before else 1.0
    rows = rows.with_columns(side=split.sides_of(rows["unit"], thresholds, enlarged_from))
    sides = last.table("sides") if last else tables.concat("sides", [])
    rows = pl.concat([rows, held.with_columns(side=pl.lit("certificate"))])
    n_due = rows.filter(side="certificate")["unit"].n_unique()
    rows = split.keeping_sides(rows, sides)
    n_unscorable = n_due - rows.filter(side="certificate")["unit"].n_unique()
    if n_unscorable > config.epsilon * n_due:
        raise InputError(
            f"{n_unscorable:,} of the {n_due:,} prompts or groups that now belong to the certificate were on another "
            "side of this run's split, as happens when groups are renamed or rows move to the holdout. Epsilon cannot "
            "be certified without them. Undo that, or start a run with a new name (--set name=NEW)."
        )
    sides = pl.concat([sides, rows.select("problem", "side")]).unique("problem")

    pool, validation, certificate = (rows.filter(side=side) for side in ("pool", "validation", "certificate"))
    owned, n_unusable = _owned(components, pool, sides, ignores_spelling)
    sides = pl.concat([sides, owned.select("problem", side=pl.lit("pool"))]).unique("problem").sort("problem")
    known = last.table("pool", "id")["id"] if last else None
    sets = {
        "pool": split.reserve_last(split.in_order(pool, draws.key(config.seed, "pool"), known)),
        "validation": split.one_a_unit(validation, "validation"),
        "certificate": split.one_a_unit(certificate, "certificate")[
            : config.split.certificate if files.holdout else None
        ],
    }
    if empty := [side for side, prompts in sets.items() if prompts.is_empty()]:
        raise InputError(
            f"{files.path} has too few distinct prompts{' or groups' if files.group else ''} to split three ways: "
            f"none is left for the {empty[0]}. Add prompts, or lower the sizes under [split]."
        )
    fingerprint = fingerprint_of(sets, owned)
    # Format 1 stored every validation prompt of a group.
    is_same = before and before.fingerprint in (fingerprint, fingerprint_of(sets | {"validation": validation}, owned))
    if before and is_same and before.n_unscorable == n_unscorable:
        return None
    edition = Edition(
        number=number,
        digest=digest,
        fingerprint=fingerprint,
        n_prompts=n_prompts,
        n_pool=len(pool),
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
    return NewEdition(edition, stored | {"sides": sides})


def fingerprint_of(sets: dict[str, pl.DataFrame], owned: pl.DataFrame) -> str:
    return "".join(digest_of(part["id"], part["unit"])[:16] for part in sets.values()) + digest_of(identify(owned))[:16]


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
        problem=problem_ids(rows["prompt"], ignores_spelling),
        extra=sheet.extras(sheet.column("prompt"), sheet.column("answer")),
    )
    matched = rows.select("text_id", "trace").join(pool.drop("trace"), on="text_id")  # judged by the pool's gold answer
    held_out = sides.filter(pl.col("side") != "pool")["problem"]
    outside = rows.filter(
        ~pl.col("text_id").is_in(pool["text_id"].implode()), ~pl.col("problem").is_in(held_out.implode())
    )
    # A prompt that the file lacks has no group, so it could belong to one that is held out.
    outside = (outside.clear() if files.group else outside).with_columns(id="text_id", unit="problem")
    columns = [*tables.SCHEMAS["owned"], "text_id", "problem"]
    owned = pl.concat([matched.select(columns), outside.select(columns)]).unique(["id", "trace"]).sort("id", "trace")
    owned = owned.with_columns(trace=pl.Series(map(completed, owned["trace"], owned["answer"]), dtype=pl.String))
    verdicts = Grader(components.verifier)(tables.prompts_of(owned), [extract(trace) for trace in owned["trace"]])
    owned = owned.filter(pl.Series([verdict == "correct" for verdict in verdicts], dtype=pl.Boolean))
    return owned, len(rows) - len(owned)
