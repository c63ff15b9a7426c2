"""The commands that set up and carry out runs."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli import summaries
from autotune.cli.output import Json, Overrides, RunName, VerifierName, emit, working
from autotune.errors import InputError
from autotune.results.summary import summary

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A TOML file.")]


class Demo(StrEnum):
    automaton = "automaton"
    addition = "addition"


def demo(
    problem: Annotated[Demo, Argument()] = Demo.automaton, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Try a built-in problem, with nothing to download."""
    from autotune.cli.progress import display
    from autotune.commands import compare

    is_automaton = problem == Demo.automaton
    config = {"name": f"demo-{problem}", "epsilon": 0.01 if is_automaton else 0.02, "problem": {"name": problem.value}}
    config["student"] = {"kind": "table" if is_automaton else "transformer"}
    with display() as watcher:
        results = compare.compare(
            config, compare.METHODS if is_automaton else ["counterexample"], 1, overrides or (), watcher=watcher
        )
    emit(results, as_json, summaries.comparison)
    print(f"Next: autotune report {results[-1].name}", file=sys.stderr)


def init(
    prompts: Annotated[Path, Argument(help="A file of prompts and answers, or a folder or glob of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The config to write.")] = Path("autotune.toml"),
    prompt: Annotated[str | None, Option(metavar="COLUMN", help="Or a template: '{story} {question}'.")] = None,
    answer: Annotated[str | None, Option(metavar="COLUMN", help="Where the gold answers are.")] = None,
    verifier: VerifierName = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a commented config for a prompt file, and show how a row is read."""
    from autotune.commands.init import init

    with working():
        written = init(prompts, output, prompt, answer, verifier, overrides or ())
    emit(written, as_json, summaries.new_config)


def plan(
    config: ConfigFile,
    pilot: Annotated[int, Option(min=0, metavar="N", help="Buy N traces into the store, and show them.")] = 0,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check everything and estimate; spends nothing."""
    from autotune.commands.plan import plan

    with working():
        estimate = plan(config, overrides or (), pilot)
    emit(estimate, as_json, summaries.estimate)


def run(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Start the run, or continue it if it exists."""
    from autotune.cli.progress import display
    from autotune.commands import launch

    with display() as watcher:
        result = launch.run(config, overrides or (), watcher=watcher)
    emit(result, as_json, summary)


def resume(run: RunName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Continue from the run's folder alone."""
    from autotune.cli.progress import display
    from autotune.commands import launch

    with display() as watcher:
        result = launch.resume(run, overrides or (), watcher=watcher)
    emit(result, as_json, summary)


def compare(
    config: ConfigFile,
    methods: Annotated[
        str, Option(help="Also: autotune-stochastic, filter-once, answer-only.")
    ] = "uniform,autotune,counterexample",
    seeds: Annotated[int, Option(min=1, help="How many, counting up from the config's.")] = 1,
    equal_traces: Annotated[
        int | None, Option(min=1, metavar="N", help="Give each method N traces, and compare errors.")
    ] = None,
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf. Default: under AUTOTUNE_HOME.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run several methods and seeds side by side."""
    from autotune.cli.progress import display
    from autotune.commands.compare import compare

    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"{plot} must end in .png, .svg or .pdf.")
    with display() as watcher:
        names = [name.strip() for name in methods.split(",") if name.strip()]
        results = compare(config, names, seeds, overrides or (), equal_traces=equal_traces, watcher=watcher)
    emit(results, as_json, lambda results: summaries.comparison(results, equal_traces is not None))
    from autotune.commands import plots

    plots.save(
        plots.comparison(results),
        plot := plot or Path(results[0].path).parents[1] / "comparisons" / f"{config.stem}.png",
    )
    print(f"Plot: {plot}", file=sys.stderr)


def schedule(
    config: Annotated[Path | None, Argument(metavar="[CONFIG]", help="A TOML file.")] = None,
    cron: Annotated[str | None, Option(help='Such as "0 2 * * *".')] = None,
    timezone: Annotated[str, Option(help="For --cron, such as Europe/Paris.")] = "UTC",
    every: Annotated[float | None, Option(metavar="SECONDS")] = None,
    show: Annotated[bool, Option("--list", help="List the schedules.")] = False,
    remove: Annotated[str | None, Option(metavar="NAME", help="Remove a schedule. Its run stays.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run on a schedule, as a Prefect deployment."""
    if (config is not None) + show + (remove is not None) != 1:
        raise InputError("Give one of: a config with --cron or --every; --list; --remove NAME.")
    from autotune.commands import schedule

    if show:
        emit(schedule.schedules(), as_json, summaries.schedules)
    elif remove is not None:
        schedule.remove(remove)
        emit({"removed": remove}, as_json, lambda _: f"Removed the schedule {remove}.")
    elif config:
        said = "Serving the schedule {name}, until this process is stopped. Prefect is at {url}."
        schedule.schedule(
            config, overrides or (), cron, every, timezone, lambda made: emit(made, as_json, said.format_map)
        )
