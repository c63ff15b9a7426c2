"""The flow that a schedule's Prefect deployment runs."""

import os
from pathlib import Path

from prefect import flow

import autotune
from autotune.services.child_process import SERVED_BY, end_with_holder_of


@flow(name="autotune-firing", persist_result=False, log_prints=True)
def firing(config: str, home: str, overrides: list[str] | None = None) -> None:
    """Read the prompt files again, and go on with the run if anything has changed."""
    os.environ["AUTOTUNE_HOME"] = home
    if lock := os.environ.get(SERVED_BY):
        end_with_holder_of(Path(lock))
    result = autotune.run(config, overrides or ())
    print(f"{result.stop_reason}: error at most {result.error_bound:.3%}, {result.n_cot} traces, ${result.usd:.2f}")
