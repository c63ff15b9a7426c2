"""Each decision and verdict made again from the steps before it, which takes the code that made it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from autotune import certificate
from autotune.config import Config
from autotune.errors import InputError
from autotune.flows.auditing.checks import StepCheck, require
from autotune.flows.loop import next_move
from autotune.history import Configured, Edition, Look, Measured, Plan, Queried, Ranked, Sampled, Scored, Trained
from autotune.ranking import eta, undecided
from autotune.rules import Greedy
from autotune.sources.holdings import NOT_A_TRY
from autotune.storage import tables
from autotune.storage.changes import changed_keys
from autotune.storage.prompts.edition import read_edition
from autotune.tasks.certify import earlier_verdicts, summarise_verdicts
from autotune.tasks.measure import is_clearly_short, summarise_measurements, validation_shards
from autotune.tasks.query import summarise_query
from autotune.tasks.rank import candidates, pool_shards
from autotune.tasks.retry import to_retry
from autotune.tasks.sample import Acceptor, accept, select
from autotune.tasks.train import choose_examples
from autotune.types import Prompt
from autotune.verifiers.extract import extract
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
            case _:
                require(certificate.has_work(history), "record", "a run that has stopped goes on only after a change")
                move = next_move(self.run)
                self.require_record(move.record, "the curriculum and the certificate's policy must lead to this move")
                if isinstance(record, Look):
                    self.require_table("look", move.tables["look"], "a look must take the certificate prompts")

    def _verdicts(
        self, name: str, prompts: Sequence[Prompt], answers: Sequence[str | None], correct: Sequence[bool]
    ) -> None:
        """A check that times out today says nothing about the day of the run."""
        if self.may_verify:
            verdicts = Grader(self.run.parts.verifier)(prompts, answers)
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
            reading = read_edition(run.parts, run.editions[-1] if run.editions else None)
            require(reading and reading.edition == record, "record", "the sizes must follow from the config")
        else:
            owned = self.step.table("owned")
            self._verdicts("owned", tables.prompts_of(owned), list(map(extract, owned["trace"])), [True] * len(owned))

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
        self.require_table(
            "selected", selection.tables["selected"], "acceptance must follow from the ranks, weights and draws"
        )
        self.require_record(selection.record, "an ABORT and the counts must follow from the selection")

    def _queried(self, plan: Plan, record: Queried) -> None:
        run, holdings, pool = self.run, self.run.holdings, self.run.prompts("pool")
        files = {name: self.step.table(name) for name in ("asked", "traces", "charges")}
        traces, selected = files["traces"], run.by_round[plan.round, Sampled].table("selected")
        prompts = {
            p.key: p for p in pool.take((selected["position"] % len(pool)).to_list()) if not holdings.is_settled(p.key)
        }
        asked, tries = tables.asked_of(files["asked"]), Counter[int]()
        for key, n in (
            traces.filter(~pl.col("outcome").is_in(NOT_A_TRY), writer=run.parts.writer)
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
            all(a.tries == holdings.tries.get(a.key, 0) + tries[a.key] for a in asked),
            "asked",
            "each try must have its reply",
        )
        judged = traces.filter(pl.col("outcome").is_in(["kept", "wrong", "no_answer"]))
        self._verdicts(
            "traces",
            [prompts[k] for k in judged["key"]],
            list(map(extract, judged["text"])),
            (judged["outcome"] == "kept").to_list(),
        )
        self.require_record(
            summarise_query(run, plan, files, record.halt, record.usd_left), "the counts and dollars must add up"
        )
        require(
            record.halt or record.n_served == len(selected), "record", "only a halt leaves a selected prompt unserved"
        )

    def _trained(self, plan: Plan, record: Trained) -> None:
        examples = choose_examples(self.run, plan)
        self.require_table(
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
        self.require_record(
            summarise_measurements(self.run, plan, rows), "err_j, p_j and the counts must follow from the measurements"
        )

    def _scored(self) -> None:
        look, rows = self.run.history.open_look, self.step.table("verdicts")
        assert look
        positions = self.run.by_look[look.number, Look].table("look")["position"].to_list()
        earlier = earlier_verdicts(self.run, look).join(rows, on="id", how="semi")
        is_kept = earlier.sort("id").equals(rows.join(earlier, on="id", how="semi").sort("id"))
        require(is_kept, "verdicts", "a model must keep the verdicts of its last look")
        self._answers("verdicts", rows, self.run.prompts("certificate").take(positions))
        self.require_record(summarise_verdicts(look, rows), "the bound and the counts must follow from the verdicts")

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
