"""A first config for a prompt file."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.commands.briefing import briefing
from autotune.commands.preview import Preview, preview
from autotune.components import Components
from autotune.config.base import is_hub_dataset
from autotune.config.loading import overridden, validated
from autotune.config.verifier import named_verifier
from autotune.errors import InputError
from autotune.method.bounds import most_wrong
from autotune.method.certificate import look_delta
from autotune.prompts.distinct import read_prompts
from autotune.prompts.edition import open_sheet
from autotune.prompts.sheet import Sheet
from autotune.prompts.spill import Texts
from autotune.storage import tables

_FIRST_LINE = "# `autotune plan {file}` checks this and spends nothing; `autotune run {file}` runs it."
_STUDENT = {"kind": "huggingface", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_RECORDED = {"kind": "recorded"}
_SERVER = {
    "kind": "openai",
    "base_url": "https://api.deepseek.com/v1",
    "model": "deepseek-flash",
    "api_key_env": "DEEPSEEK_API_KEY",
    "usd_per_mtok": {"input": 0.30, "output": 1.20},
}
_COMMENTS = {  # by the start of the line that they end
    'kind = "recorded"': "the file's own traces, each counted when it is asked for",
    'kind = "openai"': "any OpenAI-compatible server; `autotune plan --pilot 20` tries it",
    'model = "deepseek-flash"': "it shows its reasoning, which OpenAI's and Google's models hide",
    "api_key_env": "the variable that holds the key",
    "usd_per_mtok": "at peak hours; check these against today's prices",
    f'model = "{_STUDENT["model"]}"': "small enough for a laptop; any causal LM will do",
    "[verifier]": "exact, number, math, choice, text, json, sql or python",
    "[budget]": "never passed; raise it and run again to go on",
}


@dataclass
class Written:
    path: str
    config: str
    preview: Preview
    notes: list[str]


def init(
    prompts: Path,
    destination: Path,
    prompt: str | None = None,
    answer: str | None = None,
    verifier: str | None = None,
    overrides: Sequence[str] = (),
) -> Written:
    """`prompt` is a column, or a template if it has a placeholder."""
    if destination.exists():
        raise InputError(f"{destination} exists already. Remove it, or name another file with --output.")
    is_fixed = prompts.is_absolute() or is_hub_dataset(prompts)
    files = {
        "path": str(prompts) if is_fixed else os.path.relpath(prompts, destination.parent),
        "template" if prompt and "{" in prompt else "prompt": prompt and prompt.replace("\\n", "\n"),
        "answer": answer,
    }
    draft = {"prompts": files, "teacher": _RECORDED, "student": _STUDENT, "verifier": named_verifier(verifier)}
    # Only the keys that say how the file is read count here: which teacher the others are for depends on the file.
    early = [one for one in overrides if one.lstrip().startswith(("prompts.", "verifier.", "teacher.trace"))]
    has_logs = "unlabelled" in overridden({}, overrides).get("prompts", {})  # for which nothing is recorded
    early = [one for one in early if not one.lstrip().startswith("prompts.unlabelled")]
    reader = _components(overridden(draft, early), destination).config
    sheet = open_sheet(reader, reader, None)
    draft["verifier"] = {"kind": sheet.choose_verifier()} | named_verifier(verifier)
    components, texts = _components(overridden(draft, early), destination), Texts()
    index = read_prompts(sheet, components.verifier, texts, ignores_spelling=True)
    if (n := index["text_id"].n_unique()) < 3:
        raise InputError(f"{prompts} has {n} distinct prompts, and a run needs three at the very least. Add more.")

    files |= {"answer": sheet.layout.answer} | ({} if sheet.layout.template else {"prompt": sheet.layout.prompt})
    values: dict[str, Any] = {"epsilon": certifiable(n) or 0.5, **draft, "budget": {"traces": min(1000, n)}}
    has_traces = 2 * index["has_trace"].sum() > len(index) and not has_logs
    values |= _source(sheet, n, overridden({}, overrides), has_traces)
    values = overridden(values, overrides)
    shown = preview(_components(values, destination), tables.prompts_of(texts.whole(index.head(256))), sheet)
    text = _as_toml(values, destination.name, n)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(text, encoding="utf-8")
    return Written(str(destination), text, shown, sheet.notes())


def _source(sheet: Sheet, n_prompts: int, user_keys: Mapping[str, Any], has_traces: bool) -> dict[str, Any]:
    """What takes the place of the recorded teacher and its budget, if anything does."""
    if "reference" in user_keys:
        return {"teacher": None, "budget": {}}
    teacher = user_keys.get("teacher", {})
    needs_server = not has_traces or {"base_url", "model"} & teacher.keys()
    if teacher.get("kind", "openai" if needs_server else "recorded") != "openai":
        return {}
    budget = {"traces": min(1000, n_prompts), "usd": 5.0}
    return {"teacher": _SERVER | {"system": briefing(sheet, n_prompts)}, "budget": budget}


def _as_toml(values: Mapping[str, Any], file_name: str, n_prompts: int) -> str:
    comments = _COMMENTS | {"path": f"{n_prompts:,} distinct prompts", "epsilon": "the target error"}
    if not (usual := certifiable(n_prompts)):
        comments["epsilon"] += "; this file is too small to certify it"
    elif values["epsilon"] == usual:
        comments["epsilon"] += "; the tightest that this many prompts certify with ease"
    lines = [_FIRST_LINE.format(file=file_name), *(_commented(line, comments) for line in _lines(values))]
    return "\n".join(lines) + "\n"


def _components(values: Mapping[str, Any], destination: Path) -> Components:
    config = validated({"name": destination.stem, **values}, destination.absolute().parent, "The new config")
    return Components(config, {}, lambda _: NotImplemented)


def certifiable(n_prompts: int) -> float | None:
    """The least round epsilon that a model with half that error would pass at its first look."""
    for epsilon in (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5):
        n = min(max(500, math.ceil(40 / epsilon)), max(1, n_prompts // 5))
        if most_wrong(n, look_delta(0.05, 1), epsilon) >= n * epsilon / 2:
            return epsilon
    return None


def _lines(values: Mapping[str, Any]) -> Iterator[str]:
    sections = {name: value for name, value in values.items() if isinstance(value, Mapping)}
    yield from _pairs({key: value for key, value in values.items() if key not in sections})
    for name, section in sections.items():
        yield from ("", f"[{name}]", *_pairs(section))


def _pairs(table: Mapping[str, Any]) -> list[str]:
    keys = {key: key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _inline(key) for key in table}
    return [f"{keys[key]} = {_inline(value)}" for key, value in table.items() if value is not None]


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _commented(line: str, comments: Mapping[str, str]) -> str:
    return next((f"{line}  # {comment}" for start, comment in comments.items() if line.startswith(start)), line)
