"""What a file's columns mean. A run records this when it first reads its file, and keeps to it."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import NoReturn, Self

from autotune.config.prompts import AnswerForm, Prompts
from autotune.errors import InputError
from autotune.prompts import names
from autotune.prompts.cells import Cells, as_text, parsed
from autotune.prompts.formats.rows import fold
from autotune.prompts.options import SCORES, option_columns
from autotune.prompts.template import pieces_of

_SAMPLE_ROWS = 200
_REMEDIES = {
    "prompt": "name the right one with --prompt (in a config, prompts.prompt or prompts.template)",
    "answer": "name the right one with --answer (in a config, prompts.answer)",
    "trace": "set teacher.trace to the right one",
    "response": "name the right one with --response",
    "group": "set prompts.group to the right one",
    "database": "correct that key",
}
_NO_HEADER = "If its first row is not a header, name the columns, as in --set prompts.columns=question,A,B,C,D,answer."


@dataclass(frozen=True)
class Layout:
    prompt: str | None = None  # the question's own column
    template: str | None = None  # in its place
    before: list[str] = field(default_factory=list)  # joined to the question
    after: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # one column of lists, or a column for each option
    system: str | None = None
    tools: str | None = None
    answer: str | None = None
    answer_is: AnswerForm | None = None  # None: gold stands as it is
    decimal: str | None = None
    trace: str | None = None
    unused: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)  # those of them that may be a part of the question
    is_format_1: bool = False  # one column is the prompt and one the answer, each as it stands

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def recorded(cls, text: str) -> Self:
        """Format 1 recorded none."""
        return cls(**json.loads(text)) if text else cls(is_format_1=True)

    def notes(self) -> list[str]:
        if not self.doubtful:
            return []
        return [
            f"The models do not see these columns: {', '.join(self.doubtful[:20])}. If one is a part of the question, "
            "put it in prompts.template."
        ]


class Columns:
    """Finds each role's column. `named` gives it where the user has. A column has one role."""

    def __init__(self, cells: Cells, **named: str | None) -> None:
        self.cells, self.is_format_1 = cells, cells.reading.is_format_1
        self.remedies = dict(_REMEDIES)
        self.named = {role: name for role, name in named.items() if name}
        self.taken = {found for name in self.named.values() if (found := cells.named(name))}
        self.named_trace = None if self.is_format_1 else cells.named(self.named.get("trace", ""))

    def find(self, role: str) -> str | None:
        if wanted := self.named.get(role):
            return self.cells.named(wanted) or self.refuse(role, f"has no column {wanted!r}")
        for tier in names.USUAL_NAMES[role]:
            if role == "answer" and self.named_trace and fold(self.named_trace) in tier:
                return self.named_trace  # the gold answers are the traces
            if found := self.among(tier):
                self.taken.add(chosen := self._one_of(role, found))
                return chosen
        return None

    def require(self, role: str) -> str:
        return self.find(role) or self.refuse(role, f"has no column that looks like the {role}")

    def among(self, usual: Collection[str]) -> list[str]:
        """The columns that have one of these names, any text, and no role yet."""
        known = [name for name in usual if name in names.FORMAT_1 or not self.is_format_1]
        filled = [name for name, is_filled in self.cells.is_filled.items() if is_filled]
        return [name for name in (*filled, *self.cells.nested) if fold(name) in known and name not in self.taken]

    def take(self, usual: Collection[str]) -> list[str]:
        found = [name for one in usual for name in self.among([one])]
        self.taken.update(found)
        return found

    def unused(self) -> list[str]:
        """Of a nested column that is partly used, the other keys."""
        parents = {name.partition(".")[0] for name in self.taken if name not in self.cells.is_filled}
        filled = [name for name, is_filled in self.cells.is_filled.items() if is_filled and name not in parents]
        keys = [
            name
            for name in self.cells.nested
            if fold(name).startswith("question.") and name.partition(".")[0] in parents
        ]
        return [name for name in (*filled, *keys) if name not in self.taken]

    def may_be_asked(self, name: str) -> bool:
        return names.may_be_asked(fold(name), self.is_prose(name))

    def is_prose(self, name: str) -> bool:
        sample = [value for value in self.cells.pages[0].values(name)[:_SAMPLE_ROWS] if isinstance(value, str)]
        return 2 * len({text for text in sample if " " in text}) > len(sample)

    def refuse(self, role: str, fault: str) -> NoReturn:
        remedy = self.remedies.get(role, "rename one, or build the prompt with prompts.template")
        has_header = self.cells.reading.n_usual(self.cells.columns) or self.cells.reading.pads_objects
        advice = "" if has_header or ".json" in self.cells.files[0].name else f" {_NO_HEADER}"
        raise InputError(
            f"{self.cells.path} {fault}. Its columns are: {self.cells.listed()}. To go on, {remedy}.{advice}"
        )

    def _one_of(self, role: str, found: list[str]) -> str:
        """Of several, one that says all that the others do. For a prompt, that may be more."""
        if len(found) == 1:
            return found[0]
        texts = {name: list(map(_said, self.cells.pages[0].values(name)[:_SAMPLE_ROWS])) for name in found}
        for name, own in texts.items():
            pairs = (pair for other in texts.values() for pair in zip(other, own, strict=True))
            if all(part in whole if role == "prompt" else part == whole for part, whole in pairs):
                return name
        self.refuse(role, f"could have its {role} in {' or '.join(found)}")


def _said(value: object) -> str:
    """A cell's text, or that of a chat's turns before its reply."""
    if isinstance(turns := parsed(value), list) and all(isinstance(turn, dict) for turn in turns):
        return "\n".join(as_text(turn.get("content")) for turn in turns if turn.get("role") != "assistant")
    return as_text(value).strip()


def question_layout(columns: Columns, keys: Prompts, like: Layout | None) -> Layout:
    """Which columns make the prompt: those of `like`, if this file has its question."""
    cells = columns.cells
    if keys.template:
        used = [column for _, column in pieces_of(keys.template, cells) if column]
        options = columns.find("options") if any(fold(name) in names.ALL for name in used) else None
        columns.taken = (columns.taken - {options}) | set(used)
        # Columns of options stand under the template's own labels, so only the user can say what gold names.
        series = [name for name in option_columns(cells.columns) if name in used and keys.answer_is]
        layout = Layout(template=keys.template, options=[options] if options and options in used else series)
    elif like and like.prompt and cells.named(like.prompt):
        return _as_before(columns, like)
    elif columns.is_format_1:
        return Layout(prompt=columns.require("prompt"), is_format_1=True)
    else:
        prompt = columns.require("prompt")
        twins = (
            columns.take(names.USUAL_NAMES["prompt"][1]) if "prompt" not in columns.named and "." not in prompt else []
        )
        before = [name for name in twins if fold(name) not in names.CHATS] + columns.take(names.BEFORE)
        listed = columns.find("options")
        options_found = (
            [listed] if listed else [name for name in option_columns(cells.columns) if name not in columns.taken]
        )
        layout = Layout(prompt, before=before, after=columns.take(names.AFTER), options=options_found)
        columns.taken.update(options_found)
    if like and like.template:
        return _as_before(columns, like)
    return replace(layout, system=columns.find("system"), tools=columns.find("tools"))


def _as_before(columns: Columns, like: Layout) -> Layout:
    def own(name: str | None, is_needed: bool = True) -> str | None:
        found = columns.cells.named(name) if name else None
        if name and is_needed and not found:
            raise InputError(
                f"{columns.cells.path} has no column {name!r}, which is a part of this run's prompts. "
                f"Add it, empty if need be. The file's columns are: {columns.cells.listed()}."
            )
        columns.taken.add(found or "")
        return found

    def each(names: list[str]) -> list[str]:
        return [found for name in names if (found := own(name))]

    return Layout(
        own(like.prompt),
        like.template,
        before=[found for name in like.before if (found := own(name, fold(name) in names.BEFORE))],
        after=each(like.after),
        options=each(like.options),
        system=own(like.system),
        tools=own(like.tools),
        is_format_1=like.is_format_1,
    )


def with_answer_columns(columns: Columns, layout: Layout, like: Layout | None, with_traces: bool) -> Layout:
    """With no column of answers, the traces must state them."""

    def kept(name: str | None) -> str | None:
        found = columns.cells.named(name) if name else None
        columns.taken.add(found or "")
        return found

    answer = kept(like.answer) if like else None
    trace = kept(like.trace) if like else None
    is_in_traces = (
        like and like.prompt and not like.answer and (trace or not like.trace) and layout.prompt == like.prompt
    )
    if not answer and not is_in_traces:
        if "answer" not in columns.named:  # BIG-Bench's `target` may be a paragraph, and TriviaQA's `answer` an object
            answer = next((name for name in layout.options if fold(name) == SCORES), None)
            answer = answer or (kept("answer.value") if "answer.aliases" in columns.cells.nested else None)
        answer = answer or columns.find("answer") or (columns.find("option's answer") if layout.options else None)
    if not trace and (with_traces or not answer):
        trace = columns.find("trace")
    return replace(layout, answer=answer, trace=trace if with_traces or not answer else None)
