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
from autotune.method.batch import PromptBatch, Replies
from autotune.method.confidence import answer_with_confidence
from autotune.method.records import UNTRAINED
from autotune.method.voting import mixture
from autotune.types import Bools, Input, Progress, Prompt, silent
from autotune.verifiers.grader import shown


class Prediction(TypedDict):
    prompt: Input
    answer: str | None  # None where the model stated none
    response: str
    confident: bool  # it is among the answers whose error is certified


@dataclass
class Predictor:
    config: Config
    identities: Mapping[str, str]
    members: Sequence[int]
    folders: Mapping[int, Path | None]
    threshold: float | None = None  # of confidence, from which answers are certified: 0 for all, and None for none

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
                list(map(Prompt, ids, ids, shard, strict=True)),
                components.models,
                components.verifier,
                self.config.seed if seed is None else seed,
            )
            replies, is_certified = self._answer(batch, sample)
            rows = zip(
                shard,
                [shown(answer, components.verifier) for answer in replies.answers],
                replies.texts.tolist(),
                is_certified.tolist(),
                strict=True,
            )
            predictions += [
                {"prompt": prompt, "answer": answer, "response": text, "confident": sure and answer is not None}
                for prompt, answer, text, sure in rows
            ]
            progress(len(predictions), len(inputs))
        return predictions

    def _answer(self, batch: PromptBatch, sample: bool) -> tuple[Replies, Bools]:
        """No certificate speaks of a sample. Confidence may cost rollouts, so it is scored only where it decides."""
        rule, n = self.components.curriculum.rule, len(batch.prompts)
        if sample:
            return mixture(batch, self.members, batch.all_rows, np.arange(1), "predict"), np.zeros(n, bool)
        if not self.threshold:
            return rule.vote(batch, self.members), np.full(n, self.threshold is not None)
        replies, confidence = answer_with_confidence(batch, rule, self.members)
        return replies, confidence >= self.threshold

    def untrained(self) -> Self:
        """The student as it was before the run, without loading it again."""
        before = replace(self, members=[UNTRAINED], folders={UNTRAINED: None}, threshold=None)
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
            "threshold": self.threshold,
            "files": digests(folder),
        }
        (folder / "predictor.json").write_text(json.dumps(saved, indent=1))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / "predictor.json").read_text())
        for name, expected in saved.get("files", {}).items():
            require_digest(folder / name, expected)
        folders = {model: None if model == UNTRAINED else folder / str(model) for model in saved["members"]}
        return cls(
            Config.model_validate(saved["config"]),
            saved["identities"],
            saved["members"],
            folders,
            saved.get("threshold"),
        )
