"""The flow that a schedule's Prefect deployment runs."""

import os
from pathlib import Path

from prefect import flow
from prefect.states import State

import autotune
from autotune.config.loading import load_config
from autotune.errors import InputError
from autotune.prompts.bad_rows import SetAside
from autotune.services.child_process import SERVED_BY, end_with_holder_of
from autotune.services.prefect_runs import final_state
from autotune.storage.firings import recording

MAX_LISTED = 100  # of the rows that are set aside


@flow(name="autotune-firing", persist_result=False, log_prints=True)
def firing(config: str, home: str, overrides: list[str] | None = None, name: str | None = None) -> State:
    """Read the prompt files again, and go on with the run if anything has changed.

    `name` is the run's, under which a failure is shown when the config cannot even be read.
    """
    os.environ["AUTOTUNE_HOME"] = home
    if lock := os.environ.get(SERVED_BY):
        end_with_holder_of(Path(lock))
    try:
        name = load_config(config, overrides or ()).name
    except InputError:  # which `run` raises again
        name = name or Path(config).stem
    with recording(Path(home), name, is_served=True if lock else None) as record:
        set_aside = SetAside(record.n_set_aside)
        result = autotune.run(config, overrides or (), set_aside=set_aside)
        record.n_set_aside, record.set_aside = len(set_aside.faults), set_aside.lines()[:MAX_LISTED]
    result.last_firing = record
    print(repr(result))
    return final_state(result)
