"""The `sql` verifier: a query is right if it gives the gold query's rows."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

from autotune.config.verifier import VerifierConfig, database_of
from autotune.errors import InputError
from autotune.types import Prompt, Verdict
from autotune.verifiers.blocks import fenced
from autotune.verifiers.simple import Exact
from autotune.verifiers.sql_rows import connect
from autotune.verifiers.text import single_spaced
from autotune.verifiers.thinking import without_thinking
from autotune.verifiers.whole_answers import whole_answer
from autotune.verifiers.worker import Worker

QUERY = re.compile(
    r"(?:^|(?<=:))[ \t(]*(?:select\s|with\s+(?:recursive\s+)?\w+\s*(?:\(|as\b))", re.IGNORECASE | re.MULTILINE
)
_STATEMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|[^;])*+;(?=\s*\Z|\s+[A-Z][a-z]+ [a-z])""")  # then nothing, or a sentence
_MAX_SCHEMA = 20_000  # characters that are told to the teacher


class Sql(Exact):
    is_structured = True
    sound_gold = None

    def __init__(self, database: Path, timeout: float) -> None:
        self.database, self.timeout = database, timeout
        # Each of the two queries stops itself in time. The process is ended only if one cannot.
        self.worker = Worker("autotune.verifiers.sql_rows:same_rows", Path(__file__).parents[2], 2 * timeout + 2)

    @classmethod
    def from_config(cls, settings: VerifierConfig, folder: Path) -> Self:
        assert settings.database
        return cls(settings.database, settings.timeout)

    @property
    def instruction(self) -> str:  # type: ignore[override]
        ask = "End with one SQLite query, in a ```sql block."
        if not self.database.is_file():  # each row has its own, and its prompt must describe it
            return ask
        try:
            with closing(connect(str(self.database))) as connection:
                tables = connection.execute("SELECT sql FROM sqlite_master WHERE type IN ('table', 'view')").fetchall()
        except sqlite3.Error as error:
            raise InputError(f"verifier.database: {self.database} is not a SQLite database ({error}).") from None
        schema = "\n".join(f"{sql};" for (sql,) in tables)
        return f"{ask} The database has:\n{schema}" if len(schema) <= _MAX_SCHEMA else ask

    @property
    def fault(self) -> str:
        return self.worker.fault

    def find(self, reply: str) -> str | None:
        query = whole_answer(reply, ("sql", "sqlite", "sqlite3", "mysql", "postgres", "postgresql", "pgsql", "tsql"))
        if query is None:
            text = without_thinking(reply)
            query = whole_answer(f"Answer: {text[start.start() :]}") if (start := QUERY.search(text)) else None
        if query is None:
            return None
        query = query.strip()
        if query.startswith("`") and query.rstrip(".").endswith("`"):
            query = query.rstrip(".")[1:-1]
        return statement[0] if (statement := _STATEMENT.match(query)) else query

    def stated(self, reply: str) -> str | None:
        return self.find(reply)

    def statement(self, answer: str) -> str:
        return fenced(answer, "sql")

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        verdicts = [
            self.worker(str(database_of(self.database, prompt.extra or {})), prompt.answer, answer, self.timeout)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return ["error" if verdict == "raised" else verdict for verdict in verdicts]  # only the gold query raises

    def normalise(self, answer: str) -> str:
        return single_spaced(answer).rstrip("; ")
