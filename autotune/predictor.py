"""Trained models answering new prompts. It needs no run folder, so an exported model can carry it."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypedDict

import numpy as np

from autotune import draws
from autotune.components import Components
from autotune.config import Config
from autotune.files import digests, require_digest
from autotune.method.batch import PromptBatch
from autotune.method.records import UNTRAINED
from autotune.method.voting import mixture
from autotune.types import Input, Progress, Prompt, silent
from autotune.verifiers.grader import shown


class Prediction(TypedDict):
    prompt: Input
    answer: str | None  # None where the model stated none
    response: str


@dataclass
class Predictor:
    config: Config
    identities: Mapping[str, str]
    members: Sequence[int]
    folders: Mapping[int, Path | None]

    @cached_property
    def components(self) -> Components:
        return Components(self.config, self.identities, lambda model: self.components.student.load(self.folders[model]))

    def predict(
        self, inputs: Sequence[Input], sample: bool = False, seed: int | None = None, progress: Progress = silent
    ) -> list[Prediction]:
        components, size = self.components, self.components.student.shard_size
        predictions: list[Prediction] = []
        for start in range(0, len(inputs), size):
            shard = inputs[start : start + size]
            # A vote's draws follow the prompt alone. A sample's follow its place too, so that repeats differ.
            ids = [draws.hash64(str(text).encode()) ^ (i if sample else 0) for i, text in enumerate(shard, start)]
            batch = PromptBatch(
                list(map(Prompt, ids, ids, shard)),
                components.models,
                components.verifier,
                self.config.seed if seed is None else seed,
            )
            if sample:
                replies = mixture(batch, self.members, batch.all_rows, np.arange(1), "predict")
            else:
                replies = components.curriculum.rule.vote(batch, self.members)
            rows = zip(
                shard,
                [shown(answer, components.verifier) for answer in replies.answers],
                replies.texts.tolist(),
                strict=True,
            )
            predictions += [{"prompt": prompt, "answer": answer, "response": text} for prompt, answer, text in rows]
            progress(len(predictions), len(inputs))
        return predictions

    def untrained(self) -> Self:
        """The student as it was before the run, without loading it again."""
        before = replace(self, members=[UNTRAINED], folders={UNTRAINED: None})
        before.components.student = self.components.student
        return before

    def save(self, folder: Path) -> None:
        """The models and how they vote, and none of the prompts."""
        folder.mkdir(parents=True)
        for model, source in self.folders.items():
            if source:
                shutil.copytree(source, folder / str(model))
        saved = {
            "config": self.config.model_dump(mode="json", exclude={"student": {"server"}}),
            "identities": self.identities,
            "members": self.members,
            "files": digests(folder),
        }
        (folder / "predictor.json").write_text(json.dumps(saved, indent=1))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / "predictor.json").read_text())
        for name, expected in saved.get("files", {}).items():
            require_digest(folder / name, expected)
        folders = {model: None if model == UNTRAINED else folder / str(model) for model in saved["members"]}
        return cls(Config.model_validate(saved["config"]), saved["identities"], saved["members"], folders)
