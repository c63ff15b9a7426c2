"""Each step worked out again from the steps before it. `run` is the run as it stood just before the step."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from autotune.config import Config, OpenAI
from autotune.errors import InputError
from autotune.flows.loop import next_move
from autotune.history import (
    Configured,
    Edition,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Record,
    Sampled,
    Scored,
    Trained,
)
from autotune.problems.base import Side
from autotune.ranking import eta, undecided
from autotune.rules import Greedy
from autotune.storage import tables
from autotune.storage.changes import changed_keys
from autotune.storage.journal import Step
from autotune.storage.prompts import split
from autotune.storage.prompts.distinct import identify, slots
from autotune.storage.prompts.edition import fingerprint_of, read_edition
from autotune.storage.run import Run
from autotune.tasks.certify import summarise_verdicts
from autotune.tasks.measure import is_clearly_short, summarise_measurements, validation_shards
from autotune.tasks.query import summarise_query
from autotune.tasks.rank import candidates, pool_shards, summarise_ranks
from autotune.tasks.retry import to_retry
from autotune.tasks.sample import Acceptor, accept, select
from autotune.tasks.train import choose_examples
from autotune.types import Prompt
from autotune.verifiers.extract import extract
from autotune.verifiers.grader import Grader

_ROUND = (Plan, Ranked, Sampled, Queried, Trained, Measured)
_SIDES: tuple[Side, ...] = ("pool", "validation", "certificate")


class Broken(Exception):
    """Its arguments are a file of the step, and the rule."""


def require(holds: object, file: str, rule: str) -> None:
    if not holds:
        raise Broken(file, rule)


def is_same(one: Any, other: Any) -> bool:
    """Floats may differ in their last places on another machine."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return (
        math.isclose(one, other, rel_tol=1e-9) if isinstance(one, float) and isinstance(other, float) else one == other
    )


@dataclass
class Rules:
    run: Run
    step: Step
    may_verify: bool  # False: the verifier is the user's code, and may not be run

    def check(self) -> None:
        record, history = self.step.record, self.run.history
        due = _ROUND[len(history.open_round)] if history.open_round else Scored if history.open_look else None
        is_move = type(record) not in (*_ROUND[1:], Scored)
        in_order = isinstance(record, Configured) or (type(record) is due if due else is_move and history.records)
        require(in_order, "record", "steps must come in the order of the phase loop")
        plan: Any = history.open_round.get(Plan)
        match record:
            case Configured():
                self._configured(record)
            case Edition():
                self._edition(record)
            case Ranked():
                self._ranked(plan)
            case Sampled():
                self._sampled(plan)
            case Queried():
                self._queried(plan, record)
            case Trained():
                self._trained(plan, record)
            case Measured():
                self._measured(plan)
            case Scored():
                self._scored()
            case _:
                require(not history.stop, "record", "a run that has stopped goes on only after a change")
                move = next_move(self.run)
                self._record(
                    move.record, "the curriculum, and the sharing of delta among looks, must lead to this move"
                )
                if isinstance(record, Look):
                    self._table("look", move.tables["look"], "a look must take the certificate prompts that are due")

    def _record(self, expected: Record, rule: str) -> None:
        found = self.step.record
        require(type(found) is type(expected), "record", f"{rule}: expected {type(expected).__name__}")
        for name, value in asdict(expected).items():
            require(
                is_same(getattr(found, name), value), "record", f"{rule}: {name} is {getattr(found, name)}, not {value}"
            )

    def _table(self, name: str, expected: pl.DataFrame, rule: str) -> None:
        require(self.step.table(name, *expected.columns).equals(expected), name, rule)

    def _verdicts(
        self, name: str, prompts: Sequence[Prompt], answers: Sequence[str | None], correct: Sequence[bool]
    ) -> None:
        """A check that times out today says nothing about the day of the run."""
        if self.may_verify:
            verdicts = Grader(self.run.parts.verifier)(prompts, answers)
            agree = all(v == "error" or (v == "correct") == c for v, c in zip(verdicts, correct, strict=True))
            require(agree, name, "each verdict must be the verifier's")

    def _configured(self, record: Configured) -> None:
        config, history = Config.model_validate_json(record.config), self.run.history
        try:
            changed = changed_keys(history, config, json.loads(record.identities)) if history.records else ()
        except InputError:
            raise Broken("record", "a change of config must leave past work valid") from None
        require(changed == record.changed, "record", "each change of config must be recorded")

    def _edition(self, record: Edition) -> None:
        run, last = self.run, self.run.editions[-1] if self.run.editions else None
        if run.config.problem:
            reading = read_edition(run.parts, last)
            require(reading and reading.edition == record, "record", "the sizes must follow from the config")
            return
        require(record.number == len(run.editions), "record", "editions must be numbered in order")
        require(not last or record.thresholds == run.edition(0).thresholds, "record", "the split must stay frozen")
        sides, sets = self.step.table("sides"), dict[str, pl.DataFrame]()
        kept = not last or last.table("sides").join(sides, on=["slot", "side"], how="anti").is_empty()
        require(kept and sides["slot"].is_unique().all(), "sides", "a prompt must keep its one side for ever")
        for name in (*_SIDES, "owned"):
            rows = self.step.table(name)
            rows = rows.with_columns(slot=slots(rows["prompt"]))
            side = "pool" if name == "owned" else name
            require(len(rows) == getattr(record, f"n_{name}"), name, "its size must be the recorded one")
            require(
                rows["slot"].is_in(sides.filter(pl.col("side") == side)["slot"].implode()).all(),
                name,
                "no prompt may be on two sides",
            )
            if name != "owned":
                require((identify(rows) == rows["id"]).all(), name, "each id must follow from its row's content")
                is_given = name == "certificate" and run.config.prompts and run.config.prompts.holdout
                require(
                    is_given or (split.with_sides(rows.select("unit"), record.thresholds)["side"] == side).all(),
                    name,
                    "each side must follow from the hash",
                )
                sets[name] = rows.select("id", "unit")
        require(sets["certificate"]["unit"].is_unique().all(), "certificate", "the bound must take one prompt a group")
        require(
            fingerprint_of(sets, rows) == record.fingerprint, "record", "the fingerprint must be that of the prompts"
        )
        self._verdicts("owned", tables.prompts_of(rows), list(map(extract, rows["trace"])), [True] * len(rows))

    def _ranked(self, plan: Plan) -> None:
        run, ranks = self.run, self.step.table("ranks")
        acceptor, n_seen, n_accepted = Acceptor(run.config.seed, plan), 0, 0
        consulted, rank, n_rollouts = (ranks[c].to_numpy() for c in ("consulted", "rank", "n_rollouts"))
        require(
            ((rank >= 0) & (rank <= consulted) & (consulted <= len(plan.judges))).all(),
            "ranks",
            "a rank counts judges that were consulted",
        )
        for ends in pool_shards(plan):
            prompts, positions = candidates(run, plan, *ends)
            part = ranks.slice(n_seen, len(prompts))
            expected = (positions.tolist(), [p.id for p in prompts], [p.key for p in prompts])
            require(
                tuple(part[c].to_list() for c in ("position", "id", "key")) == expected,
                "ranks",
                "the pool's prompts, and no others, must be screened in order",
            )
            n_seen, n_accepted = n_seen + len(part), n_accepted + len(acceptor(part))
            if n_accepted >= plan.quota:
                break
        require(n_seen == len(ranks), "ranks", "screening must stop at the shard that meets the quota")
        draws = eta(run.config.seed, plan, ranks["id"].to_numpy())
        require(
            not undecided(plan.accept, draws, rank, consulted).any(),
            "ranks",
            "ranking must go on until acceptance is decided",
        )
        if isinstance(run.parts.curriculum.rule, Greedy):
            distinct = np.array([len(set(plan.judges[:i])) for i in range(len(plan.judges) + 1)])
            require((n_rollouts == distinct[consulted]).all(), "ranks", "each judge consulted must cost one rollout")
        self._record(summarise_ranks(ranks), "the counts must add up")

    def _sampled(self, plan: Plan) -> None:
        chosen, retries = accept(self.run, plan), self.step.table("retries") if plan.retries else None
        if retries is not None:
            prompts, traces = self.run.prompts("pool").take(to_retry(self.run, chosen)), retries["trace"].to_list()
            expected = [(prompt.key, *tables.pack(prompt.input), plan.retries) for prompt in prompts]
            found = retries.select("key", "prompt", "is_chat", "n_rollouts").rows()
            require(found == expected, "retries", "the accepted prompts, and no others, must be tried again")
            solved = [i for i, trace in enumerate(traces) if trace is not None]
            answers = [extract(traces[i]) for i in solved]
            self._verdicts("retries", [prompts[i] for i in solved], answers, [True] * len(solved))
        selection = select(plan, chosen, retries)
        self._table(
            "selected", selection.tables["selected"], "acceptance must follow from the ranks, weights and draws"
        )
        self._record(selection.record, "an ABORT and the counts must follow from the selection")

    def _queried(self, plan: Plan, record: Queried) -> None:
        run, holdings, pool = self.run, self.run.holdings, self.run.prompts("pool")
        files = {name: self.step.table(name) for name in ("asked", "traces", "charges")}
        traces, selected = files["traces"], run.by_round[plan.round, Sampled].table("selected")
        prompts = {
            p.key: p for p in pool.take((selected["position"] % len(pool)).to_list()) if not holdings.is_settled(p.key)
        }
        asked, tries = tables.asked_of(files["asked"]), Counter[int]()
        for key, n in traces.filter(pl.col("outcome") != "rejected").select("key", "n_replies").iter_rows():
            tries[key] += n
        kept = set(traces.filter(pl.col("outcome") == "kept")["key"])
        expected = [(p.id, p.key, p.input) for p in prompts.values()][: len(asked)]
        require(
            [a[:3] for a in asked] == expected,
            "asked",
            "only selected prompts of the pool may be bought, and none twice",
        )
        require(set(traces["key"]) <= {a.key for a in asked}, "traces", "each reply must be to a prompt that was asked")
        require(
            all(a.tries == holdings.tries.get(a.key, 0) + tries[a.key] for a in asked),
            "asked",
            "each try must have its reply",
        )
        require(
            all((a.state == "kept") == (a.key in kept) for a in asked), "asked", "a prompt is kept when it has a trace"
        )
        judged = traces.filter(pl.col("outcome").is_in(["kept", "wrong", "no_answer"]))
        self._verdicts(
            "traces",
            [prompts[k] for k in judged["key"]],
            list(map(extract, judged["text"])),
            (judged["outcome"] == "kept").to_list(),
        )
        prices = run.config.source.usd_per_mtok if isinstance(run.config.source, OpenAI) else None
        priced = (
            (traces["input_tokens"] * prices.input + traces["output_tokens"] * prices.output) / 1e6 if prices else 0.0
        )
        require(
            np.allclose(traces["usd"], priced, rtol=1e-9, atol=0),
            "traces",
            "dollars must be tokens at the config's prices",
        )
        self._record(summarise_query(run, plan, files, record.halt), "the counts and dollars must add up")
        require(
            record.halt or record.n_served == len(selected), "record", "only a halt leaves a selected prompt unserved"
        )
        allowance = run.history.allowance()
        # The query may have begun under a budget that was lowered before it ended.
        began = run.journal.steps.index(run.by_round[plan.round, Sampled])
        configs = [(i, r) for i, r in enumerate(run.history.records) if isinstance(r, Configured)]
        in_force = [r for i, r in configs if i < began][-1:] + [r for i, r in configs if i > began]
        caps = [json.loads(configured.config)["budget"]["usd"] for configured in in_force]
        require(
            allowance is None or record.n_cot + record.n_reference <= allowance,
            "record",
            "the budget must not be passed",
        )
        is_within = None in caps or not record.usd or run.history.total("usd") + record.usd <= max(caps) + 1e-9
        require(is_within, "charges", "the dollar budget must not be passed")

    def _trained(self, plan: Plan, record: Trained) -> None:
        examples = choose_examples(self.run, plan)
        self._table(
            "examples", examples, "training must use the verified traces of the pool that are due, and no others"
        )
        expected = (plan.round, len(examples)) if len(examples) else (plan.fallback, 0)
        require(
            (record.model, record.n_examples) == expected, "record", "the model and its examples must be this round's"
        )

    def _measured(self, plan: Plan) -> None:
        rows = self.step.table("measurements")
        size, wrong = self.run.history.edition.n_validation, ~rows["correct"]
        ends = (end for _, end in validation_shards(self.run, plan))
        due = next((end for end in ends if is_clearly_short(plan, int(wrong[:end].sum()), end)), size)
        self._answers("measurements", rows, self.run.prompts("validation").take(range(due)))
        self._record(
            summarise_measurements(self.run, plan, rows), "err_j, p_j and the counts must follow from the measurements"
        )

    def _scored(self) -> None:
        look, rows = self.run.history.open_look, self.step.table("verdicts")
        assert look
        positions = self.run.by_look[look.number, Look].table("look")["position"].to_list()
        self._answers("verdicts", rows, self.run.prompts("certificate").take(positions))
        self._record(summarise_verdicts(look, rows), "the bound and the counts must follow from the verdicts")

    def _answers(self, name: str, rows: pl.DataFrame, prompts: Sequence[Prompt]) -> None:
        require(
            rows["id"].to_list() == [prompt.id for prompt in prompts],
            name,
            "exactly the held-out prompts that are due must be scored",
        )
        judged = (rows["correct"] | ~rows["faulted"]).arg_true()  # a fault counted as wrong, whatever is said today
        self._verdicts(
            name, [prompts[i] for i in judged], rows["answer"][judged].to_list(), rows["correct"][judged].to_list()
        )
