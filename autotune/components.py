"""The objects that a config describes, each built when it is first needed: some take seconds to import."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from autotune.config import Config
from autotune.curricula import Curriculum, build_curriculum
from autotune.problems import Problem, build_problem
from autotune.protocols import Model, Student, Verifier
from autotune.sources.keys import template_with
from autotune.sources.source import Source
from autotune.verifiers import build_verifier


def pinned_identities(config: Config, before: Config | None, pinned: Mapping[str, str]) -> dict[str, str]:
    """What a name alone does not fix: Hub revisions, which a run keeps to, and the user's code."""
    identities = {}
    for name in ("student", "teacher", "reference", "verifier"):
        section = getattr(config, name)
        if section and (found := section.identity(config.folder, getattr(before, name, None), pinned.get(name))):
            identities[name] = found
    # The day that a chat template states. A run that version 0.1 began has none, and keeps that version's prompts.
    if "student" in identities and (day := pinned.get("date") if before else date.today().isoformat()):
        identities["date"] = day
    return identities


@dataclass
class Components:
    config: Config
    identities: Mapping[str, str]
    models: Callable[[int], Model]  # the run's, by the round that trained them
    first_config: Config | None = None  # the run's, if it has begun

    @property
    def began_with(self) -> Config:
        return self.first_config or self.config

    @cached_property
    def curriculum(self) -> Curriculum:
        return build_curriculum(self.config, self.began_with.epsilon)

    @cached_property
    def problem(self) -> Problem:
        assert self.config.problem
        return build_problem(self.config.problem, self.config.seed)

    @cached_property
    def verifier(self) -> Verifier:
        return build_verifier(self.config.verifier, self.config.folder)

    @cached_property
    def source(self) -> Source:
        settings = self.config.source
        return Source(settings, settings.build(self), self.verifier, self.writer, self.config.delta)

    @cached_property
    def student(self) -> Student:
        return self.config.student.build(self)

    @property
    def writer(self) -> str:
        return writer_of(self.config, self.identities)

    @property
    def default_template(self) -> str:
        """It asks for reasoning, and for an answer in a form that the verifier reads."""
        return template_with(self.verifier.instruction)


def writer_of(config: Config, identities: Mapping[str, str]) -> str:
    return config.source.writer(identities.get(config.source.role))
