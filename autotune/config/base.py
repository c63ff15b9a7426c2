"""What the config's sections are made of."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo

from autotune.config.revisions import revision_of
from autotune.config.user_code import fingerprint


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath(Path((info.context or {}).get("folder", ".")).absolute() / path.expanduser()))


def is_hub_dataset(path: Path) -> bool:
    return str(path).startswith("hf:")


def _file_or_hub_dataset(path: Path, info: ValidationInfo) -> Path:
    return path if is_hub_dataset(path) else _beside_config(path, info)


def _folder_or_hub_name(model: str, info: ValidationInfo) -> str:
    local = _beside_config(Path(model), info)
    return str(local) if info.context and local.is_dir() else model


def one_of(registry: Mapping[str, str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in registry:
            raise ValueError(f"there is no {name!r}: use {', '.join(registry)}")
        return name

    return AfterValidator(check)


File = Annotated[Path, AfterValidator(_beside_config)]
Location = Annotated[Path, AfterValidator(_file_or_hub_dataset)]
ModelName = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_hub_name)]
Code = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]
Template = Annotated[str, Field(pattern=r"\{prompt\}")]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0)]
Dollars = Annotated[float, Field(ge=0)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, serialize_by_alias=True
    )

    def identity(self, folder: Path, before: Section | None, pinned: str | None) -> str | None:
        """What the section's names stand for today. `pinned` is what those of `before` stood for in this run."""
        return None


class NamesModel(Section):
    model: ModelName
    """A causal LM: its name on the Hub, or a folder."""
    revision: str | None = None
    """The Hub revision. A run keeps to the one that it started with."""

    def identity(self, folder: Path, before: Section | None, pinned: str | None) -> str:
        is_same = isinstance(before, NamesModel) and (before.model, before.revision) == (self.model, self.revision)
        return revision_of(self.model, pinned if is_same else self.revision)


def code_identity(function: str | None, folder: Path) -> str | None:
    return fingerprint(function, folder) if function else None
