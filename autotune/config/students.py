"""The kinds of `[student]`. To register one, add its section here and to `AnyStudent`.

Each `build` imports what it needs, since torch takes seconds to import and most commands never use it.
"""

from abc import abstractmethod
from datetime import date
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from autotune.config.base import Code, Count, Device, NamesModel, Section, Template
from autotune.errors import InputError
from autotune.importing import without_collecting

if TYPE_CHECKING:
    from autotune.components import Components
    from autotune.protocols import Student


class StudentConfig(Section):
    is_quick: ClassVar[bool] = False  # its shards cost less than sending them to a worker, and are the same anywhere
    is_pretrained: ClassVar[bool] = False

    retries: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Samples on each failure before the teacher is paid; 0 turns self-training off. The default suits the kind."""

    def retries_or(self, default: int) -> int:
        return default if self.retries is None else self.retries

    @property
    def learns_gold_answers(self) -> bool:
        return False

    @abstractmethod
    def build(self, components: Components) -> Student: ...

    @property
    def runs_outside_code(self) -> bool:
        """Using it imports the user's code or calls a server, which an audit does only when asked to."""
        return False


class TableConfig(StudentConfig):
    is_quick = True

    kind: Literal["table"]

    def build(self, components: Components) -> Student:
        from autotune.problems import Automaton
        from autotune.students.table import TableStudent

        assert isinstance(components.problem, Automaton)
        return TableStudent(components.problem)


class NeuralConfig(StudentConfig):
    context_length: Count | None = None
    """The most tokens in a prompt and its trace. Longer examples are counted and left out."""
    max_new_tokens: Count | None = None
    """The longest reply. By default it follows the longest trace trained on."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. The default suits the kind."""
    passes: Count | None = None
    """Over the new traces in each round. The default suits the kind, and makes more passes over fewer traces."""
    batch_size: Count | None = None
    """Traces in a training step. It does not affect memory. The default suits the kind."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Train in less memory, more slowly. `auto` does so for long batches; running out of memory always turns it on."""
    device: Device = "auto"
    """`auto` is CUDA, or else a Mac's GPU, or else the CPU."""


class TransformerConfig(NeuralConfig):
    kind: Literal["transformer"]

    def build(self, components: Components) -> Student:
        with without_collecting():
            from autotune.students.transformer import TransformerStudent

        return TransformerStudent(self, components.config.seed)


class HuggingFaceConfig(NeuralConfig, NamesModel):
    is_pretrained = True

    kind: Literal["huggingface"]
    lora_rank: Count = 16
    """The rank of the adapter."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the base weights. `auto` is bfloat16 where the device has it. The adapter is trained in float32."""
    template_arguments: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], bool | int | str] = {}
    """Variables for the model's chat template, such as `{enable_thinking = false}`."""
    server: Annotated[str, Field(pattern=r"^https?://[^@?]+$")] | None = None
    """The `/v1` URL of a vLLM server to roll the student out on; see docs/operating.md."""
    template: Template | None = None
    """The user's turn, with `{prompt}` in it. Default: the bare prompt, or the teachers' default with `self`."""
    gold_answers: bool = False
    """Also learn the pool's gold answers. This saves traces, but a loose epsilon leaves reasoning less sound."""

    @property
    def learns_gold_answers(self) -> bool:
        return self.gold_answers

    def build(self, components: Components) -> Student:
        with without_collecting():
            from autotune.students.huggingface import HuggingFaceStudent

        # A student that writes its own traces has to be asked for an answer that the verifier can read.
        teaches_itself = components.config.source.is_the_student
        default = components.default_template if teaches_itself else None
        pinned = {"revision": components.identities["student"], "template": self.template or default}
        day = components.identities.get("date")
        today = date.fromisoformat(day) if day else None
        return HuggingFaceStudent(self.model_copy(update=pinned), today, teaches_itself)

    @property
    def runs_outside_code(self) -> bool:
        return self.server is not None


class PythonConfig(StudentConfig):
    kind: Literal["python"]
    class_: Code = Field(alias="class")
    """`module:Name` of your class; see docs/extending.md."""

    def build(self, components: Components) -> Student:
        from autotune.students.python import PythonStudent

        student = PythonStudent(self.class_, components.config.folder)
        if self.retries and student.load(None).evidence is None:
            raise InputError(f"student.retries needs samples: give {self.class_} a method `sample`, or remove the key.")
        return student

    @property
    def runs_outside_code(self) -> bool:
        return True


AnyStudent = HuggingFaceConfig | TransformerConfig | TableConfig | PythonConfig
