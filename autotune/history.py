"""What a run has done: one record for each step, and the state that they add up to.

A curriculum is a pure function of this state, which is why a run can stop anywhere and go on, and
why an audit can make every decision again. A model is named by the round that trained it.
"""

from dataclasses import dataclass, field
from typing import Literal

from autotune.config import Config

UNTRAINED = -1

StopReason = Literal[
    "certified", "phases_done", "budget", "pool_exhausted", "plateau", "weak_learner_failed", "source_failing"
]


@dataclass(frozen=True)
class Configured:
    """The run began, or its config changed."""

    config: str  # JSON
    changed: tuple[str, ...]
    run_id: str
    identities: str  # JSON: the student's revision and the verifier's code, which a name alone does not fix
    versions: str  # JSON: of this package and those it computes with
    first_quota: int  # the student's
    shard_size: int
    retries: int = 0

    @property
    def raised(self) -> set[str]:
        """The source's limits that have gone up, which reopens prompts that were given up on."""
        names = {key.partition(".")[2] for key in self.changed if key.startswith(("teacher.", "reference."))}
        return names & {"attempts", "rollouts", "max_tokens"}


@dataclass(frozen=True)
class Edition:
    """The prompts were read, for the first time or after a change."""

    number: int
    digest: str  # of the distinct prompts and answers
    fingerprint: str  # of everything that was read, traces and groups included
    n_prompts: int
    n_pool: int
    n_validation: int
    n_certificate: int
    n_owned: int = 0
    n_left_out: int = 0  # prompts that would have changed sides, and owned traces that are held out or wrong
    thresholds: tuple[float, ...] = ()  # of the split; frozen at the first edition


@dataclass(frozen=True)
class Plan:
    """One round. Every method accepts a prompt with probability `accept[rank]`; they differ in these fields."""

    round: int
    phase: int
    edition: int
    quota: int = 0
    start: int = 0  # screen `length` prompts from this position of the pool, wrapping at its end
    length: int = 0
    shard: int = 1
    judges: tuple[int, ...] = ()  # a prompt's rank is the number of these models that get it right
    accept: tuple[float, ...] = (1.0,)
    skip_owned: bool = True
    base: int = UNTRAINED  # training starts from this model
    since: int | None = None  # train on what was selected from this round on; None: on every trace
    train_more: bool = False  # train even with no new trace
    fallback: int = UNTRAINED  # the round's model if none is trained
    seats: tuple[int, ...] = ()  # the models that vote with the round's
    bar: float | None = None  # validation may stop once the error is clearly above this,
    min_wrong: int = 0  # and this many prompts have failed
    retries: int = 0  # samples of the last judge on each accepted prompt, before the source is asked


@dataclass(frozen=True)
class Ranked:
    n_screened: int
    n_student: int
    n_verifier: int
    n_cut_off: int
    n_faults: int


@dataclass(frozen=True)
class Sampled:
    n_selected: int
    aborted: bool  # equation 12: the prompts ran out before the quota was met
    cursor: int  # the position after the last prompt used
    n_solved: int = 0  # accepted, and not selected, because a retry was right
    n_student: int = 0
    n_verifier: int = 0
    n_cut_off: int = 0

    @property
    def n_accepted(self) -> int:
        return self.n_selected + self.n_solved


@dataclass(frozen=True)
class Queried:
    n_served: int  # selected prompts dealt with before any halt
    cursor: int
    n_asked: int  # prompts that went to the source
    n_kept: int  # prompts that gained a trace
    n_uncovered: int  # prompts given up on: the eta of Remark 4.4
    n_cot: int
    n_reference: int
    n_verifier: int
    n_paid: int
    usd: float
    usd_standalone: float
    n_hidden: int  # replies whose reasoning was billed and withheld
    halt: Literal["budget", "source_failing"] | None = None


@dataclass(frozen=True)
class Trained:
    model: int
    n_examples: int = 0
    loss: float | None = None
    steps: int = 0
    n_too_long: int = 0
    fitted: bool = True
    note: str = ""


@dataclass(frozen=True)
class Measured:
    n_scored: int
    n_wrong: int  # by the vote of the seats and the round's model
    model_error: float  # of the round's model alone
    err_j: float | None  # the same under the round's weights; None when no prompt has any
    p_j: float
    ess: float  # the effective sample size behind err_j
    n_eval: int
    n_verifier: int
    n_cut_off: int

    @property
    def error(self) -> float:
        return self.n_wrong / self.n_scored


@dataclass(frozen=True)
class Look:
    """Recorded before it is scored, so that no look goes uncounted."""

    number: int
    edition: int
    members: tuple[int, ...]
    series: int  # each series has certificate prompts and a delta of its own
    t: int  # its place in the series, from 1
    look_delta: float
    n_holdout: int
    epsilon: float


@dataclass(frozen=True)
class Scored:
    n_wrong: int
    error_bound: float
    n_eval: int
    n_verifier: int
    n_cut_off: int
    n_faults: int
    share_accurate: float | None = None  # Algorithm 3: of prompts with Acc_x >= 3/5
    pass_at_k: tuple[float, ...] = ()  # Algorithm 3: for k = 1, 2, 4, ...


@dataclass(frozen=True)
class Stop:
    """An event, not an end: a new config or new prompts let the run go on."""

    reason: StopReason
    look: int


Record = Configured | Edition | Plan | Ranked | Sampled | Queried | Trained | Measured | Look | Scored | Stop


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
        return (*self.plan.seats, self.trained.model)


@dataclass(frozen=True)
class Certificate:
    look: Look
    scored: Scored
    after_round: int

    @property
    def holds(self) -> bool:
        return self.scored.error_bound <= self.look.epsilon


@dataclass
class History:
    records: list[Record] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    certificates: list[Certificate] = field(default_factory=list)
    open_round: dict[type, Record] = field(default_factory=dict)
    open_look: Look | None = None
    stop: Stop | None = None
    stopped_after: int = -1  # the last round before the latest stop
    changed_at: int = 0  # the first round whose query ended after the latest change of config or prompts
    config: Config = field(init=False)
    configured: Configured = field(init=False)
    edition: Edition = field(init=False)

    def add(self, record: Record) -> None:
        self.records.append(record)
        match record:
            case Configured():
                self.configured, self.config = record, Config.model_validate_json(record.config)
                only_budget = all(key.startswith("budget.") for key in record.changed)
                if not (only_budget and self.stop and self.stop.reason != "budget"):  # else it is still the reason
                    self.stop, self.changed_at = None, len(self.rounds) + (Queried in self.open_round)
            case Edition():
                self.edition, self.stop, self.changed_at = record, None, len(self.rounds)
            case Measured():
                steps: list = [self.open_round.pop(kind) for kind in (Plan, Ranked, Sampled, Queried, Trained)]
                n_traces = (self.rounds[-1].n_traces if self.rounds else 0) + steps[2].n_solved + steps[3].n_kept
                self.rounds.append(Round(*steps, measured=record, n_traces=n_traces))  # type: ignore[misc]
            case Look():
                self.open_look = record
            case Scored():
                assert self.open_look
                self.certificates.append(Certificate(self.open_look, record, len(self.rounds) - 1))
                self.open_look = None
            case Stop():
                self.stop, self.stopped_after = record, len(self.rounds) - 1
            case _:
                self.open_round[type(record)] = record

    @property
    def current(self) -> list[Round]:
        """The rounds on today's prompts."""
        return [round for round in self.rounds if round.plan.edition == self.edition.number]

    @property
    def is_querying(self) -> bool:
        return Sampled in self.open_round and Queried not in self.open_round

    def total(self, count: str) -> float:
        return sum(getattr(record, count, 0) for record in self.records)

    def allowance(self) -> int | None:
        """Teacher queries, or reference rollouts, that the budget still permits."""
        budget = self.config.budget
        limit, count = (budget.rollouts, "n_reference") if self.config.reference else (budget.traces, "n_cot")
        return None if limit is None else max(0, limit - int(self.total(count)))

    def certificate_of(self, members: tuple[int, ...]) -> Certificate | None:
        wanted = (self.edition.number, members)
        return next((c for c in reversed(self.certificates) if (c.look.edition, c.look.members) == wanted), None)

    @property
    def latest(self) -> Certificate | None:
        """The look that the result reports."""
        return self.certificates[self.stop.look if self.stop else -1] if self.certificates else None

    @property
    def serving(self) -> Certificate | None:
        """The look at the run's model. A certified model stays until a later one is certified."""
        if self.latest and self.latest.holds:
            return self.latest
        return next((c for c in reversed(self.certificates) if c.holds), self.latest if self.stop else None)
