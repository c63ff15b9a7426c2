"""Print docs/config.md from the config's models: `make docs`."""

import json
from typing import get_args

from pydantic.fields import FieldInfo

from autotune import config
from autotune.config.base import Section
from autotune.config.loading import sections_in

INTRODUCTION = """\
# Config

<!-- Written by `make docs` from autotune/config.py. -->

A config is a TOML file. Paths are relative to it. `--set key.path=value` overrides a key, and `--set key.path=` unsets
it. It needs `[student]`, and either `[problem]`, or `[prompts]` with `[teacher]` or `[reference]`."""


def row(name: str, field: FieldInfo) -> str:
    unset = field.default is None or field.default == {} or name == "folder"
    default = "required" if field.is_required() else "" if unset else f"`{json.dumps(field.default)}`"
    return f"| `{field.alias or name}` | {'' if name == 'name' else default} | {field.description} |"


def section(title: str, model: type[Section], described: dict[tuple, str]) -> None:
    rows = {name: row(name, field) for name, field in model.model_fields.items() if field.description}
    print(f"\n## {title}")
    for earlier in dict.fromkeys(described[key] for key in rows.items() if key in described):
        keys = [f"`{name}`" for name, text in rows.items() if described.get((name, text)) == earlier]
        print(f"\nAs in {earlier}: {', '.join(keys)}.")
    if new := [key for key in rows.items() if key not in described]:
        print("\n| key | default | meaning |\n|---|---|---|", *(text for _, text in new), sep="\n")
    elif not rows:
        print("\nIt has no other keys.")
    described |= dict.fromkeys(new, title)


print(INTRODUCTION)
seen: dict[tuple, str] = {}
section("Top level", config.Config, seen)
for table, field in config.Config.model_fields.items():
    models = list(sections_in(field.annotation))
    for model in models:
        tag = "name" if table == "problem" else "kind"
        choice = f' `{tag} = "{get_args(model.model_fields[tag].annotation)[0]}"`' if len(models) > 1 else ""
        section(f"`[{table}]`{choice}", model, seen)
