"""A run's prompts as they are today."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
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
from autotune.prompts.bad_rows import SetAside
from autotune.prompts.distinct import distinct, read_prompts
from autotune.prompts.identifiers import digest_of, row_ids
from autotune.prompts.layout import Layout
from autotune.prompts.owned import read_owned
from autotune.prompts.same_questions import asking_any, questions
from autotune.prompts.sheet import Sheet
from autotune.prompts.spill import PromptTable, Texts
from autotune.prompts.unlabelled import read_unlabelled, sides_of_learned, sides_of_learned_questions, usable_in_order
from autotune.storage import tables
from autotune.storage.journal import Step
from autotune.storage.run import Run

SIDES = ("pool", "validation", "certificate")


class NewEdition(NamedTuple):
    edition: Edition
    sets: Mapping[str, PromptTable] = {}  # by side; a built-in problem has none
    others: Mapping[str, pl.DataFrame] = {}  # `owned` and `sides`


def open_sheet(config: Config, began_with: Config, last: Step | None, set_aside: SetAside | None = None) -> Sheet:
    """The run's own file, to be read as the run has read it so far."""
    assert config.prompts
    # A row's id covers its trace, so a run goes on reading that when its teacher has been replaced.
    recorded = began_with.teacher if isinstance(began_with.teacher, RecordedTeacher) else None
    before = last.record if last and isinstance(last.record, Edition) else None
    if set_aside and before:  # a firing that stored them may have failed afterwards
        set_aside.n_before = max(set_aside.n_before, before.n_set_aside)
    return Sheet(
        config.prompts.path,
        config.prompts,
        config.verifier,
        like=Layout.recorded(before.layout) if before else None,
        is_the_runs_own=True,
        with_traces=recorded is not None,
        trace=recorded.trace if recorded else None,
        set_aside=set_aside if last else None,  # with nothing to go by, a bad row may be a misread file
    )


def read_edition(components: Components, run: Run, sheet: Sheet | None = None) -> NewEdition | None:
    """The run's next edition; None if nothing has changed. Bad input is refused here, before any work."""
    last = run.editions[-1] if run.editions else None
    before = last.record if last else None
    assert before is None or isinstance(before, Edition)
    number = before.number + 1 if before else 0
    if components.config.problem:
        return _drawn(components, number, before)
    return _from_files(components, sheet or open_sheet(components.config, components.began_with, last), run, before)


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
    return NewEdition(Edition(number, digest, f"{digest} {sizes}", sum(sizes), *sizes))


def _from_files(components: Components, sheet: Sheet, run: Run, before: Edition | None) -> NewEdition | None:
    config, last = components.config, run.editions[-1] if before else None
    assert config.prompts
    ignores_spelling = before.ignores_spelling if before else True
    texts = Texts()
    in_file, in_holdout = _read_files(components, sheet, texts, last, ignores_spelling)
    read = pl.concat([in_file, in_holdout])
    logs = read_unlabelled(components, sheet, texts, ignores_spelling) if config.prompts.unlabelled else read.clear()
    if sheet.set_aside and before:
        n_new_rows = len(read) - before.n_prompts + max(0, len(logs) - before.n_unlabelled)
        sheet.set_aside.require_few(n_new_rows + sheet.set_aside.n_new)
        sheet.set_aside.require_whole(len(read), before.n_prompts)
    to_split = in_file.filter(~pl.col("unit").is_in(in_holdout["unit"].implode()))

    thresholds = before.thresholds if before else split.first_thresholds(to_split, config)
    enlarged_from = before.enlarged_from if before else 1.0
    by_hash = to_split.with_columns(side=split.sides_of(to_split["unit"], thresholds, enlarged_from))
    assigned = pl.concat([by_hash, in_holdout.with_columns(side=pl.lit("certificate"))])
    asked = cache(partial(questions, read, texts, ignores_spelling))
    earlier_sides = sides_so_far(run, ignores_spelling)
    if before and (before.n_owned or run.history.total("n_unverified")):
        learned = sides_of_learned_questions(run.trace_set, asked(), ignores_spelling)
        earlier_sides = pl.concat([earlier_sides, learned.join(earlier_sides, on="canonical_id", how="anti")])
    rows = split.keeping_sides(assigned, earlier_sides)
    n_unscorable = _count_unscorable(assigned, rows, config.epsilon)

    sides = pl.concat([earlier_sides, rows.select("canonical_id", "side")]).unique("canonical_id")
    pool = PromptTable(rows.filter(side="pool"), texts)
    owned, n_unusable = read_owned(components, sheet.layout, pool, sides, asked, ignores_spelling)
    sides = pl.concat([sides, owned.select("canonical_id", side=pl.lit("pool"))]).unique("canonical_id")
    known = last.table("pool", "id")["id"] if last else None
    sets = _ordered_sets(rows, config, known)
    taken = pl.concat(part["canonical_id"] for part in (rows, owned, sides.filter(pl.col("side") != "pool")))
    if len(logs):
        labelled = asked().filter(pl.col("canonical_id").is_in(taken.implode()))
        taken = pl.concat([taken, asking_any(labelled, texts.restored(logs), ignores_spelling)])
    unlabelled = usable_in_order(logs, taken, thresholds, config.seed, known)
    n_unreserved = split.n_unreserved(sets["pool"])
    sets["pool"] = pl.concat([sets["pool"], unlabelled], how="diagonal")
    fingerprint = fingerprint_of(sets, owned)
    if before and before.n_unscorable == n_unscorable:
        as_format_1 = sets | {"validation": rows.filter(side="validation")}  # which stored every prompt of a group
        if before.fingerprint in (fingerprint, fingerprint_of(as_format_1, owned)):
            return None
    edition = Edition(
        number=before.number + 1 if before else 0,
        digest=digest_of(read["text_id"], read["answer_id"]),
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
        n_unlabelled=len(unlabelled),
        n_unreserved=n_unreserved,
        layout=sheet.layout.as_json(),
        n_set_aside=len(sheet.set_aside.faults) if sheet.set_aside else 0,
    )
    others = {"owned": owned.select(*tables.SCHEMAS["owned"]), "sides": sides.sort("canonical_id")}
    return NewEdition(edition, {side: PromptTable(index, texts) for side, index in sets.items()}, others)


def sides_so_far(run: Run, ignores_spelling: bool) -> pl.DataFrame:
    sides = [step.table("sides") for step in run.editions[-1:]]
    if run.history.total("n_unverified"):
        sides.append(sides_of_learned(run.trace_set, ignores_spelling))
    return tables.concat("sides", sides).unique()


def _read_files(
    components: Components, sheet: Sheet, texts: Texts, last: Step | None, ignores_spelling: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The distinct prompts of `path` and of `holdout`, each with its unit."""
    files, verifier = components.config.prompts, components.verifier
    assert files

    def before() -> pl.Series:
        return pl.concat(last.table(side, "id") for side in SIDES)["id"] if last else pl.Series(dtype=pl.UInt64)

    rows = read_prompts(sheet, verifier, texts, ignores_spelling, before).with_columns(held=False)
    if components.config.source.needs_recorded_trace and not rows["has_trace"].any():
        found = (
            f"has no trace in {sheet.layout.trace}" if sheet.layout.trace else "has no column that looks like the trace"
        )
        sheet.columns.refuse("trace", f'{found}, which the recorded teacher needs (kind = "answers" needs none)')
    if files.holdout:
        holdout = replace(
            sheet, path=files.holdout, like=sheet.layout, with_traces=False, trace=None, usual_part="test"
        )
        rows = pl.concat(
            [rows, read_prompts(holdout, verifier, texts, ignores_spelling, before).with_columns(held=True)]
        )
    rows = split.with_units(rows)
    if ignores_spelling:
        split.refuse_joined_groups(rows, texts)
    return distinct(rows.filter(held=False)), distinct(rows.filter(held=True))


def _count_unscorable(assigned: pl.DataFrame, kept: pl.DataFrame, epsilon: float) -> int:
    n_due, n_kept = (rows.filter(side="certificate")["unit"].n_unique() for rows in (assigned, kept))
    if n_due - n_kept > epsilon * n_due:
        raise InputError(
            f"{n_due - n_kept:,} of the {n_due:,} prompts or groups that now belong to the certificate were on another "
            "side of this run's split, as happens when groups are renamed, rows move to the holdout, or unlabelled "
            "prompts that the run has learned gain gold. Epsilon cannot be certified without them. Undo that, or start "
            "a run with a new name (--set name=NEW), which reuses the replies that this teacher has written."
        )
    return n_due - n_kept


def _ordered_sets(rows: pl.DataFrame, config: Config, known: pl.Series | None) -> dict[str, pl.DataFrame]:
    """Each side in the order in which it is used."""
    files = config.prompts
    assert files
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
