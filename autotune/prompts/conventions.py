"""How a file writes its gold answers, which only all of them together can show."""

from collections import Counter
from dataclasses import replace
from typing import get_args

import polars as pl

from autotune.config.prompts import AnswerForm, Prompts
from autotune.config.verifier import VerifierConfig
from autotune.errors import InputError
from autotune.prompts.cells import Cells
from autotune.prompts.formats.rows import JSON_PREFIX
from autotune.prompts.golds import COMMA_NUMBER, Golds, verifier_if_chosen
from autotune.prompts.layout import Layout
from autotune.prompts.options import letter_of, options_of
from autotune.protocols import Verifier

_EITHER_MARK = r"^[^0-9]*[1-9][0-9]{0,2}[.,][0-9]{3}(?:[^0-9.,]|$)"  # 2,125 and 2.125
_POINT_NUMBER = r"^[-+−]?[€$£]?(?:[0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:\.[0-9]+)?(?: ?[%€]| \pL+)?$"


def with_conventions(cells: Cells, layout: Layout, keys: Prompts, verifier: VerifierConfig, needs_gold: bool) -> Layout:
    """What the user's keys say, and otherwise what the gold answers show."""
    form, has_golds = keys.answer_is, layout.answer and needs_gold
    if layout.options and has_golds and not form:
        form = _answer_form(cells, layout, verifier_if_chosen(verifier))
        if form == "text" and verifier.kind not in (None, "choice"):  # this verifier judges the text itself
            form = None
    is_numeric = has_golds and not layout.options and verifier.kind in (None, "number", "math")
    decimal = keys.decimal or (_decimal_mark(cells, layout) if is_numeric else ".")
    return replace(layout, answer_is=form if layout.options else None, decimal=decimal)


def _answer_form(cells: Cells, layout: Layout, verifier: Verifier | None) -> AnswerForm | None:
    """The way of naming an option that fits the most gold answers, if any fits one."""
    forms: tuple[AnswerForm, ...] = get_args(AnswerForm)
    golds = Golds(cells, replace(layout, answer_is=None), verifier, required=True)
    fits, n_rows, do_differ = Counter[AnswerForm](), 0, False
    for page in cells.pages:
        for gold, options in zip(golds.of(page, None)[0], options_of(page, layout.options), strict=True):
            if options and isinstance(options, list):
                n_rows += 1
                letters = {form: letter_of(gold, options, form) for form in forms}
                fits.update(form for form in forms if letters[form])
                do_differ |= letters["text"] != (letters["index"] or letters["position"])
    if not fits:
        return None
    best = max(forms, key=fits.__getitem__)  # the first of equals
    if best == "text" and do_differ and n_rows in (fits["index"], fits["position"]):
        raise InputError(
            f"{cells.path}: each gold answer could be an option's text or its number. "
            'Set prompts.answer_is to "text", "index" (from 0) or "position" (from 1).'
        )
    if best == "text" and n_rows < sum(map(len, cells.pages)):  # the other rows' answers are text, so these stay so
        return None
    return best


def _decimal_mark(cells: Cells, layout: Layout) -> str:
    """A comma where the gold answers are numbers that only make sense with one."""
    raw = pl.concat(
        [page.raw(layout.answer).filter(page.raw(layout.answer).str.len_bytes() < 64) for page in cells.pages]
    )
    typed = raw.filter(~raw.str.starts_with(JSON_PREFIX)).str.strip_chars()
    marked = typed.filter(typed.str.contains(r"[0-9][.,][0-9]"))
    fit_comma, fit_point = marked.str.contains(COMMA_NUMBER), marked.str.contains(_POINT_NUMBER)
    n_comma, n_point = (fit_comma & ~fit_point).sum(), (fit_point & ~fit_comma).sum()
    is_all_numbers = typed.str.contains(COMMA_NUMBER).all()  # otherwise 2,5 may be a list
    if n_comma and not n_point and (is_all_numbers or cells.reading.has_semicolons):
        return ","
    unclear = marked.filter(fit_comma & fit_point & marked.str.contains(_EITHER_MARK))
    if cells.reading.has_semicolons and bool(n_comma) == bool(n_point) and len(unclear):
        raise InputError(
            f"{cells.path} is parted by semicolons, as files with a decimal comma are, so its gold answer "
            f'{unclear[0]} could be either of two numbers. Set prompts.decimal to "," or ".".'
        )
    return "."
