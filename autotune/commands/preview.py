"""One row as the student, the teacher and the verifier will see it, so that a misreading shows before it costs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.components import Components
from autotune.prompts.sheet import Sheet
from autotune.sources.local import completed
from autotune.types import Messages, Prompt, as_messages
from autotune.verifiers.sql import QUERY

_FORMS = {"label": "label", "text": "text", "index": "number from 0", "position": "number from 1"}


@dataclass
class Preview:
    student: Messages
    teacher: Messages | None  # None where no model is asked
    trace: str | None  # what is recorded in its place
    verifier: str
    gold: str | None
    reading: list[str]  # where these came from in the file


def preview(components: Components, prompts: Sequence[Prompt], sheet: Sheet | None) -> Preview:
    """Of the first prompt; the others show what is usual."""
    config, prompt = components.config, prompts[0]
    is_recorded = config.source.needs_recorded_trace and prompt.trace
    own_template = components.default_template if config.source.is_the_student else None
    return Preview(
        student=as_messages(prompt.input, getattr(config.student, "template", None) or own_template),
        teacher=config.source.asked(prompt.input, components),
        trace=completed(prompt.trace or "", prompt.answer, components.verifier) if is_recorded else None,
        verifier=config.verifier.function or config.verifier.kind or "exact",
        gold=prompt.answer,
        reading=[*_columns(sheet), *_doubts(sheet, prompts)] if sheet else [],
    )


def _columns(sheet: Sheet) -> Iterator[str]:
    layout = sheet.layout
    parts = [layout.system, layout.tools, *layout.before, layout.prompt, *layout.after, *layout.options]
    yield f"The prompt is made of {'prompts.template' if layout.template else ' + '.join(filter(None, parts))}."
    if layout.answer or sheet.needs_gold:
        how = f", as an option's {_FORMS[layout.answer_is]}" if layout.answer_is else ""
        how += ", with a decimal comma" if layout.decimal == "," else ""
        stated_in = f"what {layout.trace or 'the last turn'} states"
        yield f"The gold answer is {f'in {layout.answer}' if layout.answer else stated_in}{how}."
    if harmless := [name for name in layout.unused if name not in layout.doubtful]:
        yield f"Not used: {', '.join(harmless[:20])}."


def _doubts(sheet: Sheet, prompts: Sequence[Prompt]) -> Iterator[str]:
    kind, golds = sheet.verifier.kind, [prompt.answer or "" for prompt in prompts]
    is_asked = (re.search(rf"\b{re.escape(prompt.answer or '')}\b", str(prompt.input)) for prompt in prompts)
    if kind in ("number", "math") and all(is_asked):
        yield (
            f"Each gold answer stands in its prompt. If {sheet.layout.answer or 'it'} is an input, and not the answer, "
            "check replies with your own function: --verifier module:name (in a config, verifier.function)."
        )
    if kind == "exact" and all(gold.isdecimal() for gold in golds):
        yield "The gold answers are compared as text, so 7 is not 007. If they are numbers: --verifier number."
    if kind != "sql" and all(map(QUERY.match, golds)):
        yield "The gold answers look like SQL. To compare rows: --verifier sql --set verifier.database=FILE."
