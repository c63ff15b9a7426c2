"""The objects that a config describes, each built when it is first needed: some take seconds to import."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from autotune import config as settings
from autotune.config import Config
from autotune.curricula import Curriculum, build_curriculum
from autotune.plugins import fingerprint
from autotune.problems import Automaton, Problem, build_problem
from autotune.protocols import Generator, Model, Student, Verifier
from autotune.revisions import revision_of
from autotune.sources import local
from autotune.sources.source import Source
from autotune.verifiers import build_verifier


def identify(config: Config, before: Config | None, pinned: Mapping[str, str]) -> dict[str, str]:
    """What a name alone does not fix. A run keeps to the Hub revisions that it started with."""
    identities = {}
    for name in ("student", "teacher", "reference", "verifier"):
        section = getattr(config, name)
        if isinstance(section, settings.HuggingFaceStudent | settings.HuggingFace):
            is_same = all(
                getattr(getattr(before, name, None), key, 0) == getattr(section, key) for key in ("model", "revision")
            )
            identities[name] = revision_of(section.model, pinned[name] if is_same else section.revision)
        elif function := getattr(section, "function", None):
            identities[name] = fingerprint(function, config.folder)
    return identities


@dataclass
class Parts:
    config: Config
    identities: Mapping[str, str]
    models: Callable[[int], Model]  # the run's, by the round that trained them
    first_epsilon: float | None = None  # the run's, if it has begun

    @cached_property
    def curriculum(self) -> Curriculum:
        return build_curriculum(self.config, self.first_epsilon)

    @cached_property
    def problem(self) -> Problem:
        assert self.config.problem
        return build_problem(self.config.problem, self.config.seed)

    @cached_property
    def verifier(self) -> Verifier:
        return build_verifier(self.config.verifier, self.config.folder)

    @cached_property
    def source(self) -> Source:
        return Source(self.config, self._generator(), self.verifier)

    @cached_property
    def student(self) -> Student:
        match own := self.config.student:
            case settings.TableStudent():
                from autotune.students.table import TableStudent

                assert isinstance(self.problem, Automaton)
                return TableStudent(self.problem)
            case settings.TransformerStudent():
                from autotune.students.transformer import TransformerStudent

                return TransformerStudent(own, self.config.seed)
            case settings.HuggingFaceStudent():
                from autotune.students.huggingface import HuggingFaceStudent

                # A student that is its own reference has to be asked for an answer that the verifier can read.
                asked = self._template if isinstance(self.config.reference, settings.SelfReference) else None
                pinned = {"revision": self.identities["student"], "template": own.template or asked}
                return HuggingFaceStudent(own.model_copy(update=pinned))
            case settings.PythonStudent():
                from autotune.students.python import PythonStudent

                return PythonStudent(own.class_, self.config.folder)

    @property
    def _template(self) -> str:
        return f"{{prompt}}\n\nThink step by step. {self.verifier.instruction}"

    def _generator(self) -> Generator:
        config, identity = self.config, self.identities.get("teacher") or self.identities.get("reference", "")
        if config.method == "answer-only":
            return local.GoldAnswers()
        match own := config.source:
            case None:
                return local.BuiltinTeacher(self.problem, config.seed)
            case settings.RecordedTeacher():
                return local.Recorded()
            case settings.BuiltinReference():
                return local.BuiltinReference(self.problem, config.seed, own)
            case settings.SelfReference():
                return local.Student(self.models, config.seed)
            case settings.Function():
                return local.Function(own.function, config.folder, identity)
            case settings.HuggingFace():
                from autotune.sources.huggingface import HuggingFace

                return HuggingFace(own.model_copy(update={"template": own.template or self._template}), identity)
            case settings.OpenAI():
                from autotune.sources.server import build_server

                return build_server(own.model_copy(update={"template": own.template or self._template}), config)
