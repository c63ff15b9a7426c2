"""A first config for a prompt file."""

import json
import math
import os
from pathlib import Path

from autotune.errors import InputError
from autotune.method.bounds import most_wrong
from autotune.method.certificate import look_delta
from autotune.prompts.distinct import text_ids
from autotune.prompts.formats.rows import fold
from autotune.prompts.sheet import Sheet
from autotune.verifiers import fitting_kind

_RECORDED = """kind = "recorded"  # the file's own traces, each counted when it is asked for"""
_SERVER = """kind = "openai"  # any OpenAI-compatible server; `autotune plan --pilot 20` tries it
base_url = "https://api.deepseek.com/v1"
model = "deepseek-flash"  # it shows its reasoning, which OpenAI's and Google's models hide
api_key_env = "DEEPSEEK_API_KEY"  # the variable that holds the key
usd_per_mtok = { input = 0.30, output = 1.20 }  # at peak hours; check these against today's prices"""

_CONFIG = """\
# `autotune plan {file}` checks this and spends nothing; `autotune run {file}` runs it.
epsilon = {epsilon}  # the target error; {why}

[prompts]
path = {path}  # {n:,} distinct prompts
{columns}

[teacher]
{teacher}

[student]
kind = "huggingface"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough for a laptop; any causal LM will do

[verifier]
kind = "{kind}"  # exact, number, math, choice or python

[budget]  # never passed; raise it and run again to go on
traces = {traces}
{usd}"""


def init(prompts: Path, destination: Path) -> str:
    if destination.exists():
        raise InputError(f"{destination} exists already. Remove it, or name another file with --output.")
    sheet = Sheet(prompts)
    n = text_ids(sheet.prompts["prompt"]).n_unique()
    answers = sheet.answers(required=True, with_traces=True)
    has_traces = 2 * answers["trace"].null_count() < len(answers)
    if n < 3:
        raise InputError(f"{prompts} has {n} distinct prompts, and a run needs three at the very least. Add more.")
    columns = [f"{role} = {_quoted(name)}" for role in ("prompt", "answer") if (name := sheet.column(role))]
    if unseen := [name for name in sheet.cells.columns if fold(name) in ("choices", "options", "context", "passage")]:
        columns.append(
            f"# Models see the prompt alone. If they need {_quoted(unseen[0])}, put it in the prompt's text."
        )
    epsilon = certifiable(n)
    text = _CONFIG.format(
        file=destination.name,
        epsilon=epsilon or 0.5,
        why="the tightest that this many prompts certify with ease"
        if epsilon
        else "this file is too small to certify it",
        path=_quoted(str(prompts) if prompts.is_absolute() else os.path.relpath(prompts, destination.parent)),
        n=n,
        columns="\n".join(columns),
        teacher=_RECORDED if has_traces else _SERVER,
        kind=fitting_kind(answers["answer"].unique().to_list()),
        traces=min(1000, n),
        usd="" if has_traces else "usd = 5.0\n",
    )
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(text, encoding="utf-8")
    return text


def certifiable(n_prompts: int) -> float | None:
    """The least round epsilon that a model with half that error would pass at its first look."""
    for epsilon in (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5):
        n = min(max(500, math.ceil(40 / epsilon)), max(1, n_prompts // 5))
        if most_wrong(n, look_delta(0.05, 1), epsilon) >= n * epsilon / 2:
            return epsilon
    return None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
