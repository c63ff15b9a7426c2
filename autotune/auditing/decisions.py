"""Each decision and verdict made again from the steps before it, which takes the code that made it."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from autotune.auditing.checks import StepCheck, require
from autotune.config import Config
from autotune.errors import InputError
from autotune.method import certificate
from autotune.method.changes import changed_keys
from autotune.method.moves import next_move
from autotune.method.ranking import acceptance_draws, undecided
from autotune.method.records import (
    Calibrated,
    Configured,
    Edition,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Sampled,
    Scored,
    ThresholdScored,
    Trained,
)
from autotune.method.voting import GreedyRule, first_draws
from autotune.problems.base import Side
from autotune.prompts.edition import read_edition
from autotune.sources.trace_set import NOT_A_TRY
from autotune.steps import inputs
from autotune.steps.calibrating import summarise_confidences
from autotune.steps.measuring import is_clearly_short, summarise_measurements
from autotune.steps.querying import summarise_query
from autotune.steps.sampling import Acceptor, accept, selection
from autotune.steps.scoring import summarise_verdicts
from autotune.steps.screening import candidates, pool_shards
from autotune.storage import tables
from autotune.types import Prompt
from autotune.verifiers.grader import Grader


@dataclass
class Decisions(StepCheck):
    may_verify: bool  # False: the verifier is the user's code, and may not be run

    def check(self) -> None:
        history = self.run.history
        plan: Any = history.open_round.get(Plan)
        match record := self.step.record:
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
            case Calibrated() | ThresholdScored():
                self._confidences()
            case _:
                require(certificate.has_work(history), "record", "a run that has stopped goes on only after a change")
                move = inputs.step_of(self.run, next_move(history, self.run.components.curriculum))
                self.require_record(move.record, "the curriculum and the certificate's policy must lead to this move")
                if isinstance(record, Look):
                    self.require_table("look", move.tables["look"], "a look must take the certificate prompts")

    def _found(self, replies: Iterable[str]) -> list[str | None]:
        return list(map(self.run.components.verifier.find, replies))

    def _verdicts(
        self, name: str, prompts: Sequence[Prompt], answers: Sequence[str | None], correct: Sequence[bool]
    ) -> None:
        """A check that times out today says nothing about the day of the run."""
        if self.may_verify:
            verdicts = Grader(self.run.components.verifier)(prompts, answers)
            agree = all(v == "error" or (v == "correct") == c for v, c in zip(verdicts, correct, strict=True))
            require(agree, name, "each verdict must be the verifier's")

    def _configured(self, record: Configured) -> None:
        if self.run.history.records:
            try:
                changed_keys(self.run.history, Config.model_validate_json(record.config), json.loads(record.identities))
            except InputError:
                require(False, "record", "a change of config must leave past work valid")

    def _edition(self, record: Edition) -> None:
        run = self.run
        if run.config.problem:
            new_edition = read_edition(run.components, run)
            require(new_edition and new_edition.edition == record, "record", "the sizes must follow from the config")
        else:
            owned = self.step.table("owned").filter(pl.col("extra").ne_missing(tables.UNVERIFIED))
            self._verdicts("owned", tables.prompts_of(owned), self._found(owned["trace"]), [True] * len(owned))

    def _ranked(self, plan: Plan) -> None:
        run, ranks = self.run, self.step.table("ranks")
        acceptor, n_seen = Acceptor(run.config.seed, plan), 0
        consulted, rank, n_rollouts = (ranks[c].to_numpy() for c in ("consulted", "rank", "n_rollouts"))
        require(
            ((rank >= 0) & (rank <= consulted) & (consulted <= len(plan.judges))).all(),
            "ranks",
            "a rank counts judges that were consulted",
        )
        first = np.arange(len(ranks))  # for each row, the first of its shard with the same prompt
        for ends in pool_shards(plan):
            prompts, positions = candidates(inputs.workbench_of(run), plan, *ends)
            part = ranks.slice(n_seen, len(prompts))
            expected = (positions.tolist(), [p.id for p in prompts], [p.key for p in prompts])
            require(
                tuple(part[c].to_list() for c in ("position", "id", "key")) == expected,
                "ranks",
                "the pool's prompts, and no others, must be screened in order",
            )
            is_scored = [
                plan.needs_confidence(n_right) if prompt.is_labelled else bool(plan.judges)
                for prompt, n_right in zip(prompts, part["rank"], strict=True)
            ]
            rule = "unlabelled prompts and doubted replies, and no others, must be screened by confidence"
            require(part["confidence"].is_not_null().to_list() == is_scored, "ranks", rule)
            first[n_seen : n_seen + len(part)] = n_seen + first_draws(prompts)
            n_seen += len(part)
            acceptor(part)
            if acceptor.n_accepted >= plan.quota:
                break
        require(n_seen == len(ranks), "ranks", "screening must stop at the shard that meets the quota")
        draws = acceptance_draws(run.config.seed, plan, ranks["id"].to_numpy())
        require(
            not undecided(plan.accept, draws, rank, consulted).any(),
            "ranks",
            "ranking must go on until acceptance is decided",
        )
        if isinstance(run.components.curriculum.rule, GreedyRule):
            distinct = np.array([len(set(plan.judges[:i])) for i in range(len(plan.judges) + 1)])
            is_shared = (consulted == consulted[first]) & (rank == rank[first])
            require(is_shared.all(), "ranks", "a shard's draws of one prompt must share its rank")
            due = np.where(first == np.arange(len(ranks)), distinct[consulted], 0)
            is_due = (n_rollouts == due) | ranks["confidence"].is_not_null().to_numpy()
            require(is_due.all(), "ranks", "each judge consulted must cost one rollout a prompt")

    def _sampled(self, plan: Plan) -> None:
        chosen = accept(self.run.config.seed, plan, inputs.ranks(self.run, plan))
        retries = self.step.table("retries") if plan.retries else None
        if retries is not None:
            prompts, traces = (
                self.run.prompts("pool").take(inputs.to_retry(self.run, chosen)),
                retries["trace"].to_list(),
            )
            expected = [(prompt.key, *tables.pack(prompt.input), plan.retries) for prompt in prompts]
            found = retries.select("key", "prompt", "is_chat", "n_rollouts").rows()
            require(found == expected, "retries", "the accepted prompts, and no others, must be tried again")
            solved = [i for i, trace in enumerate(traces) if trace is not None]
            answers = self._found(traces[i] for i in solved)
            self._verdicts("retries", [prompts[i] for i in solved], answers, [True] * len(solved))
        due = selection(plan, chosen, retries)
        self.require_table(
            "selected", due.tables["selected"], "acceptance must follow from the ranks, weights and draws"
        )
        self.require_record(due.record, "an ABORT and the counts must follow from the selection")

    def _queried(self, plan: Plan, record: Queried) -> None:
        run, wanted = self.run, inputs.to_query(self.run, plan)
        trace_set = wanted.trace_set
        files = {name: self.step.table(name) for name in ("asked", "traces", "charges")}
        traces = run.traces(self.step).collect()
        prompts = {prompt.key: prompt for prompt in wanted.prompts if not trace_set.is_settled(prompt.key)}
        asked, tries = tables.asked_of(files["asked"]), Counter[int]()
        for key, n in (
            traces.filter(~pl.col("outcome").is_in(NOT_A_TRY), writer=run.components.writer)
            .select("key", "n_replies")
            .iter_rows()
        ):
            tries[key] += n
        expected = [(p.id, p.key, p.input) for p in prompts.values()][: len(asked)]
        require(
            [a[:3] for a in asked] == expected,
            "asked",
            "the selected prompts that the run still wants must be asked, in order",
        )
        require(
            all(a.tries == trace_set.tries.get(a.key, 0) + tries[a.key] for a in asked),
            "asked",
            "each try must have its reply",
        )
        judged = traces.filter(pl.col("outcome").is_in(["kept", "wrong", "no_answer"]))
        self._verdicts(
            "traces",
            [prompts[k] for k in judged["key"]],
            self._found(judged["text"]),
            (judged["outcome"] == "kept").to_list(),
        )
        self.require_record(
            summarise_query(wanted, run.config.source, files, record.halt, record.usd_left),
            "the counts and dollars must add up",
        )
        require(
            record.halt or record.n_served == len(wanted.prompts),
            "record",
            "only a halt leaves a selected prompt unserved",
        )

    def _trained(self, plan: Plan, record: Trained) -> None:
        examples = inputs.to_train(self.run, plan).table
        self.require_table(
            "examples", examples, "training must use the verified traces of the pool that are due, and no others"
        )
        expected = (plan.round, len(examples)) if len(examples) else (plan.fallback, 0)
        require(
            (record.model, record.n_examples) == expected, "record", "the model and its examples must be this round's"
        )

    def _measured(self, plan: Plan) -> None:
        rows = self.step.table("measurements")
        validation, wrong = inputs.to_measure(self.run, plan), ~rows["correct"]
        ends = (end for _, end in validation.ranges(plan, self.run.history.configured.shard_size))
        due = next((end for end in ends if is_clearly_short(plan, int(wrong[:end].sum()), end)), validation.size)
        self._answers("measurements", rows, self.run.prompts("validation").take(range(due)))
        self.require_record(
            summarise_measurements(plan, validation, rows),
            "err_j, p_j and the counts must follow from the measurements",
        )

    def _scored(self) -> None:
        look, rows = self.run.history.open_look, self.step.table("verdicts")
        assert look
        positions = self.run.by_look[look.number, Look].table("look")["position"]
        self._new_answers("verdicts", rows, inputs.earlier_verdicts(self.run, look), "certificate", positions)
        self.require_record(summarise_verdicts(look, rows), "the bound and the counts must follow from the verdicts")

    def _confidences(self) -> None:
        move, rows = self.run.history.open_thresholds, self.step.table("confidences")
        assert move
        positions = inputs.numbered(self.run, move.side)["position"]
        self._new_answers("confidences", rows, inputs.earlier_confidences(self.run, move), move.side, positions)
        self.require_record(summarise_confidences(move, rows), "the thresholds must follow from the confidences")

    def _new_answers(
        self, name: str, rows: pl.DataFrame, earlier: pl.DataFrame, side: Side, positions: pl.Series
    ) -> None:
        earlier = earlier.join(rows, on="id", how="semi")
        is_kept = earlier.sort("id").equals(rows.join(earlier, on="id", how="semi").sort("id"))
        require(is_kept, name, f"a model must keep the {name} of its last look")
        is_new = ~rows["id"].is_in(earlier["id"].implode())  # the others were checked with their own look
        self._answers(name, rows.filter(is_new), self.run.prompts(side).take(positions.filter(is_new).to_list()))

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
