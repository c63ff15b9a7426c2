"""The config as a whole, and its sections that have no kinds."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from autotune.config.base import Count, Dollars, File, Section, Share, one_of
from autotune.config.prompts import Prompts
from autotune.config.registry import BOOSTED, METHODS
from autotune.config.roles import SourceConfig
from autotune.config.sources import (
    AnyReference,
    AnyTeacher,
    BuiltinReference,
    BuiltinTeacher,
    GoldAnswers,
    GoldReference,
)
from autotune.config.students import AnyStudent, TableConfig
from autotune.config.verifier import VerifierConfig

Name = Annotated[str, Field(pattern=r"^\w[\w .+=-]*$", max_length=120)]


class Split(Section):
    validation: Count | None = None
    """Prompts that drive decisions. Default: 20/epsilon, at least 500, at most a fifth of a file."""
    certificate: Count | None = None
    """Prompts that give the bound. Default: 40/epsilon, at least 500, at most a fifth of a file."""


class _Problem(Section):
    prompts: Count | None = None
    """The size of the pool. By default it is large enough for the method to meet epsilon."""
    mislabelled: Share = 0.0
    """The share of prompts whose gold answer is wrong."""


class AutomatonConfig(_Problem):
    name: Literal["automaton"]
    states: Annotated[int, Field(ge=2, le=100)] = 16
    """States of the random transition table."""
    symbols: Annotated[int, Field(ge=2, le=1000)] = 64
    """The size of its alphabet."""
    length: Annotated[int, Field(ge=1, le=1000)] = 24
    """Symbols in a prompt."""
    zipf: Annotated[float, Field(ge=0)] = 2.5
    """A symbol's probability is proportional to rank^-zipf; 0 is flat."""
    slip: Share = 0.0
    """The chance that the teacher moves to a random state at a step. Above 0 it is stochastic."""


class AdditionConfig(_Problem):
    name: Literal["addition"]


class Budget(Section):
    traces: Annotated[int, Field(ge=0)] | None = None
    """The most teacher queries, `n_cot`."""
    usd: Dollars | None = None
    """The most money really spent, by the run and by this config's pilots and comparisons together."""
    rollouts: Annotated[int, Field(ge=0)] | None = None
    """The most reference rollouts, `n_reference`."""
    account: Name | None = None
    """Runs with the same account share `usd`. Default: the config's `name`."""


class Workers(Section):
    count: Count = 1
    """Above 1, shards are mapped over this many local Dask processes."""
    address: str | None = None
    """An existing Dask scheduler. Its workers must see the run folder at the same path."""


ProblemConfig = AutomatonConfig | AdditionConfig


class Config(Section):
    name: Name
    """The run's name. Default: the config file's stem."""
    method: Annotated[str, one_of(METHODS)] = "counterexample"
    """The curriculum; see docs/method.md."""
    epsilon: Annotated[float, Field(gt=0, lt=1)] = 0.01
    """The target error."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The chance that the certificate is wrong."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Keys every draw."""
    phases: Annotated[int, Field(gt=0, le=1000)] | None = None
    """k for the boosted methods, by default the least that meets epsilon; a limit for the others."""
    weak_size: Count | None = None
    """A boosted phase's quota, or the others' first. By default it is found as the run goes."""
    carry_over: bool = False
    """Start each weak learner from the last, on all traces so far."""
    experiment: Annotated[str, Field(min_length=1)] | None = None
    """The MLflow experiment. Default: `MLFLOW_EXPERIMENT_NAME`, or `autotune`."""
    folder: File = Field(default=Path(), validate_default=True)
    """Where `module:name` code is looked for. Default: the config file's folder."""

    prompts: Prompts | None = None
    problem: Annotated[ProblemConfig, Field(discriminator="name")] | None = None
    split: Split = Split()
    teacher: Annotated[AnyTeacher, Field(discriminator="kind")] | None = None
    reference: Annotated[AnyReference, Field(discriminator="kind")] | None = None
    student: Annotated[AnyStudent, Field(discriminator="kind")]
    verifier: VerifierConfig = VerifierConfig()
    budget: Budget = Budget()
    workers: Workers = Workers()

    @property
    def source(self) -> SourceConfig:
        """Where traces come from."""
        if self.method == "answer-only":
            return GoldReference(kind="answers", rollouts=1) if self.reference else GoldAnswers(kind="answers")
        return self.teacher or self.reference or BuiltinTeacher(slips=bool(getattr(self.problem, "slip", 0)))

    @property
    def max_replies(self) -> int | None:
        """The budget for the source's replies."""
        return getattr(self.budget, self.source.budget_key)

    @property
    def account(self) -> str:
        return self.budget.account or self.name

    def with_verifier(self, kind: str | None) -> Self:
        return self.model_copy(update={"verifier": self.verifier.model_copy(update={"kind": kind})})

    @model_validator(mode="after")
    def _prompts_have_a_source(self) -> Self:
        if (self.prompts is None) == (self.problem is None):
            raise ValueError("give either [prompts], for your own file, or [problem], for a built-in one")
        if self.teacher and self.reference:
            raise ValueError("give [teacher] or [reference], not both")
        if self.prompts and not (self.teacher or self.reference):
            raise ValueError("[prompts] needs a source of traces: add [teacher] or [reference]")
        if self.problem and (self.teacher or self.verifier.kind not in (None, "exact")):
            raise ValueError("[problem] brings its own teacher and verifier: remove [teacher] and [verifier]")
        if self.prompts and isinstance(self.reference, BuiltinReference):
            raise ValueError('the "builtin" reference serves a [problem] only: choose another kind')
        return self

    @model_validator(mode="after")
    def _unlabelled_can_be_used(self) -> Self:
        if not (self.prompts and self.prompts.unlabelled):
            return self
        if self.reference or self.source.needs_recorded_trace or isinstance(self.source, GoldAnswers):
            raise ValueError(
                "prompts.unlabelled needs a [teacher] that writes its own answers: nothing is recorded for those "
                "prompts, and a reference's rollouts are of no use unchecked"
            )
        if self.method in BOOSTED:
            raise ValueError(f'"{self.method}" ranks prompts by gold answers: remove prompts.unlabelled, or the method')
        return self

    @model_validator(mode="after")
    def _student_fits(self) -> Self:
        if isinstance(self.student, TableConfig) and not isinstance(self.problem, AutomatonConfig):
            raise ValueError('the "table" student learns the automaton only: choose "huggingface" or "transformer"')
        if isinstance(self.student, TableConfig) and isinstance(self.source, GoldAnswers):
            raise ValueError('the "table" student learns from reasoning, and "answer-only" has none: choose another')
        return self

    @model_validator(mode="after")
    def _budget_fits(self) -> Self:
        if self.reference and self.budget.traces is not None:
            raise ValueError("budget.traces bounds a teacher: with [reference], set budget.rollouts")
        if not self.reference and self.budget.rollouts is not None:
            raise ValueError("budget.rollouts bounds a [reference]: with a teacher, set budget.traces")
        return self
