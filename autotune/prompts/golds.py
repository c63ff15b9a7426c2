"""A page's gold answers and recorded traces."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from autotune.config.verifier import VerifierConfig
from autotune.prompts.cells import NESTED, Cells, Page, as_text, nulls, only_where, parsed, without_nulls
from autotune.prompts.chats import read_chat
from autotune.prompts.formats.rows import JSON_PREFIX, fold
from autotune.prompts.layout import Layout
from autotune.prompts.names import SEVERAL_TRACES
from autotune.prompts.options import SCORES, letter_of, options_of
from autotune.protocols import Verifier
from autotune.verifiers import build_verifier
from autotune.verifiers.extract import extract, stated
from autotune.verifiers.json_answers import canonical, json_answer
from autotune.verifiers.thinking import without_thinking

# Patterns for polars, which tests a whole column at once.
_MARKED = r"####|\\boxed"  # a cell that marks its final answer
_SAYS_ANSWER = r"(?i)\banswer(?:\**:| is\b)|<answer>|<tool_call>"
_FINAL_NUMBER = r"(?:^|\s)#### *([-$]?[0-9][0-9,./]*)$"  # how a GSM8K solution ends: "... #### 1,200"
_ONLY_THE_ANSWER = r"^(?:####|\$?\\boxed\{[^\n]*\}\$?$)"  # no working before it: "#### 18", "$\boxed{18}$"
COMMA_NUMBER = r"^[-+−]?[€$£]?(?:[0-9]+|[1-9][0-9]{0,2}(?:[. \u00a0\u202f][0-9]{3})+)(?:,[0-9]+)?(?: ?[%€]| \pL+)?$"


def verifier_if_chosen(settings: VerifierConfig) -> Verifier | None:
    return build_verifier(settings, Path.cwd()) if settings.kind else None


class Golds:
    """`verifier` is None while it is still to be chosen. Unless gold is `required`, any cell will do, or none."""

    def __init__(self, cells: Cells, layout: Layout, verifier: Verifier | None, required: bool) -> None:
        self.cells, self.layout, self.verifier, self.required = cells, layout, verifier, required
        self.is_structured = bool(verifier and verifier.is_structured)

    def of(self, page: Page, replies: pl.Series | None) -> tuple[pl.Series, pl.Series]:
        """Each row's answer and list of traces. A worked solution gives both, whichever column it is in."""
        traces = self._traces(page, replies)
        if self.layout.answer:
            cells = self._cells(page)
            answers, worked = (cells, nulls(len(page))) if self.is_structured else self._from_cells(cells)
            traces = traces.fill_null(_as_lists(worked))
        else:
            cells = traces.list.first().str.strip_chars()
            answers = self._from_traces(cells)
        if self.required:
            fault = "the answer is empty. Fill it in, or move the row to a file that prompts.unlabelled names."
            page.refuse(cells.is_null(), fault)
            advice = (
                "Add an `answer` column, end it with `#### ANSWER`, or choose a verifier for whole answers (text, sql)."
            )
            page.refuse(answers.is_null(), f"the solution states no final answer. {advice}")
        if self.layout.answer_is:
            answers = self._as_letters(page, answers)
        return answers, traces

    def _cells(self, page: Page) -> pl.Series:
        column, raw = self.layout.answer, page.raw(self.layout.answer)
        cells = page.text(column).str.strip_chars()
        if self.layout.decimal == ",":
            with_point = cells.str.replace_all("[. \u00a0\u202f]([0-9]{3})", "${1}").str.replace(",", ".")
            cells = with_point.zip_with(
                (cells.str.contains(COMMA_NUMBER) & ~raw.str.starts_with(JSON_PREFIX)).fill_null(False), cells
            )
        typed_list = r"""^\[(?:'[^']*'|"[^"]*")\]$|^\[?\{'"""  # ['40'] or {'a': 1}, as pandas writes them in CSV
        typed_list += r"|^\{" if fold(column or "") == SCORES else ""
        nested = (raw.str.contains(NESTED) | cells.str.contains(typed_list)).arg_true()
        if nested.is_empty() or not self.required or self.layout.is_format_1:
            return cells
        values = page.values(column)
        return cells.scatter(nested, pl.Series([self._nested(page, i, values[i]) for i in nested], dtype=pl.String))

    def _nested(self, page: Page, i: int, value: Any) -> str | None:
        if self.is_structured and isinstance(value, str) and not value.lstrip("[").startswith("{'"):
            return value.strip()
        value = parsed(value)
        if fold(self.layout.answer or "") == SCORES:
            return max(without_nulls(value), key=value.get)
        if isinstance(value, str):  # it only looked like one
            return value.strip()
        if self.layout.options and isinstance(value, list) and all(len(as_text(item)) == 1 for item in value):
            return ", ".join(map(as_text, value)) or None
        if not self.is_structured and isinstance(value, list) and not any(isinstance(v, dict | list) for v in value):
            if len(distinct := list(dict.fromkeys(map(as_text, value)))) > 1:
                page.refuse(
                    [i],
                    f"the answer in {self.layout.answer} is a list. For its first item, use --answer "
                    f"{self.layout.answer}.0; for the whole list, the json verifier; for any item, a python verifier.",
                )
            return distinct[0].strip() or None if distinct else None
        return self._as_json(value)

    def _as_json(self, value: Any) -> str:
        """A typed table gives each call the arguments of all, as nulls. In any other object a null may be meant."""
        items = value if isinstance(value, list) else [value]
        are_calls = all(isinstance(item, dict) and item.keys() & {"arguments", "function"} for item in items)
        return json.dumps(without_nulls(value) if are_calls else value, ensure_ascii=False, default=str)

    def _from_cells(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        """A cell is the answer as it stands, unless it marks one. Then its working can serve as a missing trace."""
        is_marked = cells.str.contains(_MARKED) & ~cells.str.contains(r'(?s)^\[?\{\s*".*\}\]?$')  # but not JSON
        may_state_one = is_marked
        if self.required and not self.layout.is_format_1:
            may_state_one |= cells.str.contains(_SAYS_ANSWER) & ~cells.str.contains(r"^[\[{]")
        found = _stated_answers(cells, may_state_one, _marked_answer)
        is_worked = found.is_not_null() & ~cells.str.contains(_ONLY_THE_ANSWER)
        return found.fill_null(only_where(~is_marked, cells)), only_where(is_worked, cells)

    def _from_traces(self, cells: pl.Series) -> pl.Series:
        """A trace of a few words is its own answer."""
        if self.verifier and self.is_structured:
            return pl.Series([cell and self.verifier.find(cell) for cell in cells], dtype=pl.String)
        if self.required and not self.layout.is_format_1:
            return _stated_answers(cells, cells.is_not_null(), lambda cell: _marked_answer(cell) or _bare_answer(cell))
        found = _stated_answers(cells, cells.is_not_null(), stated if self.layout.is_format_1 else _marked_answer)
        return found.fill_null(only_where(~cells.str.contains(r"\s"), cells))

    def _traces(self, page: Page, replies: pl.Series | None) -> pl.Series:
        """The trace column; where that is blank, the assistant's turn that ends the row's chat."""
        column = self.layout.trace
        texts = page.text(column)
        traces = _as_lists(texts if replies is None else texts.fill_null(replies))
        if self.layout.is_format_1 or not page.raw(column).str.contains(NESTED).any():
            return traces
        rows = zip(page.values(column), traces.to_list(), strict=True)
        listed = [self._listed(value) if isinstance(value, list | dict) else plain for value, plain in rows]
        return pl.Series(listed, dtype=pl.List(pl.String))

    def _listed(self, value: list[Any] | dict[str, Any]) -> list[str] | None:
        """A list holds several traces, the steps of one, or an assistant's turn."""
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            are_several = (
                fold(self.layout.trace or "") in SEVERAL_TRACES or sum(bool(stated(item)) for item in value) > 1
            )
            return [item for item in (value if are_several else ["\n".join(value)]) if item.strip()] or None
        try:
            return [read_chat([{"role": "user", "content": "?"}, *value])[1] or ""]
        except ValueError:
            return [self._as_json(value)]

    def _as_letters(self, page: Page, answers: pl.Series) -> pl.Series:
        form = self.layout.answer_is
        assert form
        letters = answers.to_list()
        for i, (gold, options) in enumerate(zip(answers.to_list(), options_of(page, self.layout.options), strict=True)):
            if gold and options and isinstance(options, list):
                letters[i] = letter_of(gold, options, form)
                if letters[i] is None:
                    fault = (
                        f"the gold answer {gold!r:.80} is not the {form} of any of the row's {len(options)} options."
                    )
                    page.refuse([i], f"{fault} Correct it, or set prompts.answer_is (label, text, index or position).")
        return pl.Series(letters, dtype=pl.String)


def _as_lists(texts: pl.Series) -> pl.Series:
    return texts.to_frame("text").select(pl.when(pl.col("text").is_not_null()).then(pl.concat_list("text"))).to_series()


def _marked_answer(text: str) -> str | None:
    """It may be a tool call, or an object or array that ends the text. An object's `answer` is a short answer."""
    value = json_answer(text) if text.endswith(("}", "]", "```", "</tool_call>")) else None
    if value and value.startswith(("{", "[")) and '"' in value and (spelled := canonical(value)):
        has_field = "answer" in json.loads(spelled)
        return (stated(value) or value) if has_field else value
    return stated(text)


def _bare_answer(text: str) -> str | None:
    return without_thinking(text).strip() if extract(text) else None


def _stated_answers(cells: pl.Series, may_state_one: pl.Series, find: Callable[[str], str | None]) -> pl.Series:
    """The answer that each cell states, or null. Only cells without the usual ending need a Python loop."""
    answers = cells.str.extract(_FINAL_NUMBER)
    others = (may_state_one & answers.is_null()).arg_true()
    if others.is_empty():
        return answers
    return answers.scatter(others, pl.Series([find(cell) for cell in cells.gather(others)], dtype=pl.String))
