"""What a file's columns mean: which holds the prompt, the gold answer and the trace."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import polars as pl

from autotune.errors import InputError
from autotune.storage import tables
from autotune.storage.prompts.cells import CODED, fold, read_cells
from autotune.types import Input, Messages
from autotune.verifiers.extract import stated

MAX_PROMPT = 1_000_000  # characters

# For each role: its usual names, and those that are tried only when none of these is there.
USUAL = {
    "prompt": (("question", "problem", "prompt", "messages"), ("input", "query", "instruction", "text")),
    "answer": (("answer",), ("final_answer", "gold", "ground_truth", "target", "label")),
    "trace": (("solution", "reasoning"), ("trace", "rationale", "cot")),
    "response": (("response",), ("completion", "output", "prediction")),
    "group": (),
}
_CURES = {"trace": "set teacher.trace to the right one", "response": "name the right one `response`"}


class Sheet:
    """`named` gives a role's column where the user has named it."""

    def __init__(self, path: Path, **named: str | None) -> None:
        self.path, self.named = path, {role: name for role, name in named.items() if name}
        usual = {name for tiers in USUAL.values() for tier in tiers for name in tier}
        self.cells = read_cells(path, usual | set(map(fold, self.named.values())))

    def __len__(self) -> int:
        return len(self.cells.rows)

    def column(self, role: str) -> str | None:
        columns, wanted = self.cells.columns, self.named.get(role)
        if wanted in columns:
            return wanted
        taken = {fold(name) for other, name in self.named.items() if other != role}
        for tier in [(fold(wanted),)] if wanted else USUAL[role]:
            found = [name for name in columns if fold(name) in tier and (wanted or fold(name) not in taken)]
            if len(found) > 1:
                self._refuse_columns(role, f"could have its {role} in {' or '.join(found)}")
            if found:
                return found[0]
        if wanted:
            self._refuse_columns(role, f"has no column {wanted!r}")
        return None

    def has_named(self, role: str) -> bool:
        return fold(self.named.get(role, "")) in map(fold, self.cells.columns)

    def require(self, role: str) -> str:
        return self.column(role) or self._refuse_columns(role, f"has no column that looks like the {role}")

    def text(self, column: str | None) -> pl.Series:
        """As typed, but for line ends. A blank cell is null."""
        if column is None:
            return pl.repeat(None, len(self), dtype=pl.String, eager=True)
        typed = pl.nth(0).str.strip_prefix(CODED).str.replace_all("\r\n", "\n", literal=True)
        return self.cells.rows[column].to_frame().select(pl.when(typed.str.contains(r"\S")).then(typed)).to_series()

    def refuse(self, faulty: pl.Series | Iterable[int], fault: str) -> None:
        """Name the first row that has this fault, if any has."""
        rows = faulty.arg_true().to_list() if isinstance(faulty, pl.Series) else list(faulty)
        if rows:
            others = f" {len(rows) - 1:,} more rows have the same fault." if len(rows) > 1 else ""
            raise InputError(f"{self.cells.place(rows[0])}: {fault}{others}")

    @cached_property
    def prompts(self) -> pl.DataFrame:
        """`prompt` and `is_chat`; and `reply`, the assistant's turn where one ends a chat."""
        column = self.require("prompt")
        texts, raw = self.text(column), self.cells.rows[column]
        self.refuse(texts.is_null(), f"the prompt in {column} is empty. Fill it in, or remove the row.")
        self.refuse(
            texts.str.len_chars() > MAX_PROMPT, f"the prompt is longer than the limit of {MAX_PROMPT:,} characters."
        )
        chats = raw.str.contains(rf"^{CODED}[\[{{]" + (r"|^\s*\[" if fold(column) == "messages" else "")).arg_true()
        prompts = pl.DataFrame({"prompt": texts, "is_chat": False, "reply": self.text(None)})
        if chats.is_empty():
            return prompts
        read = [self._chat(i, text) for i, text in zip(chats, texts.gather(chats), strict=True)]
        return pl.DataFrame(
            [old.scatter(chats, new) for old, new in zip(prompts, zip(*read, strict=True), strict=True)]
        )

    def inputs(self) -> list[Input]:
        return list(map(tables.unpack, self.prompts["prompt"], self.prompts["is_chat"]))

    def answers(self, required: bool, with_traces: bool) -> pl.DataFrame:
        """`answer` and `trace`. A worked solution gives both."""
        column = self.column("answer")
        traces = self.text(self.column("trace") if with_traces or not column else None)
        if self.column("prompt") if with_traces or not column else None:
            traces = traces.fill_null(self.prompts["reply"])
        if required and not column and traces.is_null().all():
            self.require("answer")
        if column and required:
            nested = self.cells.rows[column].str.contains(rf"^{CODED}[\[{{]")
            self.refuse(
                nested, f"the answer in {column} is a list or an object. Give one answer, or use a python verifier."
            )
        cells = (self.text(column) if column else traces).str.strip_chars()
        answers = cells.str.extract(r"(?:^|\s)#### *([-$]?[0-9][0-9,./]*)$")  # the usual ending, without a Python loop
        marked = cells.str.contains(r"####|\\boxed") if column else cells.is_not_null()
        if len(others := (marked & answers.is_null()).arg_true()):
            answers = answers.scatter(others, pl.Series(map(stated, cells.gather(others)), dtype=pl.String))
        is_worked = answers.is_not_null() & ~cells.str.contains(r"^(?:####|\$?\\boxed\{[^\n]*\}\$?$)")
        is_bare = ~marked if column else answers.is_null() & ~cells.str.contains(r"\s")
        answers = answers.fill_null(cells.zip_with(is_bare.fill_null(False), self.text(None)))
        if required:
            self.refuse(cells.is_null(), "the answer is empty. Fill it in, or remove the row.")
            self.refuse(
                answers.is_null(),
                "the solution states no final answer. Add an `answer` column, or end it with `#### ANSWER`.",
            )
        traces = traces.fill_null(cells.zip_with(is_worked.fill_null(False), self.text(None)))
        return pl.DataFrame({"answer": answers, "trace": traces if with_traces else self.text(None)})

    def extras(self, *used: str | None) -> pl.Series:
        """The other columns of each row, as a JSON object."""
        names = sorted(set(self.cells.columns) - set(used))
        if not names:
            return self.text(None)
        rows = ({n: _value(c) for n, c in zip(names, row, strict=True)} for row in self.cells.rows[names].iter_rows())
        return pl.Series([json.dumps(row, ensure_ascii=False) for row in rows])

    def _chat(self, i: int, text: str) -> tuple[str, bool, str | None]:
        try:
            turns: Messages = [
                {"role": turn["role"], "content": _content(turn["content"])} for turn in json.loads(text)
            ]
            reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else None
            is_sound = turns[-1]["role"] == "user" and bool(turns[-1]["content"].strip())
        except (ValueError, LookupError, TypeError, RecursionError):
            is_sound = False
        self.refuse(
            [] if is_sound else [i], 'a chat must be a list of {"role": ..., "content": ...} with a user\'s turn last.'
        )
        return *tables.pack(turns[0]["content"] if len(turns) == 1 else turns), reply

    def _refuse_columns(self, role: str, fault: str) -> NoReturn:
        cure = _CURES.get(role, f"set prompts.{role} to the right one, or rename it")
        listed = ", ".join(name[:60] for name in self.cells.columns[:40])
        raise InputError(f"{self.path} {fault}. Its columns are: {listed}. To go on, {cure}.")


def _value(cell: str | None) -> Any:
    return json.loads(cell[1:]) if cell and cell[0] == CODED else cell


def _content(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
