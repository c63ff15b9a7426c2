"""The Arrow schema of every Parquet file in a run folder. docs/run-format.md says what the columns mean."""

from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa

from autotune.method.records import Record

ID, INT, FLOAT, TEXT, FLAG = pa.uint64(), pa.int64(), pa.float64(), pa.large_string(), pa.bool_()

# Columns and fields whose name on disk is fixed by the format, by their name in the code.
STORED_NAMES = {
    "canonical_id": "slot",
    "voters": "seats",
    "max_passing_error": "bar",
    "skip_settled": "skip_owned",
    "rank_shard_size": "shard",
}


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns)


_INPUT = {"prompt": TEXT, "is_chat": FLAG}  # a chat is held as JSON
_COSTS = {"n_rollouts": INT, "n_checks": INT, "n_cut_off": INT, "faulted": FLAG}
_PROMPTS = _schema(id=ID, unit=ID, **_INPUT, answer=TEXT, trace=TEXT, extra=TEXT)

TABLES: dict[str, pa.Schema] = {
    "pool": _PROMPTS,
    "validation": _PROMPTS,
    "certificate": _PROMPTS,
    "owned": _PROMPTS,
    "sides": _schema(canonical_id=ID, side=TEXT),
    "ranks": _schema(position=INT, id=ID, key=ID, consulted=INT, rank=INT, confidence=FLOAT, **_COSTS),
    "selected": _schema(position=INT, id=ID, key=ID),
    "retries": _schema(key=ID, **_INPUT, trace=TEXT, **_COSTS),
    "asked": _schema(id=ID, key=ID, **_INPUT, tries=INT, state=TEXT, n_checks=INT),
    "traces": _schema(
        key=ID,
        sample=INT,
        n_replies=INT,
        outcome=TEXT,
        text=TEXT,
        answer=TEXT,
        cause=TEXT,
        log_prob=FLOAT,
        input_tokens=INT,
        output_tokens=INT,
        n_hidden=INT,
        usd=FLOAT,
    ),
    "provenance": _schema(writer=TEXT, is_stated=FLAG),  # of each row of `traces`, whose columns all formats share
    "charges": _schema(request=TEXT, usd=FLOAT, settled=FLAG, reserved=FLOAT),
    "examples": _schema(key=ID, weight=FLOAT, fresh=FLAG),
    "measurements": _schema(id=ID, passed=FLAG, model_answer=TEXT, answer=TEXT, correct=FLAG, text=TEXT, **_COSTS),
    "look": _schema(position=INT, id=ID, unit=ID),
    "verdicts": _schema(id=ID, answer=TEXT, correct=FLAG, n_right=INT, **_COSTS),
    "confidences": _schema(id=ID, answer=TEXT, correct=FLAG, confidence=FLOAT, **_COSTS),
    "order": _schema(start=INT, length=INT),  # of a table that is stored as its changes
}


def record_schema(kind: type[Record]) -> pa.Schema:
    """A step's record is one row, with a column for each field of its dataclass."""
    return _schema(**{field.name: _arrow_type(field.type) for field in fields(kind)}, finished_at=FLOAT, seconds=FLOAT)


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _arrow_type(next(argument for argument in arguments if argument is not NoneType))
    if origin is tuple:
        return pa.large_list(_arrow_type(arguments[0]))
    return TEXT if origin is Literal else {int: INT, float: FLOAT, str: TEXT, bool: FLAG}[annotation]
