"""Which changes of config leave a run's past work valid."""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from autotune.config import Config
from autotune.config.loading import flatten
from autotune.config.roles import MORE_TRIES_KEYS
from autotune.curricula import build_curriculum
from autotune.errors import InputError
from autotune.method.history import History

FREE_KEYS = (
    "name",
    "folder",
    "experiment",
    "budget.*",
    "workers.*",
    "verifier.timeout",
    "verifier.database",  # what it holds is compared
    "student.retries",
    "student.gold_answers",
    "student.device",
    "student.dtype",
    "student.server",
    "student.gradient_checkpointing",
    "prompts.path",  # what the files hold is compared, not where they are
    "prompts.owned",
    "prompts.unlabelled",
    "prompts.unlabelled_prompt",
)


def changed_keys(history: History, config: Config, identities: Mapping[str, str]) -> tuple[str, ...]:
    """The keys that differ from the run's. Raises `InputError` if the run cannot go on with one of them."""
    old, new, changed = _flat(history.config), _flat(config), differing_keys(history.config, config)
    faults = [
        f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in changed
        if not _is_allowed(history, config, key, old.get(key), new.get(key))
    ]
    pinned = json.loads(history.configured.identities)
    edited = [part for part in ("student", "verifier") if part in pinned and pinned[part] != identities.get(part)]
    faults = faults or [f"the {part}'s code, weights or database have changed" for part in edited]
    if faults:
        raise InputError(
            f"The run {history.config.name!r} cannot go on with this config: {'; '.join(faults)}. Its past work would "
            "be stale. Undo that, or start a run with a new name (--set name=NEW), which has a budget of its own and "
            "reuses the replies that this teacher has written."
        )
    return changed


def differing_keys(before: Config, after: Config) -> tuple[str, ...]:
    old, new = _flat(before), _flat(after)
    return tuple(key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key))


def _flat(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def _is_allowed(history: History, config: Config, key: str, old: Any, new: Any) -> bool:
    can_tighten = build_curriculum(history.config).can_tighten
    section, _, name = key.partition(".")
    if section == history.config.source.role == config.source.role:
        return _source_may_change(history, config, name)
    if key == "epsilon":
        return can_tighten or new >= history.first_config.epsilon
    if key == "phases":
        return can_tighten and old is not None and (new is None or new > old)
    if key == "prompts.holdout":
        return old is not None and new is not None
    return any(fnmatch(key, pattern) for pattern in FREE_KEYS)


def _source_may_change(history: History, config: Config, name: str) -> bool:
    """Verified traces stay good whoever wrote them. But a run's prompts have the recorded traces that it began with."""
    before, after = history.config.source, config.source
    if after.needs_recorded_trace and after != history.first_config.source:
        return False
    if before.is_replaceable and after.is_replaceable:
        return True
    return name in MORE_TRIES_KEYS or (name != "kind" and not history.total("n_asked"))


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.80}"
