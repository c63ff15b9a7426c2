"""A prompt file, read by role, a page at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from autotune.config import Config
from autotune.config.prompts import Prompts
from autotune.config.verifier import VerifierConfig
from autotune.errors import InputError
from autotune.prompts import names
from autotune.prompts.bad_rows import SetAside
from autotune.prompts.cells import Page, nulls, read_cells
from autotune.prompts.conventions import with_conventions
from autotune.prompts.formats.reading import Reading
from autotune.prompts.formats.rows import fold
from autotune.prompts.golds import Golds, verifier_if_chosen
from autotune.prompts.layout import Columns, Layout, question_layout, with_answer_columns
from autotune.prompts.questions import questions_of
from autotune.prompts.template import placeholders
from autotune.protocols import Verifier
from autotune.storage import tables
from autotune.types import Input
from autotune.verifiers import build_verifier, fitting_kind

NEEDS_GOLD = "Use `autotune evaluate RUN FILE` on a file that has them."
_PLAIN_NUMBER = r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$"
_GOLDS_A_PAGE = 1000  # of plain numbers, and of others, that the verifier is chosen by


@dataclass
class Sheet:
    path: Path
    keys: Prompts | None = None  # what the user has said of its columns
    verifier: VerifierConfig = VerifierConfig()  # noqa: RUF009
    like: Layout | None = None  # how the run has read its file so far
    with_traces: bool = False
    trace: str | None = None  # the column, where the user has named it
    response: str | None = None  # the same, for a file that has responses to be graded
    usual_part: str | None = "train"
    set_aside: SetAside | None = None  # where bad rows go, if they are not to be refused
    is_the_runs_own: bool = False
    needs_prompt: bool = True
    needs_gold: bool = True  # unless the verifier does without
    ignores_gold: bool = False  # logs may hold an earlier model's replies, which are no gold

    def __post_init__(self) -> None:
        keys = self.settings = self.keys or Prompts(path=self.path)
        named = {"prompt": keys.prompt, "answer": keys.answer, "group": keys.group, "trace": self.trace}
        reading = Reading(
            usual_names=names.ALL
            | {fold(name) for name in (*named.values(), self.response, *(keys.columns or ())) if name},
            header=keys.columns,
            usual_part=self.usual_part,
            set_aside=self.set_aside,
            is_format_1=bool(self.like and self.like.is_format_1),
        )
        self.cells = read_cells(self.path, reading)
        self.columns = Columns(self.cells, **named, response=self.response)
        self.needs_gold &= self.verifier.needs_gold

    @cached_property
    def question(self) -> Layout:
        """The part of the layout that makes prompts, which is all that `predict` needs."""
        has_prompt = self.needs_prompt or any(map(self.columns.among, names.USUAL_NAMES["prompt"]))
        return question_layout(self.columns, self.settings, self.like) if has_prompt else Layout()

    @cached_property
    def _with_answer_columns(self) -> Layout:
        if self.is_predicted:
            self.columns.named["answer"] = "gold"
            self.columns.taken |= names.PREDICTED - {"prompt"}
        like = replace(self.like, answer="gold") if self.like and self.is_predicted else self.like
        return with_answer_columns(self.columns, self.question, like, self.with_traces)

    @property
    def is_predicted(self) -> bool:
        """A stored run goes on reading its own file as it has, whatever columns that gains."""
        return names.PREDICTED.issubset(self.cells.columns) and not (self.is_the_runs_own and self.like)

    @cached_property
    def layout(self) -> Layout:
        if self.ignores_gold:
            return self.question
        layout = self._with_answer_columns
        if self.needs_gold and self.is_predicted and not self.cells.is_filled["gold"]:
            raise InputError(f"{self.path} is the output of `predict`, with no gold answers. {NEEDS_GOLD}")
        if self.needs_gold and not (layout.answer or layout.trace or self._has_replies()):
            self.columns.refuse("answer", "has no column that looks like the answer")
        if self.like and self.like.decimal and layout.answer == self.like.answer:
            layout = replace(
                layout, answer_is=self.like.answer_is if layout.options else None, decimal=self.like.decimal
            )
        elif not layout.is_format_1:
            layout = with_conventions(self.cells, layout, self.settings, self.verifier, self.needs_gold)
        self.columns.find("group")
        unused = [] if layout.is_format_1 else self.columns.unused()
        doubtful = list(filter(self.columns.may_be_asked, unused))
        if layout.template:  # the user has said what the prompt is, but may have counted on the options being added
            doubtful = [name for tier in names.USUAL_NAMES["options"] for name in self.columns.among(tier)]
        return replace(layout, unused=unused, doubtful=doubtful)

    def gold_column(self) -> str | None:
        """For a file that need not have one."""
        with suppress(InputError):  # several could be it
            return self._with_answer_columns.answer
        return None

    @property
    def gold_may_be_input(self) -> bool:
        """A `target` may be what an answer has to reach, as in Countdown. Only the user's function knows."""
        return bool(self.verifier.function) and self.layout.answer == "target" and not self.layout.is_format_1

    def _has_replies(self) -> bool:
        if self.like and self.like.prompt and not (self.like.answer or self.like.trace):  # as the run has found before
            return True
        return bool(self.question.prompt) and any(self.questions(page)["reply"].count() for page in self.cells.pages)

    def questions(self, page: Page) -> pl.DataFrame:
        if not (self.question.prompt or self.question.template):
            return pl.DataFrame({"prompt": [""] * len(page), "is_chat": False, "reply": nulls(len(page))})
        return questions_of(page, self.question, self.cells)

    def inputs(self) -> list[Input]:
        pages = map(self.questions, self.cells.pages)
        return [tables.unpack(*row) for rows in pages for row in rows.select("prompt", "is_chat").iter_rows()]

    def rows(self, verifier: Verifier | None = None) -> Iterator[tuple[Page, pl.DataFrame]]:
        verifier = verifier or build_verifier(self.verifier, Path.cwd())
        return ((page, self.rows_of(page, verifier)) for page in self.cells.pages)

    def rows_of(self, page: Page, verifier: Verifier) -> pl.DataFrame:
        """`prompt`, `is_chat`, `answer`, `extra`, `group`, and the list of each row's `traces`."""
        rows = self.questions(page)
        if self.ignores_gold:
            empty = dict.fromkeys(("answer", "extra", "group"), nulls(len(page)))
            return rows.drop("reply").with_columns(traces=pl.lit(None, pl.List(pl.String)), **empty)
        golds = Golds(self.cells, self.layout, verifier, self.needs_gold)
        answers, traces = golds.of(page, rows["reply"])
        return rows.drop("reply").with_columns(
            answer=answers,
            traces=traces if self.with_traces else pl.lit(None, pl.List(pl.String)),
            extra=self._extras(page),
            group=page.text(self.columns.find("group")).str.strip_chars(),
        )

    def sample_of_golds(self) -> list[str]:
        """The first of each page, which show what is usual, and distinct ones of each form, which show what is not."""
        golds, found = Golds(self.cells, self.layout, verifier_if_chosen(self.verifier), self.needs_gold), []
        for page in self.cells.pages:
            replies = None if self.layout.answer else self.questions(page)["reply"]
            own = golds.of(page, replies)[0].drop_nulls()
            found.append(own.head(_GOLDS_A_PAGE))
            own = own.filter(~own.is_in(found[-1].implode())).unique(maintain_order=True)
            is_plain = own.str.contains(_PLAIN_NUMBER)
            found += [own.filter(is_plain).head(_GOLDS_A_PAGE), own.filter(~is_plain).head(_GOLDS_A_PAGE)]
        return pl.concat(found).to_list()

    def choose_verifier(self) -> str:
        """The user's kind, or else the one that fits the gold answers."""
        kind = self.verifier.kind or fitting_kind(self.sample_of_golds(), has_options=bool(self.layout.options))
        self.verifier = self.verifier.model_copy(update={"kind": kind})
        return kind

    def notes(self) -> list[str]:
        return [*self.cells.reading.notes, *self.layout.notes()]

    def _extras(self, page: Page) -> pl.Series:
        """The other columns that the verifier reads, as a JSON object for each row."""
        wanted = self.verifier.columns
        if wanted is None:
            wanted = sorted(
                set(self.cells.columns) - {self.layout.prompt, None if self.gold_may_be_input else self.layout.answer}
            )
        elif missing := [name for name in wanted if name not in self.cells.columns]:
            self.columns.refuse("database", f"has no column {missing[0]!r}, which verifier.database names")
        if not wanted:
            return nulls(len(page))
        rows = zip(*map(page.values, wanted), strict=True)
        return pl.Series([json.dumps(dict(zip(wanted, row, strict=True)), ensure_ascii=False) for row in rows])


def sheet_like(
    path: Path, config: Config, like: Layout, set_aside: SetAside | None = None, ignores_gold: bool = False
) -> Sheet:
    """As the run reads its own file; but a file with none of those columns has whole prompts, by a usual name."""
    read = partial(
        Sheet, path, verifier=config.verifier, usual_part=None, set_aside=set_aside, ignores_gold=ignores_gold
    )
    if not (files := config.prompts):
        return read()
    # The layout has the answer's column, and unlike the key it allows for a file that lacks it.
    keys = files.model_copy(update={"group": None, "answer": None})
    sheet = read(keys=keys, like=replace(like, answer=like.answer or files.answer))
    named = [files.prompt or "", *placeholders(files.template or "")]
    if any(named) and not any(map(sheet.cells.named, named)):
        return read(like=Layout(answer=like.answer, is_format_1=like.is_format_1))
    return sheet
