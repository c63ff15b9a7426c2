"""The student samples a failure again, and its trace is kept if it is right more often than chance."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import bdtrc

from autotune.method.records import Plan
from autotune.steps.shards import in_chunks
from autotune.steps.workbench import Workbench, cost_columns
from autotune.storage import tables
from autotune.types import Bools, Ints, Texts
from autotune.verifiers.simple import plain

MOST_LUCK = 0.1  # lucky answers come with wrong reasoning, and a student that learns many of them stalls


def retry_shards(plan: Plan, positions: Sequence[int], shard_size: int) -> list[Sequence[int]]:
    return in_chunks(positions, max(1, shard_size // plan.retries))


def retry_shard(workbench: Workbench, plan: Plan, positions: Sequence[int]) -> pl.DataFrame:
    prompts = workbench.prompts("pool").take(positions)
    batch, model = workbench.batch(prompts), plan.judges[-1]
    rows = batch.all_rows
    replies = batch.sample(model, rows, batch.seeds(rows, np.arange(plan.retries), "retry", model))
    correct = batch.correct(rows.repeat(plan.retries), replies.answers).reshape(-1, plan.retries)
    # Of the right ones, the likeliest: a lucky answer after wrong reasoning tends to be improbable.
    scores = 0 if replies.log_probs is None else replies.log_probs.reshape(correct.shape)
    best = rows * plan.retries + np.where(correct, scores, -np.inf).argmax(1)
    is_kept = beats_chance(workbench, replies.answers[best], correct.sum(1), plan.retries)
    traces = [trace if kept else None for trace, kept in zip(replies.texts[best], is_kept, strict=True)]
    keys, texts, is_chat = zip(*((prompt.key, *tables.pack(prompt.input)) for prompt in prompts), strict=True)
    return tables.table("retries", key=keys, prompt=texts, is_chat=is_chat, trace=traces, **cost_columns(batch))


def beats_chance(workbench: Workbench, stated: Texts, n_right: Ints, n_tries: int) -> Bools:
    """Whether guessing would seldom be right this often. An answer that many prompts have is easily guessed."""
    normalise, answers = workbench.components.verifier.normalise, workbench.trace_set.answers
    counts = Counter(plain(normalise(answer)) for answer in answers)
    chance = np.array([counts[plain(normalise(answer or ""))] + 1 for answer in stated]) / (len(answers) + 2)
    return bdtrc(n_right - 1, n_tries, chance) <= MOST_LUCK
