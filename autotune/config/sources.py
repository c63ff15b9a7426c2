"""The kinds of `[teacher]` and `[reference]`. To register one, add its section here and to a union at the end.

A section joins a role, which says how often a prompt is asked and how that is counted, to a kind, which says who writes
the traces and at what price. The rest of the code asks the section, and never which one it is.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from autotune.config.base import (
    Code,
    Count,
    Device,
    Dollars,
    NamesModel,
    Seconds,
    Section,
    Share,
    Template,
    code_identity,
)
from autotune.config.roles import Reference, SourceConfig, Teacher
from autotune.types import Input, Messages, as_messages

if TYPE_CHECKING:
    from autotune.components import Components
    from autotune.protocols import TraceWriter


# Kinds


class Chat(SourceConfig):
    """How a language model is asked for a trace."""

    system: str | None = None
    """The system prompt. It leads a row's own."""
    template: Template | None = None
    """The user's turn, with `{prompt}` in it. The default asks for reasoning and the verifier's answer form."""
    max_tokens: Count = 4096
    """The longest reply."""

    def asked(self, prompt: Input, components: Components) -> Messages:
        return as_messages(prompt, self.template or components.default_template, self.system)


class Paid(SourceConfig):
    may_cost_money = True

    concurrency: Count = 32
    """The most requests in flight. A run starts with one."""
    requests_per_minute: Count | None = None
    """A limit to stay under."""
    timeout: Seconds = 600.0
    """Seconds to wait for one reply."""


class Prices(Section):
    input: Dollars
    output: Dollars


class OpenAI(Paid, Chat):
    kind: Literal["openai"]
    model: Annotated[str, Field(min_length=1)]
    """The model's name on the server."""
    base_url: Annotated[str, Field(pattern=r"^https?://")] = "https://api.openai.com/v1"
    """Any OpenAI-compatible server."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] = "OPENAI_API_KEY"
    """The environment variable that holds the key."""
    usd_per_mtok: Prices | None = None
    """Dollars for a million tokens, at the dearest time of day: `{ input = 0.30, output = 1.20 }`."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """The name under which `max_tokens` is sent. Default: the second for OpenAI, Azure, xAI and Alibaba."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Default: the server's."""
    top_p: Share | None = None
    """Default: the server's."""
    extra: dict[str, Any] = {}
    """More fields for each request's body."""
    allow_hidden_reasoning: bool = False
    """Train on a bare answer even though the server hid the reasoning behind it."""
    tokens_per_minute: Count | None = None
    """A limit to stay under."""
    batch: bool = False
    """Use the Batch API: about half the price, and up to a day a round. Give its prices in `usd_per_mtok`."""

    @model_validator(mode="after")
    def _nothing_escapes_the_budget(self) -> Self:
        address = urlsplit(self.base_url)
        if address.username or address.query:
            raise ValueError("base_url must not hold a key or a query: put the key in the variable api_key_env names")
        if limit := {"max_tokens", "max_completion_tokens"} & self.extra.keys():
            raise ValueError(f"extra must not set {min(limit)}: set max_tokens, and max_tokens_field for its name")
        if owned := {"model", "messages", "n", "best_of", "stream"} & self.extra.keys():
            raise ValueError(f"extra must not set {', '.join(sorted(owned))}: the cost of a request depends on it")
        return self

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.paid.server import Server

        return Server(self, components.config.budget, components.default_template)

    @property
    def label(self) -> str:
        return f"{self.model} at {urlsplit(self.base_url).netloc}"

    @property
    def is_deterministic(self) -> bool:
        return self.extra.get("temperature", self.temperature) == 0

    @property
    def keeps_bare_answers(self) -> bool:
        return self.allow_hidden_reasoning

    @property
    def is_batched(self) -> bool:
        return self.batch

    def price(self, input_tokens: Any, output_tokens: Any) -> Any:
        prices = self.usd_per_mtok
        return (input_tokens * prices.input + output_tokens * prices.output) / 1e6 if prices else 0.0

    @property
    def lacks_prices(self) -> bool:
        return self.usd_per_mtok is None


class HuggingFace(Chat, NamesModel):
    kind: Literal["huggingface"]
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 decodes greedily."""
    device: Device = "auto"
    """`auto` is CUDA, or else a Mac's GPU, or else the CPU."""

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.huggingface import LocalModel

        return LocalModel(self, components.identities[self.role], components.default_template)

    @property
    def label(self) -> str:
        return self.model

    @property
    def is_deterministic(self) -> bool:
        return self.temperature == 0


class Function(Paid):
    kind: Literal["python"]
    function: Code
    """`module:name` of `f(prompt, sample)`, which returns a trace; see docs/extending.md."""
    max_usd_per_call: Dollars | None = None
    """What is reserved for each call. Default: twice the most that the function has reported."""
    concurrency: Count = 1
    """The most calls at once, each on a thread."""

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.paid.function import UserFunction

        return UserFunction(self, components.config.budget, components.config.folder, components.identities[self.role])

    def identity(self, folder: Path, before: Section | None, pinned: str | None) -> str | None:
        return code_identity(self.function, folder)

    def asked(self, prompt: Input, components: Components) -> Messages:
        return as_messages(prompt)

    @property
    def label(self) -> str:
        return self.function


class GoldAnswers(SourceConfig):
    kind: Literal["answers"]

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.local import GoldAnswerWriter

        return GoldAnswerWriter(components.verifier)


# Sections


class OpenAITeacher(Teacher, OpenAI): ...


class HuggingFaceTeacher(Teacher, HuggingFace): ...


class FunctionTeacher(Teacher, Function): ...


class RecordedTeacher(SourceConfig):
    needs_recorded_trace = True

    kind: Literal["recorded"]
    trace: str | None = None
    """The column of traces. The usual names are found unaided."""

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.local import Recorded

        return Recorded(components.verifier)


class BuiltinTeacher(SourceConfig):
    """What a `[problem]` brings."""

    kind: Literal["builtin"] = "builtin"
    slips: bool

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.local import ProblemTeacher

        return ProblemTeacher(components.problem, components.config.seed)

    def max_tries(self, n_prompts: int, delta: float) -> int:
        return 4 if self.slips else 1


class OpenAIReference(Reference, OpenAI): ...


class HuggingFaceReference(Reference, HuggingFace): ...


class FunctionReference(Reference, Function): ...


class GoldReference(Reference, GoldAnswers):
    """What `method = "answer-only"` puts in the place of a reference."""


class SelfReference(Reference):
    is_replaceable = False  # the student's template depends on it
    is_the_student = True

    kind: Literal["self"]

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.local import OwnRollouts

        starts_greedy = components.curriculum.starts_greedy
        return OwnRollouts(components.models, components.config.seed, components.writer, starts_greedy)


class BuiltinReference(Reference):
    is_replaceable = False

    kind: Literal["builtin"]
    coverage: Annotated[float, Field(ge=1)] = 64.0
    """C_seq: the right trace has probability 1/coverage."""
    uncovered: Share = 0.0
    """The share of prompts on which the right trace has no probability at all."""

    def build(self, components: Components) -> TraceWriter:
        from autotune.sources.local import ProblemReference

        return ProblemReference(components.problem, components.config.seed, self.coverage, self.uncovered)


AnyTeacher = OpenAITeacher | RecordedTeacher | HuggingFaceTeacher | FunctionTeacher | GoldAnswers
AnyReference = OpenAIReference | HuggingFaceReference | FunctionReference | SelfReference | BuiltinReference
