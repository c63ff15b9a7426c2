"""The rules that hold whichever version wrote a step: counts, money, the use of held-out prompts, and the bound.

They rest on the run format alone, so nothing here may call a curriculum, a verifier or the certificate's policy.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from autotune.auditing.checks import COSTS, StepCheck, is_same, require
from autotune.auditing.threshold_rules import ThresholdRules, delta_left
from autotune.config import Config
from autotune.method.bounds import upper_bound
from autotune.method.changes import differing_keys
from autotune.method.records import (
    Calibrated,
    Calibration,
    Configured,
    Edition,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Sampled,
    Scored,
    Stop,
    ThresholdLook,
    ThresholdScored,
    Trained,
)
from autotune.prompts import split
from autotune.prompts.edition import fingerprint_of
from autotune.prompts.enlarging import used_prompts
from autotune.prompts.identifiers import identified, row_ids
from autotune.prompts.unlabelled import sides_of_learned
from autotune.sources.trace_set import LEARNED, NOT_A_REPLY
from autotune.storage import tables

_ROUND = (Plan, Ranked, Sampled, Queried, Trained, Measured)


@dataclass
class Invariants(StepCheck):
    checked: dict[str, pl.DataFrame]  # the identifiers of each side of the latest edition, which the next may keep

    def check(self) -> None:
        self._order()
        plan: Any = self.run.history.open_round.get(Plan)
        match record := self.step.record:
            case Configured():
                self._configured(record)
            case Edition() if self.run.config.prompts:
                self._edition(record)
            case Plan():
                self.require_fields("rounds must be numbered in order", round=len(self.run.history.rounds))
                gold, n_labelled = record.gold_positions, self.run.history.edition.n_labelled
                is_in_pool = not gold or 0 <= gold.start < gold.stop <= n_labelled
                require(is_in_pool, "record", "only the pool's gold answers may be learned")
            case Ranked():
                self._ranked()
            case Sampled():
                self._sampled(plan)
            case Queried():
                self._queried(plan, record)
                self._money(plan, record)
            case Trained():
                self._trained()
            case Measured():
                self._measured()
            case Look():
                self._look(record)
                self._share(record)
            case Scored():
                self._scored(record)
            case Calibration() | Calibrated() | ThresholdLook() | ThresholdScored():
                ThresholdRules(self.run, self.step).check()
            case Stop():
                self._stop(record)

    def _order(self) -> None:
        kind, history = type(self.step.record), self.run.history
        if kind is Configured:
            return
        if history.open_round:
            is_due = kind is _ROUND[len(history.open_round)]
        elif history.open_look:
            is_due = kind is Scored
        elif move := history.open_thresholds:
            is_due = kind is (Calibrated if isinstance(move, Calibration) else ThresholdScored)
        else:
            is_due = bool(history.records) and kind in (Edition, Plan, Look, Calibration, ThresholdLook, Stop)
        require(is_due, "record", "steps must come in the order of the phase loop")

    def _configured(self, record: Configured) -> None:
        config, history = Config.model_validate_json(record.config), self.run.history
        changed = differing_keys(history.config, config) if history.records else ()
        require(changed == record.changed, "record", "each change of config must be recorded")
        require("delta" not in changed, "record", "a run must keep its delta")

    def _edition(self, record: Edition) -> None:
        run = self.run
        require(record.number == len(run.editions), "record", "editions must be numbered in order")
        sides, sets = self.step.table("sides"), dict[str, pl.DataFrame]()
        require(sides["canonical_id"].is_unique().all(), "sides", "no prompt may be on two sides")
        for name in ("pool", "validation", "certificate", "owned"):
            rows = self._identified(name, record.ignores_spelling)
            side = "pool" if name == "owned" else name
            require(len(rows) == getattr(record, f"n_{name}"), name, "its size must be the recorded one")
            is_placed = rows["canonical_id"].is_in(sides.filter(side=side)["canonical_id"].implode())
            if name == "pool":  # an unlabelled prompt has no side until it is learned
                is_free = ~rows["canonical_id"].is_in(sides["canonical_id"].implode())
                is_placed |= is_free & (pl.int_range(len(rows), eager=True) >= record.n_labelled)
            require(is_placed.all(), name, "no prompt may be on two sides")
            if name != "owned":
                is_given = name == "certificate" and run.config.prompts and run.config.prompts.holdout
                by_hash = split.sides_of(rows["unit"], record.thresholds, record.enlarged_from)
                by_hash = by_hash[: record.n_labelled] if name == "pool" else by_hash
                require(is_given or (by_hash == side).all(), name, "each side must follow from the hash")
                sets[name] = rows.select("id", "unit")
        require(sets["certificate"]["unit"].is_unique().all(), "certificate", "the bound must take one prompt a group")
        self.require_fields("it must be that of the prompts", fingerprint=fingerprint_of(sets, rows))
        learned = sides_of_learned(run.trace_set, record.ignores_spelling)
        is_in_pool = learned.join(sides, on=learned.columns, how="anti").is_empty()
        require(is_in_pool, "sides", "an unlabelled prompt that was learned must stay in the pool")
        if run.editions:
            self._sides_kept(record, sides)

    def _identified(self, name: str, ignores_spelling: bool) -> pl.DataFrame:
        """A side's identifiers, without its text; or all of the owned traces."""
        if name == "owned":
            return identified(self.step.table(name), ignores_spelling)
        delta, parts = self.step.delta(name), []
        for block in [delta.added] if delta else self.step.stored(name).blocks():
            rows = identified(block, ignores_spelling)
            require((row_ids(rows) == rows["id"]).all(), name, "each id must follow from its row's content")
            parts.append(rows.select("id", "unit", "canonical_id"))
        require(parts, name, "its size must be the recorded one")
        self.checked[name] = pl.concat([self.checked[name], *parts])[delta.order] if delta else pl.concat(parts)
        return self.checked[name]

    def _sides_kept(self, record: Edition, sides: pl.DataFrame) -> None:
        run, before = self.run, self.run.history.edition
        rule = "the split must stay frozen"
        self.require_fields(rule, thresholds=before.thresholds, ignores_spelling=before.ignores_spelling)
        moved = run.editions[-1].table("sides").join(sides, on=["canonical_id", "side"], how="anti")
        if record.enlarged_from < before.enlarged_from:
            used = used_prompts(run)["canonical_id"].implode()
            now_held_out = pl.col("canonical_id").is_in(sides.filter(side="certificate")["canonical_id"].implode())
            moved = moved.filter(~((pl.col("side") == "pool") & now_held_out & ~pl.col("canonical_id").is_in(used)))
        require(moved.is_empty(), "sides", "only a prompt that was never used may change sides, to the certificate's")

    def _ranked(self) -> None:
        ranks = self.step.table("ranks")
        in_pool = self.run.ids_at("pool", (ranks["position"] % self.run.history.edition.n_pool).to_numpy())
        require((ranks["id"] == in_pool).all(), "ranks", "only the pool's prompts may be screened")
        is_named = self.run.config.problem or (ranks["id"] == ranks["key"]).all()
        require(is_named, "ranks", "a prompt's key must be its id")
        self.require_fields("the counts must add up", n_screened=len(ranks))
        self.require_totals(ranks, n_student="n_rollouts", n_faults="faulted", **COSTS)

    def _sampled(self, plan: Plan) -> None:
        ranks, selected = self.run.by_round[plan.round, Ranked].table("ranks"), self.step.table("selected")
        retries = self.step.table("retries") if plan.retries else tables.concat("retries", [])
        for name, rows in (("selected", selected), ("retries", retries.select("key"))):
            unscreened = rows.join(ranks, on=rows.columns, how="anti")
            require(unscreened.is_empty(), name, "only screened prompts may be selected or tried again")
        self.require_fields("the counts must add up", n_selected=len(selected), n_solved=retries["trace"].count())
        self.require_totals(retries, n_student="n_rollouts", **COSTS)

    def _queried(self, plan: Plan, record: Queried) -> None:
        run, trace_set = self.run, self.run.trace_set
        asked, traces = self.step.table("asked"), self.step.table("traces")
        selected = run.by_round[plan.round, Sampled].table("selected")
        is_new = asked["key"].is_unique().all() and not any(key in trace_set.bought for key in asked["key"])
        is_selected = asked.join(selected, on=["id", "key"], how="anti").is_empty()
        require(is_new and is_selected, "asked", "only selected prompts of the pool may be bought, and none twice")
        require(set(traces["key"]) <= set(asked["key"]), "traces", "each reply must be to a prompt that was asked")
        n_replies = int(traces.filter(~pl.col("outcome").is_in(NOT_A_REPLY))["n_replies"].sum())
        kept = set(traces.filter(pl.col("outcome").is_in(LEARNED))["key"])
        edition, unverified = run.history.edition, set(traces.filter(outcome="unverified")["key"])
        unlabelled = set(selected.filter(pl.col("position") % edition.n_pool >= edition.n_labelled)["key"])
        require(unverified == kept & unlabelled, "traces", "a trace is unverified when its prompt has no gold")
        require(set(asked.filter(state="kept")["key"]) == kept, "asked", "a prompt is kept when it has a trace")
        self.require_fields(
            "the counts must add up",
            n_asked=len(asked),
            n_kept=len(kept),
            n_unverified=len(unverified),
            n_uncovered=len(asked.filter(state="uncovered")),
            n_deferred=len(asked.filter(state="deferred")),
            n_verifier=asked["n_checks"].sum(),
            n_hidden=traces["n_hidden"].sum(),
        )
        is_counted = getattr(record, run.config.source.count) == record.n_cot + record.n_reference == n_replies
        require(is_counted, "record", "each reply must be counted, once")
        allowance = run.history.allowance()
        require(allowance is None or n_replies <= allowance, "record", "the budget must not be passed")

    def _money(self, plan: Plan, record: Queried) -> None:
        run, traces, charges = self.run, self.run.traces(self.step).collect(), self.step.table("charges")
        listed = traces.filter(~pl.col("is_stated"))
        priced = run.config.source.price(listed["input_tokens"], listed["output_tokens"])
        is_priced = np.allclose(listed["usd"], priced, rtol=1e-9, atol=0)
        require(is_priced, "traces", "dollars must be tokens at the config's prices, unless the source stated them")
        self.require_fields(
            "the dollars must add up",
            n_paid=len(charges),
            usd=math.fsum(charges["usd"]),
            usd_standalone=math.fsum(traces["usd"]),
        )
        # The query may have begun under a budget that was lowered before it ended.
        began = run.by_round[plan.round, Sampled].number
        configs = [(i, r) for i, r in enumerate(run.history.records) if isinstance(r, Configured)]
        in_force = [r for i, r in configs if i < began][-1:] + [r for i, r in configs if i > began]
        caps = [json.loads(configured.config)["budget"]["usd"] for configured in in_force]
        # What a reply cost above its reservation could not be prevented.
        foreseen = charges.select(
            pl.min_horizontal(pl.selectors.by_name("usd", "reserved", require_all=False)).sum()
        ).item()
        is_within = None in caps or not foreseen or run.history.total("usd") + foreseen <= max(caps) + 1e-9
        require(is_within, "charges", "the dollar budget must not be passed")

    def _trained(self) -> None:
        keys, trace_set = self.step.table("examples")["key"], self.run.trace_set
        require(all(map(trace_set.traces_of, keys)), "examples", "only the pool's kept traces may be trained on")
        self.require_fields("the counts must add up", n_examples=len(keys))

    def _measured(self) -> None:
        rows = self.step.table("measurements")
        expected = self.run.ids_at("validation", np.arange(len(rows)))
        require((rows["id"] == expected).all(), "measurements", "validation prompts must be scored in their order")
        self.require_fields("the counts must add up", n_scored=len(rows), n_wrong=(~rows["correct"]).sum())
        self.require_totals(rows, n_eval="n_rollouts", **COSTS)

    def _look(self, look: Look) -> None:
        history, prompts = self.run.history, self.step.table("look")
        self.require_fields(
            "a look must be on today's prompts",
            number=len(history.certificates),
            edition=history.edition.number,
            n_holdout=len(prompts) + history.edition.n_unscorable,
            n_unscorable=history.edition.n_unscorable,
            epsilon=history.config.epsilon,
        )
        require(not look.renewed_delta or self.step.seal.format == 1, "record", "a run has one delta")
        is_whole = look.renewed_delta or len(prompts) == history.edition.n_certificate
        is_held_out = (prompts["id"] == self.run.ids_at("certificate", prompts["position"].to_numpy())).all()
        is_sound = is_whole and is_held_out and prompts["id"].is_unique().all()
        require(is_sound, "look", "a look must take each certificate prompt, once")

    def _share(self, look: Look) -> None:
        history = self.run.history
        earlier = [c for c in history.certificates if c.look.series == look.series]
        same_share = [c for c in earlier if c.look.t == look.t]
        self.require_fields("a share of delta is new once", is_recheck=bool(same_share))
        if not same_share:
            is_left = 0 < look.look_delta <= delta_left(history, look.series)
            require(is_left, "record", "the looks' shares must add up to delta at most")
            return
        last = same_share[-1]
        rule = "a recheck must keep its models and its level"
        self.require_fields(rule, members=last.look.members, look_delta=last.look.look_delta)
        has_failed = last.look.failed_with or (
            last.scored.n_wrong > last.look.n_unscorable and last.bound > last.look.epsilon
        )
        is_barred = look.failed_with and look.failed_with > look.epsilon
        require(is_barred or not has_failed, "record", "a share of delta that has failed must not certify again")

    def _scored(self, record: Scored) -> None:
        look, rows = self.run.history.open_look, self.step.table("verdicts")
        assert look
        due = self.run.by_look[look.number, Look].table("look", "id")
        self.require_table("verdicts", due, "exactly the look's prompts must be scored")
        self.require_fields("the counts must add up", n_wrong=(~rows["correct"]).sum() + look.n_unscorable)
        self.require_totals(rows, n_eval="n_rollouts", n_faults="faulted", **COSTS)
        bound = upper_bound(record.n_wrong, look.n_holdout, look.look_delta)
        if look.failed_with and bound <= look.epsilon:
            bound = look.failed_with
        require(is_same(record.error_bound, bound), "record", "the bound must follow from the verdicts")

    def _stop(self, stop: Stop) -> None:
        history = self.run.history
        reported = history.certificates[stop.look]
        require(reported.look.edition == history.edition.number, "record", "a run must end on today's prompts")
        is_met = reported.bound <= history.config.epsilon
        require(is_met == (stop.reason == "certified"), "record", "a run is certified when its bound meets epsilon")
