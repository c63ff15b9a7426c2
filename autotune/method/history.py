"""The state that a run's records add up to.

A curriculum is a pure function of this state, which is why a run can stop anywhere and go on, and
why an audit can make every decision again.
"""

from dataclasses import dataclass, field

from autotune.config import Config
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
    Record,
    Sampled,
    Scored,
    Stop,
    ThresholdLook,
    ThresholdScored,
    Trained,
)


@dataclass(frozen=True)
class Round:
    plan: Plan
    ranked: Ranked
    sampled: Sampled
    queried: Queried
    trained: Trained
    measured: Measured
    n_traces: int  # prompts that the source or a retry gave a trace, summed up to and including this round

    @property
    def members(self) -> tuple[int, ...]:
        return (*self.plan.voters, self.trained.model)

    @property
    def gold_positions(self) -> range:
        """In the pool, of the gold answers that were learned."""
        return self.plan.gold_due(self.sampled, self.queried) if self.trained.n_examples else range(0)

    @property
    def n_gold(self) -> int:
        return len(self.gold_positions)


@dataclass(frozen=True)
class Certificate:
    look: Look
    scored: Scored
    after_round: int

    @property
    def bound(self) -> float:
        return self.scored.error_bound


@dataclass(frozen=True)
class ThresholdTest:
    look: ThresholdLook
    scored: ThresholdScored

    @property
    def passed(self) -> tuple[float, ...]:
        bounds = zip(self.look.thresholds, self.scored.error_bounds, strict=True)
        return tuple(threshold for threshold, bound in bounds if bound <= self.look.epsilon)


@dataclass
class History:
    records: list[Record] = field(default_factory=list)
    editions: list[Edition] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    certificates: list[Certificate] = field(default_factory=list)
    calibrations: list[tuple[Calibration, Calibrated]] = field(default_factory=list)
    threshold_tests: list[ThresholdTest] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    open_round: dict[type, Record] = field(default_factory=dict)  # the steps so far of the round in hand
    open_look: Look | None = None
    open_thresholds: Calibration | ThresholdLook | None = None
    stop: Stop | None = None  # the latest, unless something has let the run go on
    stopped_after: int = -1  # the last round before the latest stop
    changed_at: int = 0  # the first round whose query ended after the latest change of config or prompts
    replaced_at: int = 0  # the same, for the latest change of source
    next_phase: int = 0
    first_config: Config = field(init=False)
    config: Config = field(init=False)
    configured: Configured = field(init=False)

    def add(self, record: Record) -> None:
        match record:
            case Configured():
                self._configure(record)
            case Edition():
                self.editions.append(record)
                self.stop, self.changed_at = None, len(self.rounds)
            case Measured():
                self._close_round(record)
            case Look():
                self.open_look, self.stop = record, None
            case Scored():
                assert self.open_look
                self.certificates.append(Certificate(self.open_look, record, after_round=len(self.rounds) - 1))
                self.open_look = None
            case Calibration() | ThresholdLook():
                self.open_thresholds, self.stop = record, None
            case Calibrated():
                assert isinstance(self.open_thresholds, Calibration)
                self.calibrations.append((self.open_thresholds, record))
                self.open_thresholds = None
            case ThresholdScored():
                assert isinstance(self.open_thresholds, ThresholdLook)
                self.threshold_tests.append(ThresholdTest(self.open_thresholds, record))
                self.open_thresholds = None
            case Stop():
                self._stop(record)
            case _:
                self.open_round[type(record)] = record
        self.records.append(record)

    def _configure(self, record: Configured) -> None:
        self.configured, self.config = record, Config.model_validate_json(record.config)
        if not self.records:
            self.first_config = self.config
        only_budget = all(key.startswith("budget.") for key in record.changed)
        if (
            only_budget
            and not record.replaces_source
            and self.stop
            and self.stop.reason != "budget"
            and not self.n_deferred
        ):
            return  # the reason for stopping still holds
        self.stop = None
        self.changed_at = len(self.rounds) + 1 if Queried in self.open_round else len(self.rounds)
        if record.replaces_source:
            self.replaced_at = self.changed_at

    def _close_round(self, measured: Measured) -> None:
        steps: list = [self.open_round.pop(kind) for kind in (Plan, Ranked, Sampled, Queried, Trained)]
        plan, ranked, sampled, queried, trained = steps
        n_before = self.rounds[-1].n_traces if self.rounds else 0
        n_traces = n_before + sampled.n_solved + queried.n_kept
        self.rounds.append(Round(plan, ranked, sampled, queried, trained, measured, n_traces))
        self.next_phase = plan.phase + 1

    def _stop(self, stop: Stop) -> None:
        self.stops.append(stop)
        self.stop, self.stopped_after = stop, len(self.rounds) - 1
        if self.certificates[-1].look.phase == self.next_phase:  # a recheck was all that this phase needed
            self.next_phase += 1

    @property
    def edition(self) -> Edition:
        """Today's prompts."""
        return self.editions[-1]

    @property
    def rounds_on_edition(self) -> list[Round]:
        """The rounds on today's prompts."""
        return [round for round in self.rounds if round.plan.edition == self.edition.number]

    @property
    def is_querying(self) -> bool:
        return Sampled in self.open_round and Queried not in self.open_round

    @property
    def queries(self) -> list[Queried]:
        """One a round, that of the round in hand included."""
        return [record for record in self.records if isinstance(record, Queried)]

    @property
    def n_deferred(self) -> int:
        """Prompts that wait for the run's next start."""
        return sum(round.queried.n_deferred for round in self.rounds[self.changed_at :])

    @property
    def teacher_checks(self) -> tuple[int, int]:
        """How many of its first answers today's source has had checked against gold, and how many were wrong."""
        queries = self.queries[self.replaced_at :]
        return sum(query.n_first_answers for query in queries), sum(query.n_first_wrong for query in queries)

    def total(self, count: str) -> float:
        return sum(getattr(record, count, 0) for record in self.records)

    def allowance(self) -> int | None:
        """Teacher queries, or reference rollouts, that the budget still permits."""
        limit = self.config.max_replies
        return None if limit is None else max(0, limit - int(self.total(self.config.source.count)))
