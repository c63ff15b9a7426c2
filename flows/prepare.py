"""Everything that can be checked before any work: the config against the run, the prompts, the student, the source."""

import json
import platform
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import autotune
from autotune import certificate, draws, flows, storage, tasks
from autotune.config import Config
from autotune.files import digest
from autotune.history import Configured
from autotune.parts import Parts, identify
from autotune.storage.changes import changed_keys
from autotune.storage.prompts.edition import Reading, read_edition
from autotune.storage.run import Run

_PACKAGES = ("cot-autotune", "numpy", "scipy", "polars", "torch", "transformers", "peft", "math-verify", "openai")


class Prepared(NamedTuple):
    parts: Parts
    configured: Configured | None  # None where the run already has it, as with `reading`
    reading: Reading | None

    def has_work(self, run: Run) -> bool:
        return bool(self.configured or self.reading or certificate.has_work(run.history))


def prepare(
    run: Run, config: Config, read_prompts: bool = True, meanwhile: Callable[[], object] = lambda: None
) -> Prepared:
    """Writes nothing and spends nothing. `meanwhile` is called once work is due, before the student is loaded."""
    history = run.history
    old = history.configured if history.records else None
    identities = identify(config, history.config, json.loads(old.identities)) if old else identify(config, None, {})
    changed = changed_keys(history, config, identities) if old else ()
    is_same = old is not None and not changed and identities == json.loads(old.identities)
    parts = run.parts if is_same else Parts(config, identities, run.model, history.first_epsilon if old else None)
    last = run.editions[-1] if run.editions else None
    reading = read_edition(parts, last) if read_prompts or config.problem or not last else None
    if is_same and not reading and not certificate.has_work(history):
        return Prepared(parts, None, None)
    source = parts.source
    if not is_same:
        source.generator.probe()
    meanwhile()
    student, versions = parts.student, json.dumps(current_versions())
    if old and is_same and versions == old.versions:
        return Prepared(parts, None, reading)
    run_id = old.run_id if old else uuid.uuid4().hex
    habits = old or student
    sizes = (habits.first_quota, habits.shard_size, habits.retries)
    return Prepared(
        parts, Configured(config.model_dump_json(), changed, run_id, json.dumps(identities), versions, *sizes), reading
    )


def current_versions() -> dict[str, str]:
    """`code` is a digest of the method's source, since a version number does not change with every commit."""
    folders = {Path(package.__path__[0]) for package in (autotune, flows, storage, tasks)}
    sources = {path for folder in folders for path in folder.rglob("*.py") if path.parent.name != "cli"}
    code = draws.key(*sorted(map(digest, sources)))  # the same from a checkout and from a wheel
    versions = {"python": platform.python_version(), "code": f"{code:016x}"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
