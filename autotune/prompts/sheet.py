"""What a file's columns mean: which holds the prompt, the gold answer and the trace."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import polars as pl

from autotune.errors import InputError
from autotune.prompts.cells import read_cells
from autotune.prompts.formats.rows import JSON_PREFIX, fold
from autotune.storage import tables
from autotune.types import Input, Messages
from autotune.verifiers.extract import stated

MAX_PROMPT = 1_000_000  # characters

# For each role: its usual names, and those that are tried only when none of these is there.
USUAL_NAMES = {
    "prompt": (("question", "problem", "prompt", "messages"), ("input", "query", "instruction", "text")),
    "answer": (("answer",), ("final_answer", "gold", "ground_truth", "target", "label")),
    "trace": (("solution", "reasoning"), ("trace", "rationale", "cot")),
    "response": (("response",), ("completion", "output", "prediction")),
    "group": (),
}
_REMEDIES = {"trace": "set teacher.trace to the right one", "response": "name the right one `response`"}

# Patterns for polars, which tests a whole column at once.
_NESTED = rf"^{JSON_PREFIX}[\[{{]"  # a cell that was a list or an object in its file
_TYPED_LIST = r"^\s*\["  # a list that was typed as text, as it must be in CSV
_MARKED = r"####|\\boxed"  # a cell that marks its final answer
_FINAL_NUMBER = r"(?:^|\s)#### *([-$]?[0-9][0-9,./]*)$"  # how a GSM8K solution ends: "... #### 1,200"
_ONLY_THE_ANSWER = r"^(?:####|\$?\\boxed\{[^\n]*\}\$?$)"  # no working before it: "#### 18", "$\boxed{18}$"


class _Chat(NamedTuple):
    """A row of `Sheet.prompts`."""

    prompt: str
    is_chat: bool
    reply: str | None


class Sheet:
    """A prompt file, read by role. `named` gives a role's column where the user has named it."""

    def __init__(self, path: Path, **named: str | None) -> None:
        self.path = path
        self.named = {role: name for role, name in named.items() if name}
        usual = {name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier}
        self.cells = read_cells(path, usual | {fold(name) for name in self.named.values()})

    def __len__(self) -> int:
        return len(self.cells.rows)

    def column(self, role: str) -> str | None:
        """The column that the user named for a role, or else the one with a usual name, if there is one."""
        wanted = self.named.get(role)
        if wanted in self.cells.columns:
            return wanted
        if wanted:
            found = self._column_among(role, {fold(wanted)})
            if found is None:
                self._refuse_columns(role, f"has no column {wanted!r}")
            return found
        taken = {fold(name) for name in self.named.values()}
        for tier in USUAL_NAMES[role]:
            found = self._column_among(role, set(tier) - taken)
            if found is not None:
                return found
        return None

    def has_named(self, role: str) -> bool:
        return fold(self.named.get(role, "")) in map(fold, self.cells.columns)

    def require(self, role: str) -> str:
        column = self.column(role)
        if not column:
            self._refuse_columns(role, f"has no column that looks like the {role}")
        return column

    def text(self, column: str | None) -> pl.Series:
        """As typed, but for line ends. A blank cell is null."""
        if column is None:
            return _nulls(len(self))
        typed = pl.nth(0).str.strip_prefix(JSON_PREFIX).str.replace_all("\r\n", "\n", literal=True)
        unless_blank = pl.when(typed.str.contains(r"\S")).then(typed)
        return self.cells.rows[column].to_frame().select(unless_blank).to_series()

    def refuse(self, faulty: pl.Series | Iterable[int], fault: str) -> None:
        """Raise an error that names the first faulty row, if there is one. `faulty` is a mask, or the rows' indices."""
        rows = faulty.arg_true().to_list() if isinstance(faulty, pl.Series) else list(faulty)
        if rows:
            others = f" {len(rows) - 1:,} more rows have the same fault." if len(rows) > 1 else ""
            raise InputError(f"{self.cells.place(rows[0])}: {fault}{others}")

    @cached_property
    def prompts(self) -> pl.DataFrame:
        """`prompt` and `is_chat`; and `reply`, the assistant's turn where one ends a chat."""
        column = self.require("prompt")
        texts = self.text(column)
        self.refuse(texts.is_null(), f"the prompt in {column} is empty. Fill it in, or remove the row.")
        self.refuse(
            texts.str.len_chars() > MAX_PROMPT, f"the prompt is longer than the limit of {MAX_PROMPT:,} characters."
        )
        prompts = pl.DataFrame({"prompt": texts, "is_chat": False, "reply": _nulls(len(self))})

        chat_pattern = f"{_NESTED}|{_TYPED_LIST}" if fold(column) == "messages" else _NESTED
        chat_rows = self.cells.rows[column].str.contains(chat_pattern).arg_true()
        if chat_rows.is_empty():
            return prompts
        chats = [self._read_chat(i, text) for i, text in zip(chat_rows, texts.gather(chat_rows), strict=True)]
        return prompts.with_columns(
            prompts["prompt"].scatter(chat_rows, [chat.prompt for chat in chats]),
            prompts["is_chat"].scatter(chat_rows, [chat.is_chat for chat in chats]),
            prompts["reply"].scatter(chat_rows, [chat.reply for chat in chats]),
        )

    def inputs(self) -> list[Input]:
        return list(map(tables.unpack, self.prompts["prompt"], self.prompts["is_chat"]))

    def answers(self, required: bool, with_traces: bool) -> pl.DataFrame:
        """`answer` and `trace`. A worked solution gives both, whether it is in the answer's column or the trace's."""
        column = self.column("answer")
        if column:
            answers, traces = self._from_answer_column(column, required, with_traces)
        else:
            answers, traces = self._from_traces(required)
        return pl.DataFrame({"answer": answers, "trace": traces if with_traces else _nulls(len(self))})

    def extras(self, *used: str | None) -> pl.Series:
        """The other columns of each row, as a JSON object."""
        names = sorted(set(self.cells.columns) - set(used))
        if not names:
            return _nulls(len(self))
        objects = []
        for cells in self.cells.rows[names].iter_rows():
            row = {name: _value(cell) for name, cell in zip(names, cells, strict=True)}
            objects.append(json.dumps(row, ensure_ascii=False))
        return pl.Series(objects)

    def _from_answer_column(self, column: str, required: bool, with_traces: bool) -> tuple[pl.Series, pl.Series]:
        """A cell is the answer as it stands, unless it marks one. Then its working can serve as a missing trace."""
        traces = self._traces() if with_traces else _nulls(len(self))
        if required:
            self.refuse(
                self.cells.rows[column].str.contains(_NESTED),
                f"the answer in {column} is a list or an object. Give one answer, or use a python verifier.",
            )
        cells = self.text(column).str.strip_chars()
        is_marked = cells.str.contains(_MARKED)
        marked_answers = _stated_answers(cells, is_marked)
        answers = marked_answers.fill_null(_only_where(~is_marked, cells))
        if required:
            self._refuse_missing_answers(cells, answers)
        is_worked = marked_answers.is_not_null() & ~cells.str.contains(_ONLY_THE_ANSWER)
        return answers, traces.fill_null(_only_where(is_worked, cells))

    def _from_traces(self, required: bool) -> tuple[pl.Series, pl.Series]:
        """With no column of answers, each trace must state its own. A trace of a single word is its own answer."""
        traces = self._traces()
        if required and traces.is_null().all():
            self.require("answer")  # which raises: there is no such column
        cells = traces.str.strip_chars()
        is_one_word = ~cells.str.contains(r"\s")
        answers = _stated_answers(cells, cells.is_not_null()).fill_null(_only_where(is_one_word, cells))
        if required:
            self._refuse_missing_answers(cells, answers)
        return answers, traces

    def _traces(self) -> pl.Series:
        """The trace column; where that is blank, the assistant's turn that ends the row's chat."""
        traces = self.text(self.column("trace"))
        if self.column("prompt"):
            return traces.fill_null(self.prompts["reply"])
        return traces

    def _refuse_missing_answers(self, cells: pl.Series, answers: pl.Series) -> None:
        self.refuse(cells.is_null(), "the answer is empty. Fill it in, or remove the row.")
        self.refuse(
            answers.is_null(),
            "the solution states no final answer. Add an `answer` column, or end it with `#### ANSWER`.",
        )

    def _read_chat(self, i: int, text: str) -> _Chat:
        try:
            turns: Messages = [
                {"role": turn["role"], "content": _content(turn["content"])} for turn in json.loads(text)
            ]
            reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else None
            is_valid = turns[-1]["role"] == "user" and bool(turns[-1]["content"].strip())
        except (ValueError, LookupError, TypeError, RecursionError):
            is_valid = False
        if not is_valid:
            self.refuse([i], 'a chat must be a list of {"role": ..., "content": ...} with a user\'s turn last.')
        prompt, is_chat = tables.pack(turns[0]["content"] if len(turns) == 1 else turns)  # one turn is plain text
        return _Chat(prompt, is_chat, reply)

    def _column_among(self, role: str, folded_names: set[str]) -> str | None:
        """The only column that has one of these names."""
        found = [name for name in self.cells.columns if fold(name) in folded_names]
        if len(found) > 1:
            self._refuse_columns(role, f"could have its {role} in {' or '.join(found)}")
        return found[0] if found else None

    def _refuse_columns(self, role: str, fault: str) -> NoReturn:
        remedy = _REMEDIES.get(role, f"set prompts.{role} to the right one, or rename it")
        listed = ", ".join(name[:60] for name in self.cells.columns[:40])
        raise InputError(f"{self.path} {fault}. Its columns are: {listed}. To go on, {remedy}.")


def _stated_answers(cells: pl.Series, may_state_one: pl.Series) -> pl.Series:
    """The answer that each cell states, or null. Only cells without the usual ending need a Python loop."""
    answers = cells.str.extract(_FINAL_NUMBER)
    others = (may_state_one & answers.is_null()).arg_true()
    if others.is_empty():
        return answers
    return answers.scatter(others, pl.Series([stated(cell) for cell in cells.gather(others)], dtype=pl.String))


def _only_where(mask: pl.Series, cells: pl.Series) -> pl.Series:
    """The cells where the mask is true, and null elsewhere."""
    return cells.zip_with(mask.fill_null(False), _nulls(len(cells)))


def _nulls(length: int) -> pl.Series:
    return pl.repeat(None, length, dtype=pl.String, eager=True)


def _value(cell: str | None) -> Any:
    """A cell with the type that it had in its file."""
    if cell and cell.startswith(JSON_PREFIX):
        return json.loads(cell.removeprefix(JSON_PREFIX))
    return cell


def _content(content: Any) -> str:
    """A turn's content is text, or a list of parts such as {"type": "text", "text": ...}."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
