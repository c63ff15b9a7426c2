"""Before a failure is paid for, the student tries it again. What it gets right, it can teach itself."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import bdtrc

from autotune.history import Plan
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.tasks.job import Job
from autotune.tasks.panels import costs, panel_of
from autotune.types import Bools, Ints, Texts
from autotune.verifiers.simple import plain

MOST_LUCK = 0.1  # lucky answers come with wrong reasoning, and a student that learns many of them stalls


def retry(job: Job, plan: Plan, accepted: pl.DataFrame) -> pl.DataFrame:
    shards, parts = retry_shards(job.run, plan, accepted), []
    for part in job.tables(retry_shard, ((plan, shard) for shard in shards)):
        parts.append(part)
        job.progress(len(parts), len(shards))
    return tables.concat("retries", parts)


def retry_shards(run: Run, plan: Plan, accepted: pl.DataFrame) -> list[list[int]]:
    positions, size = to_retry(run, accepted), max(1, run.history.configured.shard_size // plan.retries)
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def to_retry(run: Run, accepted: pl.DataFrame) -> list[int]:
    """Positions in the pool. A prompt that fails again after the student's own trace goes straight to the teacher."""
    rows = accepted.select("position", "key").iter_rows()
    return [position % run.history.edition.n_pool for position, key in rows if key not in run.holdings.solved]


def retry_shard(run: Run, plan: Plan, positions: Sequence[int]) -> pl.DataFrame:
    prompts = run.prompts("pool").take(positions)
    panel, model = panel_of(run, prompts), plan.judges[-1]
    replies = panel.sample(model, panel.everyone, panel.seeds(panel.everyone, np.arange(plan.retries), "retry", model))
    correct = panel.correct(panel.everyone.repeat(plan.retries), replies.answers).reshape(-1, plan.retries)
    # Of the right ones, the likeliest: a lucky answer after wrong reasoning tends to be improbable.
    scores = 0 if replies.log_probs is None else replies.log_probs.reshape(correct.shape)
    best = panel.everyone * plan.retries + np.where(correct, scores, -np.inf).argmax(1)
    is_kept = beats_chance(run, replies.answers[best], correct.sum(1), plan.retries)
    traces = [trace if kept else None for trace, kept in zip(replies.texts[best], is_kept, strict=True)]
    keys, texts, is_chat = zip(*((prompt.key, *tables.pack(prompt.input)) for prompt in prompts), strict=True)
    return tables.table("retries", key=keys, prompt=texts, is_chat=is_chat, trace=traces, **costs(panel))


def beats_chance(run: Run, stated: Texts, n_right: Ints, n_tries: int) -> Bools:
    """Whether guessing would seldom be right this often. An answer that many prompts have is easily guessed."""
    normalise, answers = run.parts.verifier.normalise, run.holdings.answers
    counts = Counter(plain(normalise(answer)) for answer in answers)
    chance = np.array([counts[plain(normalise(answer or ""))] + 1 for answer in stated]) / (len(answers) + 2)
    return bdtrc(n_right - 1, n_tries, chance) <= MOST_LUCK
