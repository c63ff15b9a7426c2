"""What a config may say. docs/config.md is generated from these models."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

Method = Literal["counterexample", "uniform", "autotune", "autotune-stochastic", "filter-once", "answer-only"]


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath(Path((info.context or {}).get("folder", ".")).absolute() / path.expanduser()))


def _folder_or_hub_name(model: str, info: ValidationInfo) -> str:
    local = _beside_config(Path(model), info)
    return str(local) if info.context and local.is_dir() else model


File = Annotated[Path, AfterValidator(_beside_config)]
ModelName = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_hub_name)]
Code = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]
Template = Annotated[str, Field(pattern=r"\{prompt\}")]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, serialize_by_alias=True
    )


class Prompts(Section):
    path: File
    """A .jsonl, .json, .csv, .tsv or .parquet file, or a folder or glob of them."""
    prompt: str | None = None
    """The column of prompts. The usual names are found unaided."""
    answer: str | None = None
    """The column of gold answers. The usual names are found unaided."""
    holdout: File | None = None
    """The certificate's prompts. By default they are split off by content hash."""
    group: str | None = None
    """Rows that share this column's value stay on one side of the split."""
    owned: File | None = None
    """Traces that you already have, as `export --traces` writes them. They cost nothing."""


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


class Automaton(_Problem):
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


class Addition(_Problem):
    name: Literal["addition"]


class Prices(Section):
    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]


class _Teacher(Section):
    attempts: Count = 2
    """Paid tries for one prompt, over the whole run."""


class _Reference(Section):
    coverage: Annotated[float, Field(ge=1)] | None = None
    """C_seq. When given, a trace is kept only if its probability is at least 1/coverage."""
    early_stop: bool = True
    """Stop at a prompt's first keeper. False is Algorithm 4 as written."""
    rollouts: Count | None = None
    """The most rollouts for one prompt. Default: Algorithm 4's m with `coverage`, otherwise 16."""


class Chat(Section):
    """How a language model is asked for a trace."""

    system: str | None = None
    """The system prompt."""
    template: Template | None = None
    """The user's turn, with `{prompt}` in it. The default asks for reasoning and the verifier's answer form."""
    max_tokens: Count = 4096
    """The longest reply."""


class OpenAI(Chat):
    kind: Literal["openai"]
    model: Annotated[str, Field(min_length=1)]
    """The model's name on the server."""
    base_url: Annotated[str, Field(pattern=r"^https?://")] = "https://api.openai.com/v1"
    """Any OpenAI-compatible server."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] = "OPENAI_API_KEY"
    """The environment variable that holds the key."""
    usd_per_mtok: Prices | None = None
    """Dollars for a million tokens: `{ input = 0.55, output = 2.19 }`."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Default: the server's."""
    top_p: Share | None = None
    """Default: the server's."""
    extra: dict[str, Any] = {}
    """More fields for each request's body."""
    concurrency: Count = 32
    """Requests in flight."""
    requests_per_minute: Count | None = None
    """A limit to stay under."""
    tokens_per_minute: Count | None = None
    """A limit to stay under."""
    timeout: Annotated[float, Field(gt=0)] = 600.0
    """Seconds to wait for one reply."""
    batch: bool = False
    """Use the Batch API: about half the price, and up to a day a round. Give its prices in `usd_per_mtok`."""

    @model_validator(mode="after")
    def _nothing_escapes_the_budget(self) -> Self:
        address = urlsplit(self.base_url)
        if address.username or address.query:
            raise ValueError("base_url must not hold a key or a query: put the key in the variable api_key_env names")
        if owned := {"model", "messages", "n", "best_of", "stream", "max_tokens", "max_completion_tokens"} & {
            *self.extra
        }:
            raise ValueError(f"extra must not set {', '.join(sorted(owned))}: the cost of a request depends on it")
        return self


class HuggingFace(Chat):
    kind: Literal["huggingface"]
    model: ModelName
    """A causal LM: its name on the Hub, or a folder."""
    revision: str | None = None
    """The Hub revision."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 decodes greedily."""
    device: Device = "auto"
    """`auto` is CUDA when present."""


class Function(Section):
    kind: Literal["python"]
    function: Code
    """`module:name` of `f(prompt, sample) -> trace`, or `-> (trace, log_prob)`."""


class OpenAITeacher(_Teacher, OpenAI): ...


class HuggingFaceTeacher(_Teacher, HuggingFace): ...


class FunctionTeacher(_Teacher, Function): ...


class RecordedTeacher(Section):
    kind: Literal["recorded"]
    trace: str | None = None
    """The column of traces. The usual names are found unaided."""


class OpenAIReference(_Reference, OpenAI): ...


class HuggingFaceReference(_Reference, HuggingFace): ...


class FunctionReference(_Reference, Function): ...


class SelfReference(_Reference):
    kind: Literal["self"]


class BuiltinReference(_Reference):
    kind: Literal["builtin"]
    coverage: Annotated[float, Field(ge=1)] = 64.0
    """C_seq: the right trace has probability 1/coverage."""
    uncovered: Share = 0.0
    """The share of prompts on which the right trace has no probability at all."""


class TableStudent(Section):
    kind: Literal["table"]


class NeuralStudent(Section):
    context_length: Count | None = None
    """The most tokens in a prompt and its trace. Longer examples are counted and left out."""
    max_new_tokens: Count | None = None
    """The longest reply. By default it follows the longest trace trained on."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. The default suits the kind."""
    gradient_checkpointing: bool = False
    """Train in less memory, more slowly."""
    device: Device = "auto"
    """`auto` is CUDA when present."""


class TransformerStudent(NeuralStudent):
    kind: Literal["transformer"]


class HuggingFaceStudent(NeuralStudent):
    kind: Literal["huggingface"]
    model: ModelName
    """A causal LM: its name on the Hub, or a folder."""
    revision: str | None = None
    """The Hub revision. A run keeps to the one that it started with."""
    lora_rank: Count = 16
    """The rank of the adapter."""
    server: Annotated[str, Field(pattern=r"^https?://[^@?]+$")] | None = None
    """The `/v1` URL of a vLLM server to roll the student out on; see docs/operating.md."""
    template: Template | None = None
    """The user's turn, with `{prompt}` in it. Default: the bare prompt, or the teachers' default with `self`."""


class PythonStudent(Section):
    kind: Literal["python"]
    class_: Code = Field(alias="class")
    """`module:Name` of your class; see docs/extending.md."""


class VerifierConfig(Section):
    kind: Literal["exact", "number", "math", "choice", "python"] = "exact"
    """How a stated answer is judged; see docs/prompts.md."""
    function: Code | None = None
    """For `python`: `module:name` of `f(answer, row) -> bool`."""
    timeout: Annotated[float, Field(gt=0)] = 5.0
    """Seconds for one `math` or `python` check."""

    @model_validator(mode="after")
    def _function_goes_with_python(self) -> Self:
        if (self.kind == "python") != (self.function is not None):
            raise ValueError('kind = "python" and function = "module:name" go together: give both or neither')
        return self


class Budget(Section):
    traces: Annotated[int, Field(ge=0)] | None = None
    """The most teacher queries, `n_cot`."""
    usd: Annotated[float, Field(ge=0)] | None = None
    """The most money really spent."""
    rollouts: Annotated[int, Field(ge=0)] | None = None
    """The most reference rollouts, `n_reference`."""


class Workers(Section):
    count: Count = 1
    """Above 1, shards are mapped over this many local Dask processes."""
    address: str | None = None
    """An existing Dask scheduler. Its workers must see the run folder at the same path."""


ProblemConfig = Automaton | Addition
TeacherConfig = OpenAITeacher | RecordedTeacher | HuggingFaceTeacher | FunctionTeacher
ReferenceConfig = OpenAIReference | HuggingFaceReference | FunctionReference | SelfReference | BuiltinReference
StudentConfig = HuggingFaceStudent | TransformerStudent | TableStudent | PythonStudent


class Config(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w .+=-]*$", max_length=120)]
    """The run's name. Default: the config file's stem."""
    method: Method = "counterexample"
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
    folder: File = Field(default=Path(), validate_default=True)
    """Where `module:name` code is looked for. Default: the config file's folder."""

    prompts: Prompts | None = None
    problem: Annotated[ProblemConfig, Field(discriminator="name")] | None = None
    split: Split = Split()
    teacher: Annotated[TeacherConfig, Field(discriminator="kind")] | None = None
    reference: Annotated[ReferenceConfig, Field(discriminator="kind")] | None = None
    student: Annotated[StudentConfig, Field(discriminator="kind")]
    verifier: VerifierConfig = VerifierConfig()
    budget: Budget = Budget()
    workers: Workers = Workers()

    @property
    def source(self) -> TeacherConfig | ReferenceConfig | None:
        """None stands for a built-in problem's own teacher."""
        return self.teacher or self.reference

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        files, builtin = self.prompts is not None, self.problem is not None
        table = isinstance(self.student, TableStudent)
        faults = {
            "give either [prompts], for your own file, or [problem], for a built-in one": files == builtin,
            "give [teacher] or [reference], not both": self.teacher and self.reference,
            "[prompts] needs a source of traces: add [teacher] or [reference]": files and not self.source,
            "[problem] brings its own teacher and verifier: remove [teacher] and [verifier]": builtin
            and (self.teacher or self.verifier != VerifierConfig()),
            'the "builtin" reference serves a [problem] only: choose another kind': files
            and isinstance(self.reference, BuiltinReference),
            'the "table" student learns the automaton only: choose "huggingface" or "transformer"': table
            and not isinstance(self.problem, Automaton),
            'the "table" student learns from reasoning, and "answer-only" has none: choose "transformer"': table
            and self.method == "answer-only",
            "budget.traces bounds a teacher: with [reference], set budget.rollouts": self.reference
            and self.budget.traces is not None,
            "budget.rollouts bounds a [reference]: with a teacher, set budget.traces": not self.reference
            and self.budget.rollouts is not None,
        }
        for message, broken in faults.items():
            if broken:
                raise ValueError(message)
        return self
