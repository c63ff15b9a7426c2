"""Between the stored tables, as polars frames, and the values that the code works with."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any, get_args

import polars as pl

from autotune.method.records import Record
from autotune.sources.trace_set import Asked, Trace
from autotune.storage import schemas
from autotune.types import Input, Prompt

SCHEMAS = {name: pl.Schema(schema) for name, schema in schemas.TABLES.items()}
UNVERIFIED = '{"verified": false}'  # the `extra` of an owned trace that no gold answer has checked
_RECORD_SCHEMAS = {kind: pl.Schema(schemas.record_schema(kind)) for kind in get_args(Record)}


def table(name: str, **columns: Any) -> pl.DataFrame:
    return pl.DataFrame([pl.Series(column, columns[column], dtype) for column, dtype in SCHEMAS[name].items()])


def from_rows(name: str, rows: Iterable[Sequence[Any]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), SCHEMAS[name], orient="row")


def concat(name: str, tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([pl.DataFrame(schema=SCHEMAS[name]), *tables], rechunk=True)


def with_all_columns(name: str, rows: pl.DataFrame) -> pl.DataFrame:
    """A column that an earlier format lacks is null."""
    return pl.concat([pl.DataFrame(schema=SCHEMAS[name]), rows], how="diagonal")


def pack(prompt: Input) -> tuple[str, bool]:
    return (prompt, False) if isinstance(prompt, str) else (json.dumps(prompt, ensure_ascii=False), True)


def unpack(prompt: str, is_chat: bool) -> Input:
    return json.loads(prompt) if is_chat else prompt


def prompts_of(rows: pl.DataFrame) -> list[Prompt]:
    columns = rows.select("id", "prompt", "is_chat", "answer", "trace", "extra")
    return [
        Prompt(id, id, unpack(prompt, is_chat), answer, trace, json.loads(extra) if extra else None)
        for id, prompt, is_chat, answer, trace, extra in columns.iter_rows()
    ]


def asked_table(asked: Iterable[Asked]) -> pl.DataFrame:
    return from_rows("asked", ((a.id, a.key, *pack(a.input), a.tries, a.state, a.n_checks) for a in asked))


def asked_of(rows: pl.DataFrame) -> list[Asked]:
    return [Asked(id, key, unpack(prompt, is_chat), *rest) for id, key, prompt, is_chat, *rest in rows.iter_rows()]


def traces_tables(traces: Sequence[Trace]) -> dict[str, pl.DataFrame]:
    return {
        name: table(name, **{column: [getattr(trace, column) for trace in traces] for column in SCHEMAS[name]})
        for name in ("traces", "provenance")
    }


def record_table(record: Record, finished_at: float, seconds: float) -> pl.DataFrame:
    row = asdict(record) | {"finished_at": finished_at, "seconds": seconds}
    return pl.DataFrame([row], _RECORD_SCHEMAS[type(record)])


def record_of(kind: type[Record], row: dict[str, Any]) -> Record:
    """A field that the row lacks takes its default."""
    values: dict[str, Any] = {field.name: row[field.name] for field in fields(kind) if field.name in row}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return kind(**values)
