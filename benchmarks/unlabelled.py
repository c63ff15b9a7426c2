"""Buying where the student is least sure, against buying at random: CLINC150 with gold for 1,500 rows."""

import json
import os
import random
import statistics
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import polars as pl

import autotune
from autotune.results.result import Result
from autotune.results.wording import percent
from benchmarks.common import QUICK_RECIPE, ROOT, SMOL, WORK, Settings, in_parallel, options, run, show

N_LABELLED = 1500
BUDGETS = {"counterexample": 1000, "uniform": 2000}
TEACHER_ERRORS = (0.0, 0.05)


class Student(NamedTuple):
    settings: Settings
    seeds: range
    n_test: int | None  # rows of the test file; None is all


STUDENTS = {
    "linear": Student({"kind": "python", "class": "benchmarks.linear_student:Linear"}, range(10, 15), None),
    "pretrained": Student(
        {"kind": "huggingface", "model": SMOL, "max_new_tokens": 16} | QUICK_RECIPE, range(10, 11), 1500
    ),
}


@contextmanager
def teacher(golds: Mapping[str, str], error: float) -> Iterator[Settings]:
    """A chat server on loopback that knows every intent. On a fixed share of the prompts it names a wrong one."""
    intents = sorted(set(golds.values()))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            rng, intent = random.Random(prompt), golds[prompt]
            if rng.random() < error:
                intent = rng.choice([other for other in intents if other != intent])
            choice = {"message": {"role": "assistant", "content": f"Answer: {intent}"}, "finish_reason": "stop"}
            self.reply({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 5}})

        def do_GET(self) -> None:
            self.reply({"data": [{"id": f"wrong-{error}"}]})

        def reply(self, body: object) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": f"wrong-{error}"}
        yield {"kind": "openai", "template": "{prompt}", "temperature": 0, "concurrency": 4} | address
        server.shutdown()


def files_of(rows: pl.DataFrame, seed: int) -> Settings:
    """The labelled rows are given as traces too, so that every method begins by learning those of the pool."""
    folder, shuffled = WORK / f"clinc-{seed}", rows.sample(fraction=1, shuffle=True, seed=seed)
    folder.mkdir(parents=True, exist_ok=True)
    labelled = shuffled[:N_LABELLED].select("text", answer="intent")
    labelled.write_csv(folder / "path.csv")
    labelled.with_columns(reasoning="Answer: " + pl.col("answer")).write_csv(folder / "owned.csv")
    shuffled[N_LABELLED:].select("text").write_csv(folder / "unlabelled.csv")
    return {key: str(folder / f"{key}.csv") for key in ("path", "owned", "unlabelled")}


def run_and_test(config: Settings, test: pl.DataFrame) -> tuple[Result, float]:
    result = run(config)
    answers = [row["answer"] for row in autotune.load(result.path).predict(test["text"].to_list())]
    return result, statistics.mean(answer != gold for answer, gold in zip(answers, test["intent"], strict=True))


def measure(data: Path, name: str, teacher_error: float, jobs: int) -> Iterator[tuple[str, ...]]:
    student, rows = STUDENTS[name], pl.read_csv(data / "clinc" / "train.csv")
    test = pl.read_csv(data / "clinc" / "test.csv").sample(fraction=1, shuffle=True, seed=0)[: student.n_test]
    with teacher({text.strip(): intent for text, intent in rows.iter_rows()}, teacher_error) as source:
        for method, traces in BUDGETS.items():
            shared = {"method": method, "epsilon": 0.02, "folder": str(ROOT), "budget": {"traces": traces}}
            shared |= {"teacher": source, "student": student.settings}
            configs = [
                shared
                | {"name": f"logs-{name}-{method}-{teacher_error}-{seed}", "seed": seed}
                | {"prompts": files_of(rows, seed)}
                for seed in student.seeds
            ]
            results, errors = zip(*in_parallel(partial(run_and_test, test=test), configs, jobs), strict=True)
            yield (
                percent(teacher_error),
                method,
                f"{max(result.n_cot for result in results):,}",
                f"{percent(statistics.median(errors))} ({percent(min(errors))}–{percent(max(errors))})",
                percent(statistics.median(result.teacher_error for result in results)),
                f"{statistics.median(result.n_student for result in results):,.0f}",
            )


def main() -> None:
    arguments = options(STUDENTS)
    os.environ["OPENAI_API_KEY"] = "none"
    header = ["teacher's error", "method", "traces", "test error", "teacher's, as measured", "screening rollouts"]
    for name in arguments.only:
        for error in TEACHER_ERRORS:
            show(f"CLINC150 with the {name} student", header, measure(arguments.data, name, error, arguments.jobs))


if __name__ == "__main__":
    main()
