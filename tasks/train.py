"""The train step."""

from collections import Counter
from dataclasses import asdict

import polars as pl

from autotune import draws
from autotune.history import UNTRAINED, Plan, Queried, Sampled, Trained
from autotune.storage import tables
from autotune.storage.run import Run
from autotune.tasks.job import Done, Job, step
from autotune.types import Example, Lesson


@step(Trained)
def train(job: Job, plan: Plan) -> Done:
    """Call the base learner. With nothing to learn, an earlier model takes the seat."""
    run, holdings = job.run, job.run.holdings
    chosen = choose_examples(run, plan)
    if chosen.is_empty():
        return Done(Trained(plan.fallback), {"examples": chosen})
    examples = [Example(holdings.inputs[key], holdings.traces_of(key), *rest) for key, *rest in chosen.iter_rows()]
    seed = draws.key(run.config.seed, "train", plan.round)
    draft = run.journal.draft()
    (draft / "model").mkdir()
    lesson = Lesson(examples, run.model_folder(plan.base), seed, job.scratch, job.progress)
    learned = run.parts.student.train(lesson, draft / "model")
    return Done(Trained(plan.round, len(examples), **asdict(learned)), {"examples": chosen}, draft)


def choose_examples(run: Run, plan: Plan) -> pl.DataFrame:
    """The prompts to train on; none if that would only repeat earlier training."""
    holdings = run.holdings
    if plan.since is None:
        weights = dict.fromkeys(usable_keys(run), 1)
        is_due = plan.train_more
    else:
        selections = [run.by_round[r, Sampled].table("selected") for r in range(plan.since, plan.round + 1)]
        sample = pl.concat(selections).unique("id", keep="first", maintain_order=True)
        weights = Counter(key for key in sample["key"] if holdings.traces_of(key))
        is_due = any(key in weights for key in selections[-1]["key"])
    seen = set() if plan.base == UNTRAINED else set(run.by_round[plan.base, Trained].table("examples")["key"])
    if solved := seen & holdings.solved.keys():  # the teacher's trace, or the user's, may have replaced the student's
        seen -= set(run.by_round[plan.round, Queried].table("asked").filter(state="kept")["key"])
        if run.history.rounds[plan.base].plan.edition != plan.edition:
            seen -= solved & holdings.owned.keys()
    fresh = [key not in seen for key in weights]
    examples = tables.table("examples", key=list(weights), weight=list(weights.values()), fresh=fresh)
    return examples if is_due or (plan.since is None and any(fresh)) else examples.clear()


def usable_keys(run: Run) -> list[int]:
    """The prompts that have a trace, less those that have been deleted since."""
    keys = pl.Series([*run.holdings.bought, *run.holdings.solved], dtype=tables.Id)
    if len(run.editions) > 1 and run.config.prompts:
        keys = keys.filter(keys.is_in(run.identifiers("pool")["id"].implode()))
    return list(dict.fromkeys([*run.holdings.owned, *keys]))
