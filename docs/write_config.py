"""Print docs/config.md from the config's models: `make docs`."""

import json
from typing import get_args

from pydantic.fields import FieldInfo

from autotune import config
from autotune.config.base import Section
from autotune.config.loading import sections_in

INTRODUCTION = """\
# Config

<!-- Written by `make docs` from autotune/config/. -->

A config is a TOML file. Paths are relative to it. `--set key.path=value` overrides a key, and `--set key.path=` unsets
it. It needs `[student]`, and either `[problem]`, or `[prompts]` with `[teacher]` or `[reference]`."""


def row(name: str, field: FieldInfo) -> str:
    unset = field.default is None or field.default == {} or name == "folder"
    default = "required" if field.is_required() else "" if unset else f"`{json.dumps(field.default)}`"
    return f"| `{field.alias or name}` | {'' if name == 'name' else default} | {field.description} |"


def section(title: str, model: type[Section]) -> None:
    """Required keys come first."""
    fields = sorted(model.model_fields.items(), key=lambda item: not item[1].is_required())
    rows = [row(name, field) for name, field in fields if field.description]
    print(f"\n## {title}\n")
    print("\n".join(["| key | default | meaning |", "|---|---|---|", *rows]) if rows else "It has no other keys.")


print(INTRODUCTION)
section("Top level", config.Config)
for table, field in config.Config.model_fields.items():
    models = list(sections_in(field.annotation))
    for model in models:
        tag = "name" if table == "problem" else "kind"
        choice = f' `{tag} = "{get_args(model.model_fields[tag].annotation)[0]}"`' if len(models) > 1 else ""
        section(f"`[{table}]`{choice}", model)
