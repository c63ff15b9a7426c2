"""What each step reads from the run's folder. The flow passes it to the task, and the audit works from the same."""

from collections.abc import Collection
from functools import lru_cache, partial

import polars as pl

from autotune.curricula import Move
from autotune.method.records import (
    UNTRAINED,
    Calibrated,
    Calibration,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Sampled,
    Scored,
    ThresholdLook,
    ThresholdScored,
    Trained,
)
from autotune.problems.base import Side
from autotune.steps.examples import TrainingSet, bare_answer, every_trace, phase_sample
from autotune.steps.measuring import Validation
from autotune.steps.output import StepOutput
from autotune.steps.querying import Wanted
from autotune.steps.workbench import Workbench
from autotune.storage import tables
from autotune.storage.journal import Step
from autotune.storage.run import Run
from autotune.types import Example


def workbench_of(run: Run) -> Workbench:
    return Workbench(run.components, run.prompts, run.trace_set)


def step_of(run: Run, move: Move | Calibration | ThresholdLook) -> StepOutput:
    """A move as it is recorded, before anything is done about it. A look names its prompts."""
    if not isinstance(move, Look):
        return StepOutput(move)
    return StepOutput(move, {"look": numbered(run, "certificate")})


def numbered(run: Run, side: Side) -> pl.DataFrame:
    return run.identifiers(side).select(pl.int_range(pl.len()).alias("position"), "id", "unit")


def ranks(run: Run, plan: Plan) -> pl.DataFrame:
    return tables.with_all_columns("ranks", run.by_round[plan.round, Ranked].table("ranks"))


def to_retry(run: Run, accepted: pl.DataFrame) -> list[int]:
    """Positions in the pool. A prompt that fails again after the student's own trace goes straight to the teacher."""
    edition = run.history.edition
    rows = accepted.select(pl.col("position") % edition.n_pool, "key").iter_rows()
    return [position for position, key in rows if position < edition.n_labelled and key not in run.trace_set.solved]


def to_query(run: Run, plan: Plan) -> Wanted:
    history, pool, sampled = run.history, run.prompts("pool"), run.by_round[plan.round, Sampled]
    assert isinstance(sampled.record, Sampled)
    positions = sampled.table("selected")["position"]
    return Wanted(
        prompts=pool.take((positions % len(pool)).to_list()),
        positions=[*positions, sampled.record.cursor],
        trace_set=run.trace_set.as_seen_by(plan),
        budget=run.config.budget,
        allowance=history.allowance(),
        latest_model=history.rounds[-1].trained.model if history.rounds else UNTRAINED,
    )


def to_train(run: Run, plan: Plan) -> TrainingSet:
    seen = _seen_by_base(run, plan)
    if plan.since is None:
        table = every_trace(usable_keys(run), seen, plan.train_more)
    else:
        selections = [run.by_round[round, Sampled].table("selected") for round in range(plan.since, plan.round + 1)]
        table = phase_sample(selections, run.trace_set, seen, plan.train_more)
    return TrainingSet(table, run.trace_set, partial(run.model_folder, plan.base), partial(_answers_of, run, plan))


def _answers_of(run: Run, plan: Plan) -> list[Example]:
    sampled, queried = (run.by_round[plan.round, kind].record for kind in (Sampled, Queried))
    assert isinstance(sampled, Sampled) and isinstance(queried, Queried)
    prompts = run.prompts("pool").take(plan.gold_due(sampled, queried)) if plan.n_gold else []
    return [bare_answer(prompt, run.components.verifier) for prompt in prompts]


def usable_keys(run: Run) -> list[int]:
    """The prompts that have a trace, less the labelled ones that have been deleted since. Logs are often rotated."""
    trace_set = run.trace_set
    keys = pl.Series([*trace_set.bought, *trace_set.solved], dtype=pl.UInt64)
    if len(run.editions) > 1 and run.config.prompts:
        from_logs = pl.Series(list(trace_set.unverified), dtype=pl.UInt64)
        keys = keys.filter(keys.is_in(run.identifiers("pool")["id"].implode()) | keys.is_in(from_logs.implode()))
    usable = list(dict.fromkeys([*trace_set.owned, *keys]))
    if not trace_set.unverified:
        return usable
    verified = {str(trace_set.inputs[key]) for key in usable if key not in trace_set.unverified}  # it has gained gold
    return [key for key in usable if key not in trace_set.unverified or str(trace_set.inputs[key]) not in verified]


def _seen_by_base(run: Run, plan: Plan) -> set[int]:
    """The prompts whose present trace the model that training starts from has been trained on."""
    if plan.base == UNTRAINED:
        return set()
    seen = set(run.by_round[plan.base, Trained].table("examples")["key"])
    if self_taught := seen & run.trace_set.solved.keys():  # a better trace may have replaced the student's own
        seen -= set(run.by_round[plan.round, Queried].table("asked").filter(state="kept")["key"])
        if run.history.rounds[plan.base].plan.edition != plan.edition:
            seen -= self_taught & run.trace_set.owned.keys()
    return seen


def to_measure(run: Run, plan: Plan) -> Validation:
    trained = run.by_round[plan.round, Trained].record
    assert isinstance(trained, Trained)
    earlier = earlier_measurements(run, {*plan.judges, *plan.voters, trained.model})
    return Validation(run.history.edition.n_validation, trained.model, earlier)


def earlier_measurements(run: Run, models: Collection[int]) -> dict[int, pl.DataFrame]:
    """How these models did on today's validation prompts, each in the round that scored it on the most."""
    rounds = sorted(run.history.rounds_on_edition, key=lambda round: round.measured.n_scored)
    steps = {r.trained.model: run.by_round[r.plan.round, Measured] for r in rounds if r.trained.model in models}
    return {model: _answers(step) for model, step in steps.items()}


@lru_cache(128)
def _answers(step: Step) -> pl.DataFrame:
    return step.table("measurements", "passed", "model_answer")


def earlier_verdicts(run: Run, look: Look) -> pl.DataFrame:
    """Those of the latest look at the same models."""
    earlier = [c.look.number for c in run.history.certificates if c.look.members == look.members]
    return _reused(run, run.by_look[earlier[-1], Scored] if earlier else None, "verdicts")


def earlier_confidences(run: Run, move: Calibration | ThresholdLook) -> pl.DataFrame:
    """The latest of the same models on the same side."""
    return _reused(run, latest_confidences(run, move.side, move.members), "confidences")


def latest_confidences(run: Run, side: Side, members: tuple[int, ...]) -> Step | None:
    history = run.history
    keys: list[tuple[int, type]] = (
        [(own.number, Calibrated) for own, _ in history.calibrations if own.members == members]
        if side == "validation"
        else [(own.look.number, ThresholdScored) for own in history.threshold_tests if own.look.members == members]
    )
    return run.by_look[keys[-1]] if keys else None


def _reused(run: Run, step: Step | None, name: str) -> pl.DataFrame:
    """A step's rows, at no cost; none if the code that judges has changed since."""
    if step is None or run.configured_at(step).code != run.history.configured.code:
        return tables.concat(name, [])
    free = {column: pl.lit(0, pl.Int64) for column in ("n_rollouts", "n_checks", "n_cut_off")}
    return step.table(name).filter(~pl.col("faulted")).with_columns(**free)
