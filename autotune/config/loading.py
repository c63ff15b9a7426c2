"""From a TOML file and `--set` overrides to a `Config`, or to one message that says what is wrong."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from autotune.config.base import Section
from autotune.config.given_rows import is_table
from autotune.config.run import Config
from autotune.config.shorthand import as_section, with_objects_named
from autotune.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | Path
Overrides = Sequence[str] | Mapping[str, Any]
"""Each is `key.path=value`, where the value is TOML or else plain text; or they are a dict by such keys."""


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    folder, where = Path.cwd(), "The config"
    if isinstance(source, Config):
        values = source.model_dump(mode="json", exclude_none=True)
    elif isinstance(source, Mapping):
        values = {"name": "autotune", **{name: as_section(name, value) for name, value in source.items()}}
    elif isinstance(source, str | Path):
        path = Path(source).expanduser()
        folder, where, values = path.absolute().parent, str(path), {"name": path.stem, **_read(path)}
    else:
        raise InputError('A config is a path or a dict. Rows go inside one: {"prompts": frame, "teacher": ...}.')
    return validated(with_objects_named(overridden(values, overrides)), folder, where)


def validated(values: Mapping[str, Any], folder: Path, where: str) -> Config:
    try:
        return Config.model_validate(values, context={"folder": folder})
    except ValidationError as error:  # not chained: its text would repeat the values, and one may be a key
        raise InputError(f"{where}: " + " ".join(map(_explain, error.errors()))) from None


def overridden(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A section that is given another `kind` loses the keys that only the old one has."""
    changes = list(_changes(overrides))
    result = dict(values)
    for (name, *rest), kind in changes:
        if rest == ["kind"] and isinstance(old := result.get(name), Mapping) and old.get("kind", kind) != kind:
            shared = _keys_of(name, kind)
            result[name] = {key: value for key, value in old.items() if key in shared}
    for path, value in changes:
        result = _with(result, path, value)
    return result


def _changes(overrides: Overrides) -> Iterator[tuple[list[str], Any]]:
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            section = as_section(key, value)
            if isinstance(section, Mapping) and not is_table(section):
                yield from (([*key.split("."), *inner.split(".")], own) for inner, own in section.items())
            else:
                yield key.split("."), value
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"--set takes key.path=value, such as budget.traces=500, and not {override!r}.")
        yield key.strip().split("."), _value(text.strip())


def _keys_of(name: str, kind: Any) -> set[str]:
    """Those that a section of this kind takes."""
    models = list(sections_in(Config.model_fields[name].annotation)) if name in Config.model_fields else []
    own = [model for model in models if kind in get_args(getattr(model.model_fields.get("kind"), "annotation", None))]
    keys = {field.alias or key for model in own or models for key, field in model.model_fields.items()}
    return keys if own else keys - {"function", "database"}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`, without what is unset."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The models that a field may hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `autotune init PROMPTS` writes a config.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Text goes in quotes; 'single' ones keep a \\.") from None


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text or None


def _with(values: Any, path: list[str], value: Any) -> dict[str, Any]:
    table = dict(values) if isinstance(values, Mapping) else {}
    table[path[0]] = _with(table.get(path[0]), path[1:], value) if path[1:] else value
    return {key: kept for key, kept in table.items() if kept is not None}


def _descend(state: tuple[list[str], list[type[Section]]], part: Any) -> tuple[list[str], list[type[Section]]]:
    """Follow one part of an error's location. pydantic puts a union's tag among the keys."""
    keys, models = state
    if len(models) > 1:
        tags = (get_args((m.model_fields.get("kind") or m.model_fields["name"]).annotation) for m in models)
        return keys, [model for model, tag in zip(models, tags, strict=True) if part in tag]
    fields = [model.model_fields[part] for model in models if part in model.model_fields]
    return [*keys, str(part)], [section for field in fields for section in sections_in(field.annotation)]


def _explain(error: Any) -> str:
    start: tuple[list[str], list[type[Section]]] = ([], [Config])
    key = ".".join(reduce(_descend, error["loc"], start)[0])
    context = error.get("ctx", {})
    tag = context.get("discriminator", "").strip("'")
    match error["type"]:
        case "extra_forbidden":
            models = reduce(_descend, error["loc"][:-1], start)[1]
            known = [field.alias or name for model in models for name, field in model.model_fields.items()]
            if error["loc"][-1] in Config.model_fields.keys() - {"name", "folder"}:
                return f"Unknown key {key}: move {error['loc'][-1]} above the first [section]."
            if nearest := difflib.get_close_matches(error["loc"][-1], known, 1):
                return f"Unknown key {key}: did you mean {nearest[0]}?"
            return f"Unknown key {key}: the keys there are {', '.join(known)}."
        case "model_type" | "model_attributes_type":
            return f"{key} is a section: write [{key}] with its keys below it, or --set {key}.KEY=VALUE."
        case "missing":
            return f"{key} is missing: add it."
        case "union_tag_not_found":
            return f"[{key}] needs a {tag}: add it."
        case "union_tag_invalid":
            return f"[{key}] has no {tag} {context['tag']!r}: use {context['expected_tags']}."
        case "value_error":
            return f"{key}: {context['error']}." if key else f"{context['error']}."
        case "string_pattern_mismatch":
            return f"{key} has the wrong form: it must match {context['pattern']}."
    return f"{key} {error['msg'].removeprefix('Input ').removeprefix('String ')}, and is {error['input']!r}."
