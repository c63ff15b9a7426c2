"""Everything that can be checked before any work: the config against the run, the prompts, the student, the source."""

import json
import platform
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from autotune import draws
from autotune.components import Components, pinned_identities
from autotune.config import Config
from autotune.files import digest
from autotune.method import certificate
from autotune.method.changes import changed_keys
from autotune.method.records import Configured
from autotune.prompts.bad_rows import SetAside
from autotune.prompts.edition import NewEdition, open_sheet, read_edition
from autotune.prompts.sheet import Sheet
from autotune.steps.trial import try_training
from autotune.storage.run import Run
from autotune.storage.spending import usd_left

_PACKAGES = ("cot-autotune", "numpy", "scipy", "polars", "torch", "transformers", "peft", "math-verify", "openai")


class Prepared(NamedTuple):
    components: Components
    configured: Configured | None = None  # None where the run already has it, as with `new_edition`
    new_edition: NewEdition | None = None
    warnings: Sequence[str] = ()
    sheet: Sheet | None = None  # the prompt file, if it was read

    def has_work(self, run: Run) -> bool:
        return bool(self.configured or self.new_edition or certificate.has_work(run.history))


def prepare(
    run: Run,
    config: Config,
    read_prompts: bool = True,
    meanwhile: Callable[[], object] = lambda: None,
    usd_share: float | None = None,
    set_aside: SetAside | None = None,
) -> Prepared:
    """Adds no step and spends nothing. `meanwhile` is called once work is due, before the student is loaded."""
    history = run.history
    old = history.configured if history.records else None
    last = run.editions[-1] if run.editions else None
    if old and not config.verifier.kind and not history.config.verifier.runs_outside_code:  # a run keeps its verifier
        config = config.with_verifier(history.config.verifier.kind)
    sheet = None
    if config.prompts and (read_prompts or not last):
        sheet = open_sheet(config, history.first_config if old else config, last, set_aside)
        config = config.with_verifier(sheet.choose_verifier())
    identities = (
        pinned_identities(config, history.config, json.loads(old.identities))
        if old
        else pinned_identities(config, None, {})
    )
    changed = changed_keys(history, config, identities) if old else ()
    is_same = old is not None and not changed and identities == json.loads(old.identities)
    components = (
        run.components if is_same else Components(config, identities, run.model, history.first_config if old else None)
    )
    new_edition = read_edition(components, run, sheet) if sheet or config.problem else None
    warnings = sheet.notes() if sheet and new_edition else []
    is_reopened = is_same and _can_go_on(run, usd_share)
    if is_same and not new_edition and not is_reopened and not certificate.has_work(history):
        return Prepared(components, sheet=sheet)
    generator = components.source.generator
    warnings += [] if is_same else [*generator.probe(), *_unused_gold_answers(components)]
    meanwhile()
    student, versions = components.student, json.dumps(current_versions())
    if new_edition or not is_same:
        warnings += try_training(run, components, new_edition)
    if old and is_same and not is_reopened and versions == old.versions:
        return Prepared(components, None, new_edition, warnings, sheet)
    habits = old or student  # a run keeps those that it began with
    configured = Configured(
        config=config.model_dump_json(),
        changed=changed,
        run_id=old.run_id if old else uuid.uuid4().hex,
        identities=json.dumps(identities),
        versions=versions,
        first_quota=habits.first_quota,
        shard_size=habits.shard_size,
        retries=habits.retries,
        replaces_source=old is not None and components.writer != run.components.writer,
        has_confidence=student.load(None).evidence is not None,
    )
    return Prepared(components, configured, new_edition, warnings, sheet)


def _unused_gold_answers(components: Components) -> list[str]:
    if components.config.student.learns_gold_answers and not components.curriculum.learns_gold:
        return [
            'student.gold_answers has no effect on this run. It needs method = "counterexample", [prompts], a '
            "[teacher], and a verifier other than `python`."
        ]
    return []


def read_again(run: Run, prepared: Prepared) -> Prepared:
    """An interrupted round may have learned unlabelled prompts that have gold by now. Those cannot be held out."""
    return prepared._replace(new_edition=read_edition(prepared.components, run, prepared.sheet))


def _can_go_on(run: Run, usd_share: float | None) -> bool:
    """With nothing changed, a stopped run may have prompts that it left for later, or more of a shared budget."""
    history = run.history
    if not history.stop or history.stop.reason == "certified":
        return False
    if history.stop.reason == "budget" and history.rounds:
        then = next((query.usd_left for query in reversed(history.queries) if query.halt == "budget"), None)
        now = usd_left(run, run.config, usd_share)
        return history.allowance() != 0 and then is not None and now is not None and now > max(then, 0) + 1e-9
    return history.n_deferred > 0


def current_versions() -> dict[str, str]:
    """`code` is a digest of the method's source, since a version number does not change with every commit."""
    packages = map(find_spec, ("autotune", "autotune.storage", "autotune.tasks", "autotune.flows"))
    folders = {Path(str(package.origin)).parent for package in packages if package}
    sources = {path for folder in folders for path in folder.rglob("*.py") if path.parent.name != "cli"}
    code = draws.key(*sorted(map(digest, sources)))  # the same from a checkout and from a wheel
    versions = {"python": platform.python_version(), "code": f"{code:016x}"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
