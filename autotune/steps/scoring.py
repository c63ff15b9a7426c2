"""Scoring on the certificate prompts."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from autotune.method.certificate import bound_of
from autotune.method.records import Look, Scored
from autotune.method.voting import ACCURACY_SAMPLES, pass_at_k
from autotune.steps.shards import Shards, in_chunks
from autotune.steps.workbench import Workbench, cost_columns, total
from autotune.storage import tables


def score_new_prompts(
    shards: Shards, prompts: pl.DataFrame, earlier: pl.DataFrame, work: Callable[..., pl.DataFrame], *arguments: Any
) -> pl.DataFrame:
    """A row for each prompt, in order: from `earlier`, or else from `work(workbench, *arguments, positions)`."""
    unscored = prompts.join(earlier, on="id", how="anti", maintain_order="left")["position"].to_list()
    parts = []
    for part in shards.tables(work, ((*arguments, chunk) for chunk in in_chunks(unscored, shards.size))):
        parts.append(part)
        shards.progress(sum(map(len, parts)), len(unscored))
    return prompts.select("id").join(pl.concat([earlier, *parts], rechunk=True), on="id", maintain_order="left")


def certify_shard(workbench: Workbench, members: tuple[int, ...], positions: Sequence[int]) -> pl.DataFrame:
    batch = workbench.batch(workbench.prompts("certificate").take(positions))
    answers = workbench.rule.vote(batch, members).answers
    correct = batch.correct(batch.all_rows, answers)
    n_right = workbench.rule.count_right_samples(batch, members)
    return tables.table(
        "verdicts",
        id=batch.ids,
        answer=answers.tolist(),
        correct=correct,
        n_right=[None] * len(correct) if n_right is None else n_right,
        **cost_columns(batch),
    )


def summarise_verdicts(look: Look, verdicts: pl.DataFrame) -> Scored:
    n_wrong = int((~verdicts["correct"]).sum()) + look.n_unscorable
    n_right = verdicts["n_right"].drop_nulls().to_numpy()
    return Scored(
        n_wrong=n_wrong,
        error_bound=bound_of(look, n_wrong),
        n_eval=total(verdicts, "n_rollouts"),
        n_verifier=total(verdicts, "n_checks"),
        n_cut_off=total(verdicts, "n_cut_off"),
        n_faults=total(verdicts, "faulted"),
        share_accurate=float((n_right >= 3 / 5 * ACCURACY_SAMPLES).mean()) if len(n_right) else None,
        pass_at_k=tuple(pass_at_k(n_right).tolist()) if len(n_right) else (),
    )
