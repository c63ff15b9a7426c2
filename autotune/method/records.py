"""The record of each kind of step. A model is named by the round that trained it."""

import json
from dataclasses import dataclass, field
from typing import ClassVar, Literal

UNTRAINED = -1

StopReason = Literal[
    "certified",
    "certificate_too_small",
    "phases_done",
    "budget",
    "pool_exhausted",
    "plateau",
    "weak_learner_failed",
    "source_failing",
]


def code_of(versions: dict[str, str]) -> tuple[str | None, ...]:
    return versions.get("code"), versions.get("math-verify")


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
    replaces_source: bool = False
    has_confidence: bool = False  # one of the student's models can be surer of some answers than of others

    @property
    def code(self) -> tuple[str | None, ...]:
        """What decisions and verdicts depend on: the digest of our source, and math-verify's version."""
        return code_of(json.loads(self.versions))

    @property
    def source_keys(self) -> set[str]:
        """Those of the source's keys that have changed."""
        return {key.partition(".")[2] for key in self.changed if key.startswith(("teacher.", "reference."))}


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
    enlarged_from: float = 1.0  # the certificate side also has the prompts whose hash is above this
    ignores_spelling: bool = False  # the split keeps a prompt's spellings together; a run keeps what it began with
    n_unscorable: int = 0  # units that belong to the certificate side, and were on another: they count as wrong
    n_unlabelled: int = 0  # the last of the pool's prompts, which have no gold answer
    n_unreserved: int = field(default=0, compare=False)  # the first of the pool's, which no enlargement can take
    n_set_aside: int = field(default=0, compare=False)  # bad rows that a schedule's firing went on without
    layout: str = field(default="", compare=False)  # JSON: what the file's columns were taken to mean

    @property
    def n_labelled(self) -> int:
        """Of the pool."""
        return self.n_pool - self.n_unlabelled

    @property
    def owned_digest(self) -> str:
        return self.fingerprint[-16:] if self.n_owned else ""


@dataclass(frozen=True)
class Plan:
    """One round. Every method accepts a prompt with probability `accept[rank]`; they differ in these fields."""

    round: int
    phase: int
    edition: int
    quota: int = 0  # prompts to accept
    start: int = 0  # screen `length` prompts from this position of the pool, wrapping at its end
    length: int = 0
    rank_shard_size: int = 1  # prompts to rank at a time
    judges: tuple[int, ...] = ()  # a prompt's rank is the number of these models that get it right
    accept: tuple[float, ...] = (1.0,)
    skip_settled: bool = True  # pass over prompts that have a trace, or have been given up on
    base: int = UNTRAINED  # training starts from this model
    since: int | None = None  # train on what was selected from this round on; None: on every trace
    train_more: bool = False  # train even with no new trace
    fallback: int = UNTRAINED  # the round's model if none is trained
    voters: tuple[int, ...] = ()  # the models that vote with the round's
    max_passing_error: float | None = None  # validation may stop once the error is clearly above this,
    min_wrong: int = 0  # and this many prompts have failed
    retries: int = 0  # samples of the last judge on each accepted prompt, before the source is asked
    max_tries: int | None = None  # a prompt that the source fails so often in this round is put off
    shortlist: int = 1  # prompts to score by confidence for each that is accepted, the least sure first
    doubts_gold: bool = False  # failures that the last judge is sure of are shortlisted, as unlabelled prompts are
    doubts_reasoning: bool = False  # the right answers that it is least sure of take the place of some failures
    gold_start: int = 0  # learn the gold answers of up to `n_gold` prompts from this position of the pool
    n_gold: int = 0
    checks_teacher: bool = False  # ask about labelled prompts, owned or not, to measure how often the teacher is wrong

    @property
    def gold_positions(self) -> range:
        return range(self.gold_start, self.gold_start + self.n_gold)

    def gold_due(self, sampled: Sampled, queried: Queried) -> range:
        """As large a part of those as the round got of its traces: too few traces could not restore the reasoning."""
        n_traces = sampled.n_solved + queried.n_kept
        return self.gold_positions[: self.n_gold * n_traces // max(1, self.quota)]

    def needs_confidence(self, rank: int) -> bool:
        """Whether screening scores the last judge's reply to a labelled prompt of this rank."""
        return self.doubts_reasoning if rank else self.doubts_gold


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
    n_unsure: int = 0  # of `n_selected`: answered rightly, and selected for the student's doubt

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
    n_deferred: int = 0  # prompts left for later, for a fault of the source or the verifier
    n_unconfirmed: int = 0  # of `n_paid`: requests of unknown fate, which are charged their worst case
    usd_unconfirmed: float = 0.0
    usd_left: float | None = None  # of the dollar budget, afterwards
    n_unverified: int = 0  # of `n_kept`: prompts with no gold answer
    n_first_answers: int = 0  # first tries that stated an answer, and had gold to be checked against
    n_first_wrong: int = 0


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
    n_wrong: int  # by the vote of the plan's voters and the round's model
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
    t: int  # which share of delta it has, from 1
    look_delta: float
    n_holdout: int
    epsilon: float
    phase: int | None = None  # which its rollouts count toward; None is the latest
    n_unscorable: int = 0  # of `n_holdout`
    is_recheck: bool = False  # the same models at the same share, on changed prompts
    failed_with: float | None = None  # the bound with which that share has failed before
    series: int = 0  # format 1 began a new series, with a fresh delta, on the rows that no look had scored

    @property
    def renewed_delta(self) -> bool:
        return self.series > 0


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
class Calibration:
    """The served models miss epsilon, so validation is to choose thresholds of confidence that might meet it."""

    side: ClassVar[Literal["validation"]] = "validation"

    number: int
    edition: int
    members: tuple[int, ...]
    epsilon: float
    level: float  # which the thresholds would have between them
    n_certificate: int
    n_unscorable: int


@dataclass(frozen=True)
class Calibrated:
    thresholds: tuple[float, ...]  # from the highest; none if none is likely to pass
    n_eval: int
    n_verifier: int
    n_cut_off: int


@dataclass(frozen=True)
class ThresholdLook:
    """A look at the certificate prompts that reach each threshold. It too is recorded before it is scored."""

    side: ClassVar[Literal["certificate"]] = "certificate"

    number: int
    edition: int
    members: tuple[int, ...]
    epsilon: float
    thresholds: tuple[float, ...]
    t: int  # which share of delta it has; it is counted with those of `Look`
    look_delta: float
    level: float  # of each threshold's bound
    n_holdout: int
    n_unscorable: int  # of `n_holdout`
    is_recheck: bool = False  # of the thresholds that have passed so far, on changed prompts


@dataclass(frozen=True)
class ThresholdScored:
    n_confident: tuple[int, ...]  # by threshold, as are the next two
    n_wrong: tuple[int, ...]
    error_bounds: tuple[float, ...]
    n_eval: int
    n_verifier: int
    n_cut_off: int


@dataclass(frozen=True)
class Stop:
    """An event, not an end: a new config or new prompts let the run go on."""

    reason: StopReason
    look: int  # the served model's


Record = (
    Configured
    | Edition
    | Plan
    | Ranked
    | Sampled
    | Queried
    | Trained
    | Measured
    | Look
    | Scored
    | Calibration
    | Calibrated
    | ThresholdLook
    | ThresholdScored
    | Stop
)
