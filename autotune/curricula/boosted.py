"""AutoTune: Algorithms 1 and 2, which with a reference as the source are Algorithm 5, and Algorithm 3.

Departures from the paper, each explained in docs/method.md: k is exact; the run stops once the ensemble so far is
certified; the quota follows err_j; a model that would pass alone may end its phase; so does a p_j that is shown to be
negligible; a phase that accepts nothing reuses the best earlier model; `carry_over` is optional.
"""

import math
from dataclasses import replace
from itertools import groupby

from autotune.config import Config
from autotune.curricula.base import Curriculum, Move, affordable, shard_size, source_stop
from autotune.curricula.quota import Phase, Quota, last_purchase, n_served
from autotune.curricula.weights import DETERMINISTIC, STOCHASTIC
from autotune.method import certificate
from autotune.method.bounds import lower_bound, upper_bound
from autotune.method.history import History, Round
from autotune.method.records import UNTRAINED, Plan
from autotune.method.voting import SampledRule


class AutoTune(Curriculum):
    weights = DETERMINISTIC
    abort_slack = 4  # Lemma B.4: an ABORT does no harm while p_j is below epsilon / (4 sqrt(k))

    def __init__(self, config: Config, first_epsilon: float) -> None:
        super().__init__(config, first_epsilon)
        self.k = config.phases or self.weights.phases(first_epsilon)  # the weights of past phases depend on it
        self.err_star: float = self.weights.err_star
        self.level = config.delta / self.k  # of a confidence bound about one phase
        self.negligible_p_j = first_epsilon / (self.abort_slack * math.sqrt(self.k))

    def next(self, history: History) -> Move:
        phases, stops_early = self._phases(history), not self.config.phases
        is_loosened = self.config.epsilon > self.first_epsilon
        if certificate.is_settled(history) and (stops_early or is_loosened or not phases):
            return certificate.stop(history)
        if stops_early and phases and self._keeps_promise(phases) and (look := certificate.promising_look(history)):
            return look
        quota = self._quota(history, phases)
        if phases and quota.is_undertrained(phases[-1]):
            return replace(self._extend(history, phases[-1]), length=0, quota=0, train_more=True)
        wanted = self._still_wanted(history, phases, quota) if phases else 0
        done = phases[:-1] if wanted else phases
        members = phases[-1][-1].members if phases else (UNTRAINED,)
        if len(done) == self.k:
            return certificate.conclude(history, members, "phases_done")
        if len(done) >= 2 and not wanted and all(self._too_weak(phase, quota) for phase in done[-2:]):
            return certificate.conclude(history, members, "weak_learner_failed")
        if reason := source_stop(history):
            return certificate.conclude(history, members, reason)
        plan = self._extend(history, phases[-1]) if wanted else self._begin(history, done)
        n_prompts = affordable(history, wanted or quota.at_start(done))
        rate = phases[-1][-1].measured.p_j if phases else 1.0
        shard = shard_size(history, n_prompts, rate, screened=bool(plan.judges))
        return replace(plan, quota=n_prompts, rank_shard_size=shard)

    def pool_size(self) -> int:
        return self.k * max(math.ceil(1000 / self.config.epsilon), 4 * (self.config.weak_size or 0))

    def notes(self, history: History) -> list[str]:
        phases = self._phases(history)
        quota = self._quota(history, phases)
        short = [
            last.plan.phase
            for last in map(last_purchase, phases)
            if last.sampled.aborted
            and last.sampled.cursor == self._part(history, len(last.plan.voters)).stop
            and last.measured.p_j >= self.negligible_p_j
        ]
        weak = [phase[-1].plan.phase for phase in phases if quota.has_stalled(phase)]
        notes = {
            f"The pool was too small for the paper's proof: phases {short} ran out of prompts while p_j was at least "
            f"{self.negligible_p_j:.2g}. The certificate does not depend on this.": short,
            f"The weak learner failed in phases {weak}: two doublings of its traces did not lower err_j.": weak,
        }
        return [note for note, applies in notes.items() if applies]

    def _phases(self, history: History) -> list[Phase]:
        """This generation's: k is fixed, so changed prompts start a fresh ensemble."""
        return [list(rounds) for _, rounds in groupby(history.rounds_on_edition, key=lambda round: round.plan.phase)]

    def _part(self, history: History, j: int) -> range:
        """The positions in the pool that phase j may screen."""
        size = history.edition.n_pool
        return range(size * j // self.k, size * (j + 1) // self.k)

    def _quota(self, history: History, phases: list[Phase]) -> Quota:
        return Quota(
            err_star=self.err_star,
            excused=self._excused(history, phases),
            least=self.config.weak_size or history.configured.first_quota,
            is_fixed=bool(self.config.weak_size),
            carry_over=self.config.carry_over,
        )

    def _excused(self, history: History, phases: list[Phase]) -> set[int]:
        """The rounds whose model would be certified alone, and keeps the potential as low as the proof needs it.

        A student that is already that good may need very many traces to halve its error once more.
        """
        passing_error, allowed = certificate.max_passing_error(history), self.first_epsilon / self.weights.slack
        potential, excused = self.weights.beta(self.k, 0, 0), set()
        for phase in phases:
            for round in phase:
                if round.measured.model_error <= passing_error and potential + self._change(round) <= allowed:
                    excused.add(round.plan.round)
            potential += self._change(phase[-1])
        return excused

    def _change(self, round: Round) -> float:
        """Of the potential, if this round ends its phase."""
        j, measured = len(round.plan.voters), round.measured
        return self.weights.potential_change(self.k, j, measured.p_j, measured.err_j or 0.0)

    def _keeps_promise(self, phases: list[Phase]) -> bool:
        """Whether a certificate for the ensemble so far would give what the theorem promises after k phases."""
        return True

    def _still_wanted(self, history: History, phases: list[Phase], quota: Quota) -> int:
        """How many more prompts the latest phase should accept; 0 if it is over."""
        *done, phase = phases
        last, part = last_purchase(phase), self._part(history, len(done))
        cursor = last.queried.cursor
        p_j_at_most = upper_bound(n_served(phase), cursor - part.start, self.level)
        if cursor >= part.stop or (last.sampled.aborted and p_j_at_most < self.negligible_p_j):
            return 0
        return max(0, quota.grown(quota.at_start(done), phase) - n_served(phase))

    def _too_weak(self, phase: Phase, quota: Quota) -> bool:
        measured = phase[-1].measured
        if last_purchase(phase).sampled.aborted or measured.err_j is None or not quota.falls_short(phase[-1]):
            return False
        return lower_bound(measured.err_j * measured.ess, measured.ess, self.level) > self.err_star

    def _begin(self, history: History, done: list[Phase]) -> Plan:
        j, carry = len(done), self.config.carry_over
        voters = tuple(phase[-1].trained.model for phase in done)
        best = min(done, key=lambda phase: phase[-1].measured.model_error)[-1].trained.model if done else UNTRAINED
        part = self._part(history, j)
        if done and done[-1][-1].measured.p_j < 4 * self.negligible_p_j:
            # p_j may be negligible by now, so begin with twice the prompts that would show it if none were accepted.
            part = part[: math.ceil(2 * math.log(1 / self.level) / self.negligible_p_j)]
        return Plan(
            round=len(history.rounds),
            phase=history.next_phase,
            edition=history.edition.number,
            start=part.start,
            length=len(part),
            judges=voters,
            accept=self.weights.acceptance(self.k, j),
            skip_settled=False,
            base=max(voters, default=UNTRAINED) if carry else UNTRAINED,
            since=None if carry else len(history.rounds),
            fallback=best,
            voters=voters,
        )

    def _extend(self, history: History, phase: Phase) -> Plan:
        """Go on through the same part of the pool, and train the phase's model further on its whole sample."""
        plan, cursor = phase[0].plan, phase[-1].queried.cursor
        part = self._part(history, len(plan.voters))
        length, n_screened = part.stop - cursor, cursor - part.start
        if n_served(phase) < self.negligible_p_j * n_screened:  # a little more may show that p_j is negligible
            length = min(length, 3 * n_screened)
        own = [round.plan.round for round in phase if round.trained.n_examples]
        return replace(
            plan,
            round=len(history.rounds),
            start=cursor,
            length=length,
            base=own[-1] if own else plan.base,
            fallback=phase[-1].trained.model,
        )


class AutoTuneStochastic(AutoTune):
    weights = STOCHASTIC
    abort_slack = 16  # Lemma B.9

    def __init__(self, config: Config, first_epsilon: float) -> None:
        super().__init__(config, first_epsilon)
        self.rule = SampledRule(first_epsilon)

    def _keeps_promise(self, phases: list[Phase]) -> bool:
        """The certificate speaks of the consensus vote, which is often right where Acc_x is below the promised 3/5.

        A model that counts as right has 9/10, so Acc_x reaches 3/5 where two thirds of the models do.
        """
        potential = self.weights.beta(self.k, 0, 0) + sum(self._change(phase[-1]) for phase in phases)
        too_few = math.ceil(2 * len(phases) / 3) - 1
        # Beta falls with rank, so by Markov's inequality at most potential / beta of the prompts have so few.
        return potential <= self.config.epsilon * self.weights.beta(self.k, len(phases), too_few)
