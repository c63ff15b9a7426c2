"""The `[prompts]` section. docs/prompts.md says what is found without its keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from autotune.config.base import Location, Section

AnswerForm = Literal["label", "text", "index", "position"]


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class Prompts(Section):
    path: Location
    """A file, a folder or glob of them, or `hf:OWNER/NAME`. `#NAME` after it picks a split, sheet or key."""
    prompt: str | None = None
    """The column of questions. A context or options beside it are added. The usual names are found unaided."""
    template: str | None = None
    """The whole prompt, built from columns: `"{story}\\n\\n{question.stem}"`."""
    answer: str | None = None
    """The column of gold answers, which may be nested: `meta.gold`. The usual names are found unaided."""
    answer_is: AnswerForm | None = None
    """How gold names one of a row's options: `index` counts from 0, and `position` from 1. Default: what fits."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of gold answers. Default: what the file shows."""
    columns: Annotated[list[str], BeforeValidator(_names)] | None = None
    """The names of the columns, for a table with no header row."""
    holdout: Location | None = None
    """The certificate's prompts. By default they are split off by content hash."""
    group: str | None = None
    """Rows that share this column's value stay on one side of the split."""
    owned: Location | None = None
    """Traces that you already have, as `export --traces` writes them. They cost nothing."""
    unlabelled: Location | None = None
    """More prompts for the pool, with no gold answers. Their traces are learned unverified."""
    unlabelled_prompt: str | None = None
    """The column of that file's prompts, where it is not that of `path`."""

    @model_validator(mode="after")
    def _one_way_to_the_prompt(self) -> Self:
        if self.prompt and self.template:
            raise ValueError("give prompt, for a column, or template, for several, and not both")
        return self

    @model_validator(mode="after")
    def _groups_stay_whole(self) -> Self:
        if self.unlabelled and self.group:
            raise ValueError("unlabelled prompts could belong to a group that is held out: give group or unlabelled")
        return self
