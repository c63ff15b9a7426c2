"""What a config in Python may hold besides a file's values: rows, functions and classes, alone or in a section."""

import os
from collections.abc import Mapping
from typing import Any

from autotune.config.given_rows import is_table, store_rows
from autotune.config.user_objects import spec_of
from autotune.config.verifier import named_verifier
from autotune.errors import InputError
from autotune.homes import home

_FILE_KEYS = ("path", "holdout", "owned", "unlabelled")
_CODE_KEYS = {"verifier": "function", "teacher": "function", "reference": "function", "student": "class"}


def as_section(name: str, value: Any) -> Any:
    """`prompts=frame` is short for `prompts={"path": frame}`, and `verifier=f` for a section that names `f`."""
    if value is None or (isinstance(value, Mapping) and not is_table(value)):
        return value
    if name == "prompts":
        return {"path": value}
    if name == "verifier" and isinstance(value, str):
        return named_verifier(value)
    if name in _CODE_KEYS and (callable(value) or hasattr(value, "generate")):
        return {"kind": "python", _CODE_KEYS[name]: value}
    return value


def with_objects_named(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rows become a file in the home, and code a `module:name`."""
    named = {name: as_section(name, value) for name, value in values.items()}
    if isinstance(prompts := named.get("prompts"), Mapping):
        given = {key: prompts[key] for key in _FILE_KEYS if _is_object(prompts.get(key))}
        named["prompts"] = {**prompts, **{key: store_rows(rows, home() / "inputs") for key, rows in given.items()}}
    for name, key in _CODE_KEYS.items():
        if isinstance(section := named.get(name), Mapping) and _is_object(code := section.get(key)):
            if hasattr(code, "save_pretrained"):
                raise InputError(
                    f'Save the {name} with save_pretrained, and give {{"kind": "huggingface", "model": FOLDER}}.'
                )
            named[name] = {"kind": "python", **section, key: spec_of(code)}
    return named


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | os.PathLike | int | float | None)
