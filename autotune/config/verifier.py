"""The `[verifier]` section."""

import glob
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import model_validator

from autotune.config.base import Code, File, Seconds, Section, code_identity, one_of
from autotune.config.registry import VERIFIERS
from autotune.errors import InputError
from autotune.files import digest

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class VerifierConfig(Section):
    kind: Annotated[str, one_of(VERIFIERS)] | None = None
    """How an answer is found and judged; see docs/verifiers.md. Default: the one that fits the gold answers."""
    function: Code | None = None
    """For `python`: `module:name` of `f(answer, row) -> bool`."""
    database: File | None = None
    """For `sql`: a SQLite file. `{column}` in it stands for each row's value: `dbs/{db_id}.sqlite`."""
    timeout: Seconds = 5.0
    """Seconds for one `math`, `sql` or `python` check."""

    @model_validator(mode="after")
    def _keys_go_with_their_kind(self) -> Self:
        if (self.kind == "python") != (self.function is not None):
            raise ValueError('kind = "python" and function = "module:name" go together: give both or neither')
        if (self.kind == "sql") != (self.database is not None):
            raise ValueError('kind = "sql" and database = "FILE" go together: give both or neither')
        return self

    @property
    def needs_gold(self) -> bool:
        return self.function is None

    @property
    def runs_outside_code(self) -> bool:
        """It needs the user's function or database, which an audit uses only when asked to."""
        return bool(self.function or self.database)

    @property
    def columns(self) -> list[str] | None:
        """The file's other columns that a check reads; None is all of them."""
        return None if self.function else _PLACEHOLDER.findall(str(self.database or ""))

    def identity(self, folder: Path, before: Section | None, pinned: str | None) -> str | None:
        if self.database is None:
            return code_identity(self.function, folder)
        pattern = _PLACEHOLDER.sub("*", glob.escape(str(self.database)))
        files = sorted(path for path in map(Path, glob.glob(pattern)) if path.is_file())  # noqa: PTH207
        if not files:
            raise InputError(f"verifier.database: there is no file at {self.database}.")
        return hashlib.sha256("".join(map(digest, files)).encode()).hexdigest()


def database_of(database: Path, row: Mapping[str, Any]) -> Path:
    return Path(_PLACEHOLDER.sub(lambda found: str(row.get(found[1], found[0])), str(database)))


def named_verifier(name: str | None) -> dict[str, str]:
    """The keys for a kind, or for the `module:name` of a function, as a command's `--verifier` gives either."""
    if name and ":" not in name and (name not in VERIFIERS or name == "python"):
        kinds = ", ".join(kind for kind in VERIFIERS if kind != "python")
        raise InputError(f"There is no verifier {name!r}. Use {kinds}, or module:name for your own function.")
    return {"kind": "python", "function": name} if name and ":" in name else {"kind": name} if name else {}
