"""The schema of every Parquet file in a run folder. docs/run-format.md says what the columns mean."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import polars as pl

from autotune.history import Record
from autotune.sources.holdings import Asked, Trace
from autotune.types import Input, Prompt

Id, Int, Float, Text, Flag = pl.UInt64, pl.Int64, pl.Float64, pl.String, pl.Boolean
_INPUT = {"prompt": Text, "is_chat": Flag}  # a chat is held as JSON
_COSTS = {"n_rollouts": Int, "n_checks": Int, "n_cut_off": Int, "faulted": Flag}
_PROMPTS = {"id": Id, "unit": Id, **_INPUT, "answer": Text, "trace": Text, "extra": Text}

SCHEMAS: dict[str, dict[str, Any]] = {
    "pool": _PROMPTS,
    "validation": _PROMPTS,
    "certificate": _PROMPTS,
    "owned": _PROMPTS,
    "sides": {"slot": Id, "side": Text},
    "ranks": {"position": Int, "id": Id, "key": Id, "consulted": Int, "rank": Int, **_COSTS},
    "selected": {"position": Int, "id": Id, "key": Id},
    "retries": {"key": Id, **_INPUT, "trace": Text, **_COSTS},
    "asked": {"id": Id, "key": Id, **_INPUT, "tries": Int, "state": Text, "n_checks": Int},
    "traces": {
        "key": Id,
        "sample": Int,
        "n_replies": Int,
        "outcome": Text,
        "text": Text,
        "answer": Text,
        "cause": Text,
        "log_prob": Float,
        "input_tokens": Int,
        "output_tokens": Int,
        "n_hidden": Int,
        "usd": Float,
        "is_stated": Flag,
        "writer": Text,
    },
    "charges": {"request": Text, "usd": Float, "settled": Flag, "reserved": Float},
    "examples": {"key": Id, "weight": Float, "fresh": Flag},
    "measurements": {
        **{"id": Id, "passed": Flag, "model_answer": Text, "answer": Text, "correct": Flag, "text": Text},
        **_COSTS,
    },
    "look": {"position": Int, "id": Id, "unit": Id},
    "verdicts": {"id": Id, "answer": Text, "correct": Flag, "n_right": Int, **_COSTS},
}


def table(name: str, **columns: Any) -> pl.DataFrame:
    return pl.DataFrame([pl.Series(column, columns[column], dtype) for column, dtype in SCHEMAS[name].items()])


def from_rows(name: str, rows: Iterable[Sequence[Any]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), SCHEMAS[name], orient="row")


def concat(name: str, tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(schema=SCHEMAS[name]), *tables], rechunk=True)


def pack(prompt: Input) -> tuple[str, bool]:
    return (prompt, False) if isinstance(prompt, str) else (json.dumps(prompt, ensure_ascii=False), True)


def unpack(prompt: str, is_chat: bool) -> Input:
    return json.loads(prompt) if is_chat else prompt


def prompts_of(rows: pl.DataFrame) -> list[Prompt]:
    return [
        Prompt(id, id, unpack(prompt, is_chat), answer, trace, json.loads(extra) if extra else None)
        for id, prompt, is_chat, answer, trace, extra in rows.select(*(c for c in _PROMPTS if c != "unit")).iter_rows()
    ]


def asked_table(asked: Iterable[Asked]) -> pl.DataFrame:
    return from_rows("asked", ((a.id, a.key, *pack(a.input), a.tries, a.state, a.n_checks) for a in asked))


def asked_of(rows: pl.DataFrame) -> list[Asked]:
    return [Asked(id, key, unpack(prompt, is_chat), *rest) for id, key, prompt, is_chat, *rest in rows.iter_rows()]


def traces_table(traces: Sequence[Trace]) -> pl.DataFrame:
    return table("traces", **{column: [getattr(trace, column) for trace in traces] for column in SCHEMAS["traces"]})


def record_table(record: Record, finished_at: float, seconds: float) -> pl.DataFrame:
    row = asdict(record) | {"finished_at": finished_at, "seconds": seconds}
    return pl.DataFrame([row], record_schema(type(record)))


def record_of(kind: type[Record], row: dict[str, Any]) -> Record:
    """A field that the row lacks takes its default."""
    values: dict[str, Any] = {field.name: row[field.name] for field in fields(kind) if field.name in row}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return kind(**values)


def record_schema(kind: type[Record]) -> dict[str, Any]:
    """A step's record is one row, with a column for each field of its dataclass."""
    return {field.name: _dtype(field.type) for field in fields(kind)} | {"finished_at": Float, "seconds": Float}


def _dtype(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _dtype(next(argument for argument in arguments if argument is not NoneType))
    if origin is tuple:
        return pl.List(_dtype(arguments[0]))
    return Text if origin is Literal else {int: Int, float: Float, str: Text, bool: Flag}[annotation]
