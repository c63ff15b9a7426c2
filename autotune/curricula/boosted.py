"""AutoTune: Algorithms 1 and 2, which with a reference as the source are Algorithm 5, and Algorithm 3.

Departures from the paper, each explained in docs/method.md: k is exact; the quota is found by
doubling; a phase that accepts nothing reuses the best earlier model; `carry_over` is optional.
"""

import math
from dataclasses import replace
from itertools import groupby

from autotune.config import Config
from autotune.curricula.base import Curriculum, Move, affordable, shard_size, source_stop
from autotune.curricula.weights import DETERMINISTIC, STOCHASTIC
from autotune.method import certificate
from autotune.method.bounds import lower_bound
from autotune.method.history import History, Round
from autotune.method.records import UNTRAINED, Plan
from autotune.method.voting import SampledRule

Phase = list[Round]
MIN_ESS = 30  # below this, err_j is too noisy to grow a quota by


class AutoTune(Curriculum):
    weights = DETERMINISTIC

    def __init__(self, config: Config, first_epsilon: float) -> None:
        super().__init__(config, first_epsilon)
        self.k = config.phases or self.weights.phases(first_epsilon)  # the weights of past phases depend on it
        self.err_star: float = self.weights.err_star

    def next(self, history: History) -> Move:
        is_loosened = self.config.epsilon > self.first_epsilon
        if certificate.is_settled(history) and (is_loosened or not history.rounds_on_edition):
            return certificate.stop(history)
        phases = self._phases(history)
        done, quota, wanted = self._progress(history, phases)
        members = phases[-1][-1].members if phases else (UNTRAINED,)
        if len(done) == self.k:
            return certificate.conclude(history, members, "phases_done")
        if len(done) >= 2 and not wanted and all(map(self._too_weak, done[-2:])):
            return certificate.conclude(history, members, "weak_learner_failed")
        if reason := source_stop(history):
            return certificate.conclude(history, members, reason)
        plan = self._extend(phases[-1]) if wanted else self._begin(history, done)
        quota = affordable(history, wanted or quota)
        rate = phases[-1][-1].measured.p_j if phases else 1.0
        shard = shard_size(history, quota, rate, screened=bool(plan.judges))
        return replace(plan, round=len(history.rounds), quota=quota, rank_shard_size=shard)

    def pool_size(self) -> int:
        return self.k * max(math.ceil(1000 / self.config.epsilon), 4 * (self.config.weak_size or 0))

    def notes(self, history: History) -> list[str]:
        phases, harmless = self._phases(history), self.first_epsilon / (4 * math.sqrt(self.k))
        short = [p[-1].plan.phase for p in phases if p[-1].sampled.aborted and p[-1].measured.p_j >= harmless]
        weak = [phase[-1].plan.phase for phase in phases if self._stalled(phase)]
        notes = {
            f"The pool was too small for the paper's proof: phases {short} ran out of prompts while p_j was at least "
            f"{harmless:.2g}. The certificate does not depend on this.": short,
            f"The weak learner failed in phases {weak}: two doublings of the quota did not lower err_j.": weak,
        }
        return [note for note, applies in notes.items() if applies]

    def _phases(self, history: History) -> list[Phase]:
        """This generation's: k is fixed, so changed prompts start a fresh ensemble."""
        return [list(rounds) for _, rounds in groupby(history.rounds_on_edition, key=lambda round: round.plan.phase)]

    def _progress(self, history: History, phases: list[Phase]) -> tuple[list[Phase], int, int]:
        """The finished phases, the quota so far, and how many more prompts the open phase wants."""
        quota = self.config.weak_size or history.configured.first_quota
        for phase in phases:
            served = 0
            for i, round in enumerate(phase):
                served += round.queried.n_served
                if served >= quota and self._should_grow(phase[: i + 1]):
                    quota *= 2
            last = phase[-1]
            ran_out = last.sampled.aborted and last.queried.n_served == last.sampled.n_selected
            if served < quota and not ran_out:
                return phases[:-1], quota, quota - served
        return phases, quota, 0

    def _should_grow(self, phase: Phase) -> bool:
        measured = phase[-1].measured
        needed = measured.err_j is not None and measured.err_j > self.err_star and measured.ess >= MIN_ESS
        return needed and not self.config.weak_size and not self._stalled(phase)

    def _stalled(self, phase: Phase) -> bool:
        errors = [r.measured.err_j or 0.0 for r in phase if not (r.queried.halt or r.sampled.aborted)]
        return len(errors) >= 3 and min(errors[-2:]) >= min(errors[:-2]) > self.err_star

    def _too_weak(self, phase: Phase) -> bool:
        measured = phase[-1].measured
        if phase[-1].sampled.aborted or measured.err_j is None:
            return False
        return lower_bound(measured.err_j * measured.ess, measured.ess, self.config.delta / self.k) > self.err_star

    def _begin(self, history: History, done: list[Phase]) -> Plan:
        j, size, carry = len(done), history.edition.n_pool, self.config.carry_over
        voters = tuple(phase[-1].trained.model for phase in done)
        best = min(done, key=lambda phase: phase[-1].measured.model_error)[-1].trained.model if done else UNTRAINED
        start, end = size * j // self.k, size * (j + 1) // self.k
        return Plan(
            round=len(history.rounds),
            phase=history.next_phase,
            edition=history.edition.number,
            start=start,
            length=end - start,
            judges=voters,
            accept=self.weights.acceptance(self.k, j),
            skip_settled=False,
            base=max(voters, default=UNTRAINED) if carry else UNTRAINED,
            since=None if carry else len(history.rounds),
            fallback=best,
            voters=voters,
        )

    def _extend(self, phase: Phase) -> Plan:
        """Go on through the same part of the pool, and learn again from the phase's whole sample."""
        plan, cursor, model = phase[-1].plan, phase[-1].queried.cursor, phase[-1].trained.model
        base = max(model, plan.base) if self.config.carry_over else UNTRAINED
        return replace(plan, start=cursor, length=plan.start + plan.length - cursor, base=base, fallback=model)


class AutoTuneStochastic(AutoTune):
    weights = STOCHASTIC

    def __init__(self, config: Config, first_epsilon: float) -> None:
        super().__init__(config, first_epsilon)
        self.rule = SampledRule(first_epsilon)
