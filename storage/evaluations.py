"""What `evaluate` has found. It lies beside a run's record and is no part of it: nothing is decided by it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.files import atomic


def save(run_folder: Path, members: Sequence[int], evaluation: dict[str, Any]) -> None:
    """The same model on the same rows, broken down in the same way, is one evaluation."""
    name = hashlib.sha256(json.dumps([members, evaluation["digest"], evaluation["by_column"]]).encode()).hexdigest()[
        :16
    ]
    with atomic(run_folder / "evaluations" / f"{name}.json") as temporary:
        temporary.write_text(json.dumps(evaluation | {"model": members}))


def saved(run_folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in sorted(run_folder.glob("evaluations/*.json")):
        with suppress(OSError, ValueError):
            yield path.stem, json.loads(path.read_text())
