"""Which changes of config leave a run's past work valid."""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from autotune.config import Config, Function
from autotune.config_file import flatten
from autotune.curricula import build_curriculum
from autotune.errors import InputError
from autotune.history import History

_HOW_IT_IS_ASKED = "api_key_env usd_per_mtok.* concurrency requests_per_minute tokens_per_minute timeout batch"
FREE = (
    *(
        "name",
        "folder",
        "budget.*",
        "workers.*",
        "verifier.timeout",
        "student.device",
        "student.server",
        "student.gradient_checkpointing",
    ),
    *("prompts.path", "prompts.holdout", "prompts.owned"),  # what they hold is compared, not where they are
    *(f"{source}.{key}" for source in ("teacher", "reference") for key in [*_HOW_IT_IS_ASKED.split(), "device"]),
)
RAISABLE = ("teacher.attempts", "teacher.max_tokens", "reference.max_tokens", "reference.rollouts")


def changed_keys(history: History, config: Config, identities: Mapping[str, str]) -> tuple[str, ...]:
    """The keys that differ from the run's. Raises `InputError` if the run cannot go on with one of them."""
    old, new, changed = _flat(history.config), _flat(config), differing_keys(history.config, config)
    grows, unused = build_curriculum(history.config).can_tighten, not history.total("n_asked")
    faults = [
        f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in changed
        if not (_allowed(history, key, old.get(key), new.get(key), grows) or (unused and _is_about_asking(key)))
    ]
    was = json.loads(history.configured.identities)
    edited = {part for part in was if was[part] != identities.get(part)}
    if unused or (isinstance(config.source, Function) and history.is_querying):
        edited -= {"teacher", "reference"}  # a function that halted the run has to be mended
    faults = faults or [f"the {part}'s code or weights have changed" for part in sorted(edited)]
    if faults:
        raise InputError(
            f"The run {history.config.name!r} cannot go on with this config: {'; '.join(faults)}. Its past work would "
            "be stale. Undo that, or start a run with a new name (--set name=NEW), which reuses bought traces."
        )
    return changed


def differing_keys(before: Config, after: Config) -> tuple[str, ...]:
    old, new = _flat(before), _flat(after)
    return tuple(key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key))


def _flat(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def _allowed(history: History, key: str, old: Any, new: Any, grows: bool) -> bool:
    if key == "epsilon":
        return grows or new >= history.first_epsilon
    if key == "phases":
        return grows and old is not None and (new is None or new > old)
    if key in RAISABLE:
        return new is not None and (old is None or new > old)
    return any(fnmatch(key, pattern) for pattern in FREE) and not (key == "prompts.holdout" and None in (old, new))


def _is_about_asking(key: str) -> bool:
    """Until the source has served a round, a mistyped model or URL can be put right."""
    section, _, name = key.partition(".")
    return section in ("teacher", "reference") and name not in ("kind", "trace")


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.80}"
