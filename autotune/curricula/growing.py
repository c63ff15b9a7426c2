"""The methods that grow one model: `counterexample`, and the baselines that it is measured against.

They differ only in which model screens the pool and how fast the quota grows. Training and stopping
are the same for all, so a comparison between them is fair.
"""

import math
from dataclasses import replace
from itertools import takewhile

from autotune.curricula import gold_answers, wrong_gold
from autotune.curricula.base import Curriculum, Move, affordable, shard_size, source_stop
from autotune.method import allocation, certificate
from autotune.method.bounds import standard_error
from autotune.method.history import History, Round
from autotune.method.records import UNTRAINED, Configured, Plan, StopReason

PLATEAU_FLOOR = 1000  # traces, before which a student may simply be a late learner
SHORTLIST = 8  # prompts that are scored by confidence for each that is bought
TEACHER_CHECKS = 100  # labelled prompts on which a teacher is measured, before its traces are taken on trust
BATCH_QUOTA = 128  # the least, with the Batch API


def _gain(earlier: Round, later: Round) -> float:
    """How far validation error fell, in units of its sampling noise."""
    noises = (standard_error(round.measured.n_wrong, round.measured.n_scored) for round in (earlier, later))
    return (earlier.measured.error - later.measured.error) / math.hypot(*noises)


def _is_stalled(rounds: list[Round], factor: int) -> bool:
    """The traces have grown by this factor, and no model since is better by more than chance."""
    n_traces = rounds[-1].n_traces
    early = [round for round in rounds if 0 < factor * round.n_traces <= n_traces]
    late = [round for round in rounds if factor * round.n_traces > n_traces]
    return bool(early and late) and all(_gain(early[-1], round) <= 1 for round in late)


def _gave_up_for_good(history: History) -> bool:
    """The run stopped buying by its own judgement, and since then only a few rows have changed."""
    if not history.stops or history.stops[-1].reason not in ("plateau", "phases_done"):
        return False
    then = next((round for round in reversed(history.rounds) if round.plan.quota), history.rounds[0])
    since = takewhile(lambda record: record is not history.stops[-1], reversed(history.records))
    return (
        not any(isinstance(record, Configured) and (record.changed or record.replaces_source) for record in since)
        and history.edition.n_pool < certificate.GROWTH * history.editions[then.plan.edition].n_pool
        and abs(_gain(then, history.rounds[-1])) <= 2
    )


class Uniform(Curriculum):
    """Next-token prediction on prompts as they come: Proposition 3.1, or Algorithm 4 with a reference."""

    can_tighten = True
    growth = 1 / 4  # a phase's quota, as a share of what has been bought

    def judges(self, history: History) -> tuple[int, ...]:
        return ()

    def retries(self, history: History) -> int:
        return 0

    def max_tries(self, history: History) -> int | None:
        return None

    def doubts_gold(self, history: History) -> bool:
        return False

    def quota(self, history: History, n_asked: int) -> int:
        return max(history.configured.first_quota // 2, 1, math.ceil(n_asked * self.growth))

    def next(self, history: History) -> Move:
        rounds = history.rounds_on_edition
        if not rounds:
            return self._on_new_prompts(history)
        if look := certificate.promising_look(history):
            return look
        if certificate.is_settled(history):
            return certificate.stop(history)
        last = rounds[-1].plan
        has_stopped_since = last.round <= history.stopped_after
        if not has_stopped_since and self._worth_training_more(rounds):
            plan = self._plan(history)
            return replace(plan, phase=last.phase, judges=last.judges, accept=last.accept, train_more=True)
        if reason := source_stop(history) or self._reason_to_stop(history):
            return certificate.conclude(history, self._best(rounds).members, reason)
        plan = self._checking_teacher(history) or self._buying(history, self._plan(history))
        is_first_purchase = not any(round.plan.quota for round in rounds)
        if is_first_purchase and not has_stopped_since:  # it shares a phase with the measurement before it
            return replace(plan, phase=last.phase)
        return plan

    def _on_new_prompts(self, history: History) -> Move:
        """Learn the user's own traces, and see where the student stands, before anything is bought."""
        if certificate.is_settled(history):
            learned = history.editions[history.rounds[-1].plan.edition]
            if learned.owned_digest == history.edition.owned_digest:
                return certificate.stop(history)
        return replace(self._plan(history), train_more=not history.rounds)

    def _plan(self, history: History) -> Plan:
        last = history.rounds[-1] if history.rounds else None
        model = last.trained.model if last else UNTRAINED
        return Plan(
            round=len(history.rounds),
            phase=history.next_phase,
            edition=history.edition.number,
            start=history.rounds_on_edition[-1].queried.cursor % history.edition.n_pool
            if history.rounds_on_edition
            else 0,
            base=model,
            fallback=model,
            max_passing_error=certificate.max_passing_error(history),
            min_wrong=64 if last and last.n_traces >= PLATEAU_FLOOR else 32,  # a plateau is a finer judgement
        )

    def _checking_teacher(self, history: History) -> Plan | None:
        """Once for each teacher, with a tenth of the traces at most. What it gets right is learned as usual."""
        limit, edition = self.config.max_replies, history.edition
        wanted = min(TEACHER_CHECKS, math.ceil(limit / 10)) if limit else TEACHER_CHECKS
        quota = affordable(history, wanted - history.teacher_checks[0])
        was_checked = any(round.plan.checks_teacher for round in history.rounds[history.replaced_at :])
        if not edition.n_unlabelled or was_checked or quota <= 0:
            return None
        plan = replace(self._plan(history), start=0, length=edition.n_labelled, checks_teacher=True)
        return replace(plan, quota=quota, rank_shard_size=quota)

    def _buying(self, history: History, plan: Plan) -> Plan:
        n_asked = sum(round.queried.n_served + round.sampled.n_solved for round in history.rounds)
        quota = self.quota(history, n_asked) if n_asked else history.configured.first_quota
        if self.config.source.is_batched:  # a round may take a day, so each doubles what has been bought
            quota = max(quota, n_asked, BATCH_QUOTA)
        if self.config.weak_size and not n_asked:
            quota = self.config.weak_size
        judges, retries, doubts_gold = self.judges(history), self.retries(history), self.doubts_gold(history)
        quota = quota if retries else affordable(history, quota)  # retries leave only a part of it to buy
        error = next(r.measured.error for r in reversed(history.rounds) if not judges or r.members == judges)
        gold = gold_answers.next_positions(history, quota) if self.learns_gold else range(0)
        return replace(
            plan,
            quota=quota,
            length=history.edition.n_pool,
            rank_shard_size=shard_size(history, quota, error, screened=bool(judges)),
            judges=judges,
            accept=(1.0, 0.0) if judges else (1.0,),
            retries=retries,
            shortlist=SHORTLIST if doubts_gold or (judges and history.edition.n_unlabelled) else 1,
            doubts_gold=doubts_gold,
            doubts_reasoning=bool(judges) and self.learns_gold and gold_answers.doubts_reasoning(history, retries),
            gold_start=gold.start,
            n_gold=len(gold),
            max_tries=self.max_tries(history),
        )

    def _worth_training_more(self, rounds: list[Round]) -> bool:
        """Training is cheaper than traces. Once it stops helping, try it again when the traces have doubled."""
        last = rounds[-1]
        if last.trained.fitted:
            return False
        extra = [i for i, round in enumerate(rounds) if i and round.plan.train_more]
        if not extra:
            return True
        before, after = rounds[extra[-1] - 1], rounds[extra[-1]]
        return _gain(before, after) > 1 or last.n_traces >= max(1, 2 * after.n_traces)

    def _reason_to_stop(self, history: History) -> StopReason | None:
        rounds = history.rounds_on_edition
        purchases = [round for round in rounds if round.plan.quota and not round.plan.checks_teacher]
        if not purchases and _gave_up_for_good(history):
            return history.stops[-1].reason
        if self.config.phases and len({round.plan.phase for round in purchases}) >= self.config.phases:
            return "phases_done"
        if purchases and purchases[-1].sampled.n_accepted == 0 and purchases[-1].plan.round >= history.changed_at:
            return "pool_exhausted"
        return "plateau" if rounds[-1].n_traces >= PLATEAU_FLOOR and _is_stalled(rounds, 4) else None

    def _best(self, rounds: list[Round]) -> Round:
        """The latest model, unless an earlier one is better by more than chance."""
        lowest = min(rounds, key=lambda round: round.measured.error)
        return next(round for round in reversed(rounds) if _gain(round, lowest) <= 1)


class FilterOnce(Uniform):
    """What practitioners do: buy, in random order, the prompts that the starting student fails."""

    def judges(self, history: History) -> tuple[int, ...]:
        return history.rounds[0].members


class Counterexample(Uniform):
    """The paper's loop with the simplest weight: accept a prompt when the latest model gets it wrong."""

    growth = 1 / 16  # failures of one model are alike, and one trace often cures several

    @property
    def starts_greedy(self) -> bool:
        """A pretrained student's samples are seldom right until it has learned the form of an answer."""
        return self.config.student.is_pretrained

    def quota(self, history: History, n_asked: int) -> int:
        if self.config.source.is_the_student:  # prompts come unscreened, and many get no trace
            return max(history.configured.first_quota, math.ceil(n_asked * Uniform.growth))
        return super().quota(history, n_asked)

    def judges(self, history: History) -> tuple[int, ...]:
        """Where the student writes its own traces, a prompt's first rollout is its screening, and is learned from."""
        return () if self.config.source.is_the_student else history.rounds[-1].members

    def max_tries(self, history: History) -> int | None:
        """After a round that kept nothing, prompts get all their tries: that shows whether the source is of any use."""
        source, last = self.config.source, history.rounds[-1]
        if not source.stops_at_first_keeper:
            return None
        if last.queried.n_asked and not last.queried.n_kept:
            return source.max_tries(history.edition.n_pool, self.config.delta) if source.is_the_student else None
        if source.is_the_student:
            return allocation.tries_for_student(1 - last.measured.error)
        return None if source.log_floor is None else allocation.tries_for_reference(math.exp(-source.log_floor))

    @property
    def learns_gold(self) -> bool:
        """A `python` verifier's gold may be anything, such as tests, and need not be a reply."""
        config = self.config
        has_answers = config.prompts is not None and not config.verifier.function
        return config.student.learns_gold_answers and has_answers and config.source.role == "teacher"

    def doubts_gold(self, history: History) -> bool:
        return wrong_gold.doubts_gold(history)

    def retries(self, history: History) -> int:
        """A right answer may be luck: so only once the student is mostly right, and only while it keeps improving."""
        rounds = history.rounds_on_edition
        is_fit = rounds[-1].measured.error < 1 / 4 and not _is_stalled(rounds, 2)
        n_samples = self.config.student.retries_or(history.configured.retries)
        return n_samples if is_fit and self.config.source.allows_retries else 0
