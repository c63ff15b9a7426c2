"""A pretrained student: traces and time to the same error on test prompts, and how sound its reasoning is.

Every round's model is graded, after the run. That takes no part in training, or in when a run stops.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune.commands import plots
from autotune.method.records import Measured
from autotune.predictor import Predictor
from autotune.results.result import result_of
from autotune.results.wording import percent
from autotune.storage.run import Run, runs_folder
from benchmarks.common import IMAGES, WORK, Settings, in_parallel, options, pretrained, show, tighten
from benchmarks.grading import Grade, grade
from benchmarks.variants import varied

BASELINE = "uniform"
UNCHOSEN = "uniform, gold answers"  # against this, a saving is that of choosing the prompts alone
OURS = {"counterexample": plots.GREEN, "counterexample, gold answers": plots.BLUE}  # with their colours
CONTENDERS = (*OURS, BASELINE, UNCHOSEN, "answer-only")
SEEDS = (11, 12)  # the defaults were chosen on 10
EPSILON = 0.1
FIRST_ANSWERS = 3072  # of `answer-only`: as many examples as the first round with gold answers trains on
MOST_ANSWERS = 8 * FIRST_ANSWERS


class DataSet(NamedTuple):
    errors: Sequence[float]  # to reach, besides the error that the baseline ends with
    most_traces: int | None


DATA_SETS = {"babi": DataSet([0.25], None), "stepgame": DataSet([], 1500)}


class Point(NamedTuple):
    """A model, and what the run had spent on it."""

    n_traces: int
    n_gold: int
    n_steps: int  # of training
    seconds: float
    error: float
    soundness: float | None


def config_of(data: Path, data_set: str, contender: str, seed: int) -> Settings:
    method, _, variant = contender.partition(", ")
    split = {"validation": 500, "certificate": 800}
    config = pretrained(data, data_set, f"{data_set}-{method}-{seed}", method=method, seed=seed, split=split)
    if method == "answer-only":  # its examples are free, so a new one is better than another pass
        config["student"] |= {"passes": 1}
        config |= {"weak_size": FIRST_ANSWERS, "budget": {"traces": MOST_ANSWERS}}
    elif most := DATA_SETS[data_set].most_traces:
        config["budget"] = {"traces": most}
    config["student"] |= {"gold_answers": bool(variant)}  # a baseline heeds this only with its variant in force
    return varied(config, variant)


def curve(config: Settings) -> list[Point]:
    """Of as much as has been run."""
    if not (folder := runs_folder() / config["name"]).exists():
        return []
    run, points = Run.open(folder), []
    rounds, n_traces, n_gold, n_steps, seconds = iter(run.history.rounds), 0, 0, 0, 0.0
    for step in run.journal.steps:
        seconds += step.seconds
        if isinstance(step.record, Measured):
            round = next(rounds)
            n_traces, n_gold = n_traces + round.queried.n_cot, n_gold + round.n_gold
            n_steps += round.trained.steps
            if round.trained.n_examples:
                counts = (0, n_traces) if config["method"] == "answer-only" else (n_traces, n_gold)
                points.append(Point(*counts, n_steps, seconds, *_graded(run, round.trained.model, config)))
    return points


def _graded(run: Run, model: int, config: Settings) -> Grade:
    stored = WORK / "grades" / f"{run.history.configured.run_id}-{model}.json"
    with suppress(FileNotFoundError):
        return Grade(*json.loads(stored.read_text()))
    predictor = Predictor(run.config, run.components.identities, [model], {model: run.model_folder(model)})
    found = grade(predictor, Path(config["prompts"]["path"]).with_name("test.parquet"))
    stored.parent.mkdir(exist_ok=True)
    stored.write_text(json.dumps(found))
    return found


def show_curves(title: str, curves: Mapping[str, list[Point]]) -> None:
    lines = [
        (
            name,
            *(f"{n:,.0f}" for n in (p.n_traces, p.n_gold, p.n_steps, p.seconds)),
            percent(p.error),
            percent(p.soundness),
        )
        for name, points in curves.items()
        for p in points
    ]
    show(title, ["method", "traces", "gold answers", "training steps", "seconds", "test error", "sound"], lines)


def show_savings(title: str, curves: Mapping[str, list[Point]], baseline: str, errors: Sequence[float]) -> None:
    """Each method's first model that has the error."""
    lines = []
    for name in filter(curves.get, OURS):
        for error in (*errors, *(points[-1].error for points in (curves[name], curves[baseline]))):
            ours, theirs = (next((p for p in curves[own] if p.error <= error), None) for own in (name, baseline))
            cells = ["not reached by both", "", ""]
            if ours and theirs:
                ratios = f"{theirs.n_traces / ours.n_traces:.1f}", f"{ours.seconds / theirs.seconds:.2f}"
                cells = [*ratios, f"{percent(ours.soundness)} and {percent(theirs.soundness)}"]
            lines.append((name, percent(error), *cells))
    header = ["method", "test error", "times fewer traces", "times the seconds", "sound, ours and theirs"]
    show(f"{title}: to the same error as {baseline}", header, lines)


def show_certificates(title: str, configs: Mapping[str, Settings]) -> None:
    folders = {name: runs_folder() / config["name"] for name, config in configs.items()}
    results = {name: result_of(Run.open(folder)) for name, folder in folders.items() if folder.exists()}
    lines = [
        (name, r.stop_reason or "unfinished", f"{r.n_cot:,}", f"{r.n_student:,}", f"{r.seconds:,.0f}")
        for name, r in results.items()
    ]
    show(title, ["method", "ended", "traces or bare answers", "screening rollouts", "seconds"], lines)


def plot(data_set: str, by_seed: Sequence[Mapping[str, list[Point]]]) -> None:
    axes = plots.canvas("teacher traces", "test error", (6.4, 4.0))
    for name, colour in (OURS | {BASELINE: plots.RED}).items():
        for i, points in enumerate(curves[name] for curves in by_seed if curves[name]):
            traces, errors = [p.n_traces for p in points], [p.error for p in points]
            axes.plot(traces, errors, "o-", color=colour, label=None if i else name)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(lambda value, _: percent(value))
    axes.legend(frameon=False)
    plots.save(axes, IMAGES / f"savings-{data_set}.png")


def main() -> None:
    arguments = options(DATA_SETS, train=(1, "with 0, only what has been trained so far is graded"))
    for data_set in arguments.only:
        by_seed = []
        for seed in SEEDS:
            configs = {name: config_of(arguments.data, data_set, name, seed) for name in CONTENDERS}
            if arguments.train:
                in_parallel(partial(tighten, epsilons=[EPSILON]), list(configs.values()), arguments.jobs)
            curves = dict(zip(configs, in_parallel(curve, list(configs.values()), arguments.jobs), strict=True))
            if any(curves.values()):
                title = f"{data_set}, seed {seed}"
                show_curves(title, curves)
                for baseline in filter(curves.get, (BASELINE, UNCHOSEN)):
                    show_savings(title, curves, baseline, DATA_SETS[data_set].errors)
                show_certificates(f"{title}: to a certified {percent(EPSILON)}", configs)
                by_seed.append(curves)
        if by_seed:
            plot(data_set, by_seed)


if __name__ == "__main__":
    main()
