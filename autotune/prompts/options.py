"""Multiple choice: a row's options in any of their usual forms, and which of them a gold answer names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from autotune.config.prompts import AnswerForm
from autotune.prompts.cells import Page, as_text, parsed
from autotune.prompts.formats.rows import fold
from autotune.verifiers.simple import letter
from autotune.verifiers.text import single_spaced

SCORES = "target_scores"  # BIG-Bench: each option with its score, which makes it the gold answer too

_COLUMN = re.compile(r"(?P<stem>(?:option|choice|answer|ans|op|sol|ending)_?|)(?P<label>[a-j]|\d)")  # A, option_1
_OWN_LABEL = re.compile(r"\s*[(\[]?(?P<label>[A-Za-z]) ?[).:\]]\s*(?=\S)")  # "(A) Paris", "a) Paris"


class Option(NamedTuple):
    label: str  # in the file. Models see letters.
    text: str


def option_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Columns that are named as one series, such as A to D or option1 to option4."""
    series: dict[str, dict[str, str]] = {}
    for name in names:
        if (found := _COLUMN.fullmatch(fold(name))) and (found["stem"] or found["label"].isalpha()):
            series.setdefault(found["stem"], {})[found["label"]] = name
    for columns in series.values():
        labels = "".join(sorted(columns))
        fewest = 4 if "a" in columns.values() else 2  # a, b and c are as often the terms of a sum
        if len(labels) >= fewest and any(
            order.startswith(labels) for order in ("abcdefghij", "0123456789", "123456789")
        ):
            return tuple(columns[label] for label in labels)
    return ()


def options_of(page: Page, columns: Sequence[str]) -> list[list[Option] | str]:
    """For each row. Options that are written out as one text stay that."""
    if len(columns) > 1:
        rows = zip(*(page.text(name).to_list() for name in columns), strict=True)
        return [[Option(name[-1], text) for name, text in zip(columns, row, strict=True) if text] for row in rows]
    found = []
    for i, value in enumerate(page.values(columns[0])):
        try:
            found.append(_listed(parsed(value)))
        except LookupError, TypeError, ValueError:
            fault = f"{columns[0]} must be a list of 2 to 26 options, or of labels with their texts."
            page.refuse([i], f"{fault} Correct it, or build the prompt with prompts.template.")
    return found


def _listed(value: Any) -> list[Option] | str:
    if isinstance(value, str) or not value:
        return as_text(value or None).strip() or []
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}  # a typed table pads with nulls
    if isinstance(value, dict) and "text" in value:
        pairs = list(zip(value.get("label") or ascii_uppercase, value["text"], strict=False))
    elif isinstance(value, dict) and all(isinstance(score, int | float) for score in value.values()):
        is_scored = not all(len(key) == 1 for key in value) or set(value.values()) <= {0, 1}
        # Sorted, since the right one is often listed first.
        pairs = list(zip(ascii_uppercase, sorted(value), strict=False)) if is_scored else list(value.items())
    elif isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value[0], dict):
        pairs = [
            (option.get("label", option.get("key", "")), option.get("text", option.get("value"))) for option in value
        ]
    else:
        pairs = list(zip(ascii_uppercase, _without_own_labels(list(map(as_text, value))), strict=False))
    n_options = len(value["text"] if isinstance(value, dict) and "text" in value else value)
    if len(pairs) < 2 or n_options > len(ascii_uppercase) or any(text is None for _, text in pairs):
        raise ValueError
    return [Option(as_text(label), as_text(text)) for label, text in pairs]


def _without_own_labels(texts: list[str]) -> list[str]:
    found = [match for match in map(_OWN_LABEL.match, texts) if match]
    if "".join(match["label"].upper() for match in found) != ascii_uppercase[: len(texts)]:
        return texts
    return [text[match.end() :] for text, match in zip(texts, found, strict=True)]


def written_out(options: list[Option] | str, question: str = "") -> str:
    """Nothing, if the question has them already."""
    if isinstance(options, str):
        return "" if options in question else options
    is_lettered = all(re.search(rf"\b{label}[).:\]]", question) for label in "AB") if question else False
    if is_lettered and all(option.text in question for option in options):
        return ""
    return "\n".join(f"{label}. {option.text.strip()}" for label, option in zip(ascii_uppercase, options, strict=False))


def letter_of(gold: str, options: list[Option], form: AnswerForm) -> str | None:
    """The letter under which models see the option that `gold` names; None if it names none in that way."""
    if form == "text":
        names, gold = [single_spaced(option.text) for option in options], single_spaced(gold)
        if gold not in names:
            names, gold = [name.casefold() for name in names], gold.casefold()
    elif form == "label":
        names = [option.label.casefold() for option in options]
        if gold.isupper() and len(several := re.findall("[A-Z]", gold)) > 1 and re.fullmatch("[A-Z, ]+", gold):
            return ", ".join(sorted(several)) if {one.casefold() for one in several} <= set(names) else None  # "A, C"
        gold = letter(gold) or gold.casefold()
    else:
        first = 0 if form == "index" else 1
        names, gold = [str(first + i) for i in range(len(options))], gold.removesuffix(".0")
    return ascii_uppercase[names.index(gold)] if gold in names else None
