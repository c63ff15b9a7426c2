"""A run's model and traces, in forms that other tools read."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.commands.load import Tuned, load
from autotune.commands.pyfunc import register_pyfunc, save_pyfunc
from autotune.commands.writing import write_rows
from autotune.config import students
from autotune.errors import InputError
from autotune.method.records import Plan
from autotune.method.voting import GreedyRule
from autotune.results.replies import last_rejected, with_gold
from autotune.results.wording import at_most, percent
from autotune.sources.judging import judge
from autotune.sources.trace_set import LEARNED
from autotune.steps.inputs import to_query, usable_keys
from autotune.storage.run import Run
from autotune.storage.spending import unfinished_log
from autotune.types import Input, Request, as_messages, split_tools
from autotune.verifiers.grader import Grader, shown

_CARD = """\
---
{front}tags: [autotune]
---

# {name}

Trained by AutoTune with the `{method}` method, on {n_cot:,} teacher traces and {n_reference:,} reference rollouts.

## Certificate

Its error is at most **{bound:.2%}**, {verdict} the target of {epsilon:.2%}. It failed {n_wrong:,} of {n_holdout:,}
held-out prompts, and this is the one-sided Clopper-Pearson bound at level {level:.3g} (delta = {delta} over all looks).

The bound speaks of greedy decoding, judged by the `{verifier}` verifier, on {population}, and of nothing else.
The prompts have the digest `{digest}`, and the run's record ends with the digest `{head}`.
{share}
## Use

{usage}
"""

_SHARE = """
## Certified share

It answers **{share}** of prompts with at most **{bound}** error, out of the same delta. Those are the prompts on which
it states an answer with a confidence of at least `{threshold!r}`. Send the rest to the teacher.
"""

_USAGE = """\
The last answer that a reply states is the model's. Keep to this folder's chat template and generation config.
Its confidence is the probability of the whole reply, with the token that ends it.

```python
{code}```
"""
_PYFUNC_USAGE = """\
`mlflow.pyfunc.load_model(FOLDER).predict(prompts)` gives each prompt's `answer`, and `confident`: whether it is among
those whose error is certified. Confidence is the probability of a model's whole reply or, where it has none, the share
of its samples that agree. A vote has the mean over its members, with 0 for those that answer otherwise.
"""


def export(
    run: str | Path,
    *,
    model: str | Path | None = None,
    merged: bool = False,
    pyfunc: str | Path | None = None,
    register: str | None = None,
    traces: str | Path | None = None,
    uncovered: str | Path | None = None,
) -> dict[str, Any]:
    """Write each of these that is given, and say what was written. docs/serving.md describes them."""
    if not (model or pyfunc or traces or uncovered) or (merged and not model) or (register and not pyfunc):
        raise InputError(
            "Give --model DIR [--merged], --pyfunc DIR [--register NAME], --traces FILE or --uncovered FILE."
        )
    tuned, made = load(run), dict[str, Any]()
    if model:
        export_model(tuned, Path(model), merged)
        made["model"] = str(model)
    if pyfunc:
        uri = export_pyfunc(tuned, Path(pyfunc), register)
        made |= {"pyfunc": str(pyfunc)} | ({"registered": uri} if uri else {})
    if traces:
        made |= {"traces": str(traces), "n_traces": export_traces(tuned.run, Path(traces))}
    if uncovered:
        made |= {"uncovered": str(uncovered), "n_uncovered": export_uncovered(tuned.run, Path(uncovered))}
    return made


def export_traces(run: Run, path: Path) -> int:
    """The bought and owned traces, as the conversations that TRL trains on and `owned` reads back."""
    trace_set = run.trace_set
    found = [
        (trace_set.inputs[key], trace, trace_set.writers.get(key, "owned"), key not in trace_set.unverified)
        for key in usable_keys(run)
        if key in trace_set.bought or key in trace_set.owned  # the student's own may be lucky, and cost nothing
        for trace in trace_set.traces_of(key)
    ]
    rows, verifier = [], run.components.verifier
    has_unlabelled = bool(trace_set.unverified) or any(edition.n_unlabelled for edition in run.history.editions)
    for prompt, trace, writer, is_verified in [*found, *_unrecorded_traces(run)]:
        messages, tools = split_tools([*as_messages(prompt), {"role": "assistant", "content": trace}])
        answer = shown(verifier.find(trace), verifier)
        row: dict[str, Any] = {"messages": messages, "answer": answer, "writer": writer}
        row |= {"verified": is_verified} if has_unlabelled else {}
        # As text in Parquet, whose structs would give each tool the parameters of all the others.
        rows.append(row | {"tools": json.dumps(tools) if path.suffix == ".parquet" else tools} if tools else row)
    return write_rows(rows, path)


def _unrecorded_traces(run: Run) -> list[tuple[Input, str, str, bool]]:
    """Those that a query which is still going on, or was interrupted, has bought so far."""
    plan = run.history.open_round.get(Plan)
    if not (isinstance(plan, Plan) and run.history.is_querying):
        return []
    prompts = {prompt.key: prompt for prompt in to_query(run, plan).prompts}
    received = [
        (Request(prompts[key], sample), reply, writer)
        for (key, sample), replies in unfinished_log(run).received.items()
        for writer, reply in replies.items()
    ]
    judged = judge(
        [(request, reply) for request, reply, _ in received], Grader(run.components.verifier), run.config.source
    )
    return [
        (request.prompt.input, reply.text, writer, one.outcome == "kept")
        for (request, reply, writer), one in zip(received, judged, strict=True)
        if one.outcome in LEARNED
    ]


def export_uncovered(run: Run, path: Path) -> int:
    """The prompts that got no verified trace. A teacher that answers otherwise than gold hints at a wrong label."""
    rows = [
        {
            "prompt": row["prompt"],
            "answer": row["gold"],
            "outcome": row["outcome"],
            "stated": row["answer"],
            "response": row["text"],
        }
        for row in with_gold(run, last_rejected(run, run.trace_set.uncovered | run.trace_set.put_off))
    ]
    return write_rows(rows, path)


def export_model(tuned: Tuned, folder: Path, merged: bool) -> None:
    """A PEFT adapter, or with `merged` a folder for plain transformers. A from-scratch student is always the latter."""
    run, predictor = tuned.run, tuned.predictor
    instead = "Export it with --pyfunc DIR: an MLflow model that answers as `predict` does."
    if not isinstance(run.config.student, students.NeuralConfig):
        raise InputError(f"A {run.config.student.kind} student is not a Hugging Face model. {instead}")
    if len(predictor.folders) > 1 or not isinstance(predictor.components.curriculum.rule, GreedyRule):
        raise InputError(f"This run's model is a vote of {len(predictor.members)}, which is not one folder. {instead}")
    [source] = predictor.folders.values()
    is_adapter = not merged and isinstance(run.config.student, students.HuggingFaceConfig)
    if is_adapter and source is None:
        raise InputError(
            "The run's model is the untrained student, so there is no adapter. Use --merged, or the base model."
        )
    with _new_folder(folder) as draft:
        student: Any = predictor.components.student
        code = student.export(source, draft, merged=not is_adapter)
        (draft / "README.md").write_text(model_card(tuned, _USAGE.format(code=code)), encoding="utf-8")


def export_pyfunc(tuned: Tuned, folder: Path, register: str | None = None) -> str | None:
    """An MLflow model in `folder`. With `register`, it also becomes a version of that registered model."""
    with _new_folder(folder) as draft:
        save_pyfunc(tuned, model_card(tuned), draft)
    return register_pyfunc(tuned, folder, register) if register else None


def model_card(tuned: Tuned, usage: str = _PYFUNC_USAGE) -> str:
    run, result, look, scored = tuned.run, tuned.result, tuned.certificate.look, tuned.certificate.scored
    base = getattr(run.config.student, "model", "")
    share = ""
    if threshold := result.confidence_threshold:
        bound = at_most(result.confident_error_bound)
        share = _SHARE.format(share=percent(result.confident_share), bound=bound, threshold=threshold)
    return _CARD.format(
        front=f"base_model: {json.dumps(base)}\n" if base and not Path(base).is_absolute() else "",
        **{name: getattr(result, name) for name in ("name", "method", "n_cot", "n_reference", "delta")},
        bound=scored.error_bound,
        verdict="which meets" if result.certified else "which does **not** meet",
        epsilon=result.epsilon,
        n_wrong=scored.n_wrong,
        n_holdout=look.n_holdout,
        level=look.look_delta,
        verifier=run.config.verifier.kind or "exact",
        population=result.population,
        digest=run.history.editions[look.edition].digest,
        head=run.journal.steps[-1].digest,
        share=share,
        usage=usage.strip(),
    )


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yield a path to make; it becomes `folder` if the block succeeds."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".export") as scratch:
        yield Path(scratch) / "model"
        (Path(scratch) / "model").replace(folder)
