"""The commands that read runs and files."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from autotune.cli import summaries
from autotune.cli.output import Json, RunName, VerifierName, emit, working
from autotune.results.summary import summary
from autotune.results.wording import clipped, table


def status(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Default: all runs.")] = None, as_json: Json = False
) -> None:
    """Show how a run stands, or list all runs."""
    from autotune.commands.load import status

    if run:
        emit(status(run), as_json, summary)
    else:
        emit(status(), as_json, summaries.listing)


def audit(
    run: RunName,
    replay: Annotated[int, Option(min=0, metavar="N", help="Run the stored models again on at least N prompts.")] = 0,
    run_code: Annotated[
        bool, Option("--run-code", help="Import the Python verifier or student that the run names.")
    ] = False,
    rebuild_mlflow: Annotated[
        bool, Option("--rebuild-mlflow", help="If the folder is sound, write MLflow's run anew.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Work a run's record out again, and check it."""
    from autotune.auditing.audit import audit
    from autotune.services.mlflow_mirror import MlflowMirror
    from autotune.storage.run import Run

    with working():
        found = audit(run, replay, run_code, mlflow=not rebuild_mlflow)
        if found.passed and rebuild_mlflow:
            MlflowMirror().sync(Run.open(run), rebuild=True)
            found.unchecked.append("that MLflow agreed: its run has now been written anew from the folder")
    emit(found, as_json, summaries.findings)
    if not found.passed:
        raise Exit(1)


def report(
    run: RunName,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: report.html in the run's folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write a run's report as one HTML file."""
    from autotune.commands.report import write_report
    from autotune.storage.run import Run

    written = write_report(Run.open(run), output)
    ending = ", and logged it to MLflow." if written["in_mlflow"] else ""
    emit(written, as_json, lambda _: f"Wrote {written['path']}{ending}")


def grade(
    file: Annotated[Path, Argument(help="Rows with a `response` and an `answer`; - is standard input.")],
    verifier: VerifierName = None,
    response: Annotated[str | None, Option(metavar="COLUMN", help="Where the responses are.")] = None,
    database: Annotated[Path | None, Option(metavar="FILE", help="For the sql verifier.")] = None,
    as_json: Json = False,
) -> None:
    """Try a verifier on a file of responses."""
    from autotune.commands.grade import graded

    with working(), _or_standard_input(file) as path:
        kind, rows = graded(path, verifier, response, database)
    emit(rows, as_json, partial(summaries.grades, kind))


@contextmanager
def _or_standard_input(file: Path) -> Iterator[Path]:
    if str(file) not in ("-", "/dev/stdin"):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder, Path(folder, "stdin.jsonl").open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        yield Path(copy.name)


def evaluate(
    run: RunName,
    file: Annotated[Path, Argument(help="Prompts with gold answers, as in the run's own file.")],
    by: Annotated[str | None, Option(metavar="COLUMN", help="Break the error down by this column.")] = None,
    failures: Annotated[
        Path | None, Option(metavar="FILE", help="Write the rows that fail: .jsonl, .csv, .parquet.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a run's model on your own file, beside the untrained student."""
    from autotune.cli.progress import display
    from autotune.commands.evaluate import evaluate

    with display() as watcher:
        found = evaluate(run, file, by=by, failures=failures, progress=watcher.advanced)
    emit(found, as_json, repr)


def predict(
    run: RunName,
    prompts: Annotated[Path, Argument(help="A file of prompts.")],
    sample: Annotated[
        bool, Option("--sample", help="Draw from the mixture of the run's models, instead of voting.")
    ] = False,
    seed: Annotated[int | None, Option(min=0, help="For the draws. Default: the run's.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .jsonl, .json, .csv or .parquet file.")] = None,
    as_json: Json = False,
) -> None:
    """Answer new prompts with a run's model. Piped, it prints whole rows as JSON lines."""
    from autotune.cli.progress import display
    from autotune.commands.load import load
    from autotune.commands.writing import require_writable, write_rows

    if output:
        require_writable(output, prompts)
    with display() as watcher:
        predictions = load(run).predict(prompts, sample, seed, watcher.advanced)
    if output:
        written = {"path": str(output), "n": write_rows(predictions, output)}
        emit(written, as_json, "Wrote {n:,} rows to {path}".format_map)
    elif sys.stdout.isatty():
        rows = ((clipped(row["answer"] or "(none)", 30), clipped(row["prompt"], 100)) for row in predictions)
        emit(predictions, as_json, lambda _: table(("answer", "prompt"), rows))
    else:
        emit(predictions, as_json, lambda rows: "\n".join(map(json.dumps, rows)))


def export(
    run: RunName,
    model: Annotated[Path | None, Option(metavar="DIR", help="A PEFT adapter, with tokenizer and model card.")] = None,
    merged: Annotated[bool, Option("--merged", help="With --model: a folder for plain transformers.")] = False,
    pyfunc: Annotated[Path | None, Option(metavar="DIR", help="An MLflow model. An ensemble votes inside it.")] = None,
    register: Annotated[str | None, Option(metavar="NAME", help="With --pyfunc: register it in MLflow.")] = None,
    traces: Annotated[Path | None, Option(metavar="FILE", help="The verified traces, as .jsonl or .parquet.")] = None,
    uncovered: Annotated[Path | None, Option(metavar="FILE", help="The prompts that got no verified trace.")] = None,
    as_json: Json = False,
) -> None:
    """Export a run's model or traces."""
    from autotune.commands.export import export

    with working():
        made = export(
            run, model=model, merged=merged, pyfunc=pyfunc, register=register, traces=traces, uncovered=uncovered
        )
    emit(made, as_json, lambda _: "\n".join(f"{name}: {value}" for name, value in made.items()))


def ui(
    prefect_port: Annotated[int, Option(min=1, max=65535)] = 4200,
    mlflow_port: Annotated[int, Option(min=1, max=65535)] = 5000,
    as_json: Json = False,
) -> None:
    """Serve Prefect's and MLflow's UIs on loopback."""
    from autotune.services.ui import serve

    said = "Prefect: {prefect}\nMLflow:  {mlflow_runs}\nCtrl-C stops both."
    serve(prefect_port, mlflow_port, lambda sites: emit(sites, as_json, said.format_map))
