"""Build the data sets of the examples and the benchmarks from their public sources.

    python examples/make_data.py            # all, into examples/data/
    python examples/make_data.py babi       # babi/{train,test}.parquet
    python examples/make_data.py stepgame   # stepgame/{train,test}.parquet
    python examples/make_data.py gsm8k      # gsm8k/{train,test,graded}.jsonl
    python examples/make_data.py snips      # snips/{train,test}.jsonl
    python examples/make_data.py clinc      # clinc/{train,test}.csv

bAbI 1.2 is by Weston et al. (Facebook; CC BY 3.0). GSM8K is by Cobbe et al. (OpenAI; MIT).
SNIPS 2017 is by Coucke et al. (CC0). CLINC150 is by Larson et al. (CC BY 3.0).
StepGame is by Shi, Zhang and Lipani (MIT).
"""

import argparse
import io
import json
import random
import re
import tarfile
import urllib.request
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import polars as pl

# The authors' own host no longer has the archive. This is the copy that Keras's examples download.
BABI_URL = "https://s3.amazonaws.com/text-datasets/babi_tasks_1-20_v1-2.tar.gz"
STEPGAME_COMMIT = "5e6aff1563a6d7f46ee1f1aeff98b94e68c29005"
STEPGAME_URL = (
    f"https://raw.githubusercontent.com/ZhengxiangShi/StepGame/{STEPGAME_COMMIT}/Dataset/CompleteVersion/clean"
)
GSM8K_COMMIT = "3101c7d5072418e28b9008a6636bde82a006892c"
GSM8K_URL = f"https://raw.githubusercontent.com/openai/grade-school-math/{GSM8K_COMMIT}/grade_school_math/data"
SNIPS_COMMIT = "b86ac7f1577868c42158d0dec77db50956046696"
SNIPS_URL = f"https://raw.githubusercontent.com/sonos/nlu-benchmark/{SNIPS_COMMIT}/2017-06-custom-intent-engines"
CLINC_COMMIT = "828f8093932c8fe6ca7936c3d2e52903b1c523de"
CLINC_URL = f"https://raw.githubusercontent.com/clinc/oos-eval/{CLINC_COMMIT}/data/data_full.json"

BABI_FILE = re.compile(r"/en-10k/qa(?P<task>\d+)_.*_(?:train|test)\.txt$")
BABI_TASKS_LEFT_OUT = {3, 16, 17, 18, 19}
BABI_MAX_SENTENCES = 8
BABI_TEST_ROWS = 3000
BABI_UNUSED_ROWS = 3000  # in neither table, so that the tables are the ones that the benchmarks were run on
STEPGAME_AGENT = re.compile(r"\b[A-Z]\b")
STEPGAME_STEPS = {
    "left": (-1, 0),
    "right": (1, 0),
    "above": (0, 1),
    "below": (0, -1),
    "upper-left": (-1, 1),
    "upper-right": (1, 1),
    "lower-left": (-1, -1),
    "lower-right": (1, -1),
}
STEPGAME_FAULTY = {  # wordings that are vague, or that the data set uses for another relation; a model-labelled list
    "0 and 1 are both there with the object 0 is to the right of object 1.",
    "0 and 1 are horizontal and 0 is to the right of 1.",
    "0 and 1 are parallel, and 0 is to the right of 1.",
    "0 and 1 are parallel, and 0 on the right of 1.",
    "0 is diagonally left and above 0.",
    "0 is placed at the bottom of 1.",
    "0 is positioned below 1 and to the left.",
    "0 is positioned in the front right corner of 1.",
    "0 is there and 1 is at the 10 position of a clock face.",
    "0 is to the right and above 1 at an angle of about 45 degrees.",
}
STEPGAME_TEST_ROWS = 3000
STEPGAME_UNUSED_ROWS = 3000
GSM8K_GRADED_MODELS = ("6b_finetuning", "175b_verification")  # the weakest and the strongest of the four
SNIPS_INTENTS = (
    "AddToPlaylist",
    "BookRestaurant",
    "GetWeather",
    "PlayMusic",
    "RateBook",
    "SearchCreativeWork",
    "SearchScreeningEvent",
)
SNIPS_TEST_ROWS = 1000


class BabiRow(NamedTuple):
    question: str  # the story so far, and then the question
    reasoning: str  # the supporting facts
    answer: str
    task: int


def read_source(source: str) -> bytes:
    """The bytes of a URL or of a local file."""
    try:
        if source.startswith(("http://", "https://")):
            with urllib.request.urlopen(source, timeout=60) as response:
                return response.read()
        return Path(source).read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {source}: {error}. To use a copy of your own, see --help.") from None


def babi_rows(text: str, task: int) -> Iterator[BabiRow]:
    """The questions of one file. Lines are numbered, and line 1 starts a new story.

    A line is a sentence, "1 Mary moved to the bathroom.", or a question with its answer and the
    numbers of its supporting facts, parted by tabs: "3 Where is Mary?<tab>bathroom<tab>1".
    """
    story: dict[str, str] = {}
    for line in text.splitlines():
        number, _, content = line.partition(" ")
        if number == "1":
            story = {}
        if "\t" not in content:
            story[number] = content.strip()
        elif len(story) <= BABI_MAX_SENTENCES:
            question, answer, supporting = content.split("\t")
            yield BabiRow(
                question=" ".join([*story.values(), question.strip()]),
                reasoning=" ".join(story[fact] for fact in supporting.split()),
                answer=answer,
                task=task,
            )


def read_babi(archive: bytes) -> list[BabiRow]:
    """The rows of the train and test files together, by file name, whatever order the archive has them in."""
    files = []
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            found = BABI_FILE.search(member.name)
            if found and int(found["task"]) not in BABI_TASKS_LEFT_OUT:
                files.append((member.name, int(found["task"]), tar.extractfile(member).read().decode()))
    return [row for _, task, text in sorted(files) for row in babi_rows(text, task)]


def make_babi(source: str, folder: Path) -> None:
    distinct: dict[str, BabiRow] = {}
    for row in read_babi(read_source(source)):
        distinct.setdefault(row.question, row)
    rows = list(distinct.values())
    n_train = len(rows) - BABI_TEST_ROWS - BABI_UNUSED_ROWS
    if n_train <= 0:
        raise SystemExit(f"{source} has only {len(rows)} questions under en-10k/. Is it the archive of bAbI 1.2?")
    random.Random(0).shuffle(rows)
    table = pl.DataFrame(rows, schema=BabiRow._fields, orient="row")
    folder.mkdir(parents=True, exist_ok=True)
    table.head(n_train).write_parquet(folder / "train.parquet")
    table.slice(n_train, BABI_TEST_ROWS).write_parquet(folder / "test.parquet")


def stepgame_wording(sentence: str) -> tuple[str, list[str]]:
    """The sentence with its agents numbered as they appear, and their names."""
    agents = list(dict.fromkeys(STEPGAME_AGENT.findall(sentence)))
    return STEPGAME_AGENT.sub(lambda found: str(agents.index(found[0])), sentence), agents


def stepgame_meanings(one_hop: list[dict]) -> dict[str, tuple[int, int]]:
    """For each wording, where its first agent is from its second. A story of one sentence shows that by its label."""
    meanings = {}
    for problem in one_hop:
        wording, agents = stepgame_wording(problem["story"][0])
        x, y = STEPGAME_STEPS[problem["label"]]
        meanings[wording] = (x, y) if agents == STEPGAME_AGENT.findall(problem["question"]) else (-x, -y)
    return {wording: step for wording, step in meanings.items() if wording not in STEPGAME_FAULTY}


def stepgame_trace(problem: dict, meanings: dict[str, tuple[int, int]]) -> str | None:
    """The path between the question's agents, with the running offset. None if a sentence is faulty."""
    steps = {}
    for wording, agents in map(stepgame_wording, problem["story"]):
        if wording not in meanings:
            return None
        (one, other), (x, y) = agents, meanings[wording]
        steps |= {(one, other): (x, y), (other, one): (-x, -y)}
    start, goal = STEPGAME_AGENT.findall(problem["question"])
    paths = [[start]]
    while (path := paths.pop(0))[-1] != goal:
        paths += [[*path, other] for one, other in steps if one == path[-1] and other not in path]
    names, x, y, sentences = {step: name for name, step in STEPGAME_STEPS.items()}, 0, 0, []
    for one, other in pairwise(path):
        step = steps[one, other]
        x, y = x + step[0], y + step[1]
        sentences.append(f"{one} {names[step]} {other} ({x},{y}).")
    return " ".join(sentences)


def make_stepgame(source: str, folder: Path) -> None:
    problems = [
        problem
        for hops in (1, 2, 3)
        for part in ("train", "test")
        for problem in json.loads(read_source(f"{source}/qa{hops}_{part}.json")).values()
    ]
    meanings = stepgame_meanings([problem for problem in problems if len(problem["story"]) == 1])
    distinct = {}
    for problem in problems:
        if trace := stepgame_trace(problem, meanings):
            question = " ".join([*problem["story"], problem["question"]])
            distinct[question] = (question, trace, problem["label"], len(problem["story"]))
    rows = list(distinct.values())
    random.Random(0).shuffle(rows)
    table = pl.DataFrame(rows, schema=["question", "reasoning", "answer", "hops"], orient="row")
    folder.mkdir(parents=True, exist_ok=True)
    table.slice(STEPGAME_TEST_ROWS + STEPGAME_UNUSED_ROWS).write_parquet(folder / "train.parquet")
    table.head(STEPGAME_TEST_ROWS).write_parquet(folder / "test.parquet")


def graded_rows(solutions: str) -> Iterator[dict[str, str | bool]]:
    """One row for each published model solution, with the authors' verdict on it."""
    for line in solutions.splitlines():
        problem = json.loads(line)
        for model in GSM8K_GRADED_MODELS:
            yield {
                "question": problem["question"],
                "answer": problem["ground_truth"].rpartition("A: ")[2],
                "response": problem[model]["solution"],
                "correct": problem[model]["is_correct"],
            }


def make_gsm8k(source: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("train.jsonl", "test.jsonl"):
        (folder / name).write_bytes(read_source(f"{source}/{name}"))
    solutions = read_source(f"{source}/example_model_solutions.jsonl").decode()
    lines = [json.dumps(row) + "\n" for row in graded_rows(solutions)]
    (folder / "graded.jsonl").write_text("".join(lines), encoding="utf-8")


def snips_rows(source: str) -> Iterator[dict]:
    """A request is in pieces, some of which name a slot. Those that fill one slot twice are left out."""
    for intent in SNIPS_INTENTS:
        for name in (f"train_{intent}_full.json", f"validate_{intent}.json"):
            text = read_source(f"{source}/{intent}/{name}").decode(errors="replace")  # one file has a broken emoji
            for request in json.loads(text)[intent]:
                question = " ".join("".join(piece["text"] for piece in request["data"]).split())
                slots = [(piece["entity"], piece["text"].strip()) for piece in request["data"] if "entity" in piece]
                if len(dict(slots)) == len(slots) and "\ufffd" not in question:
                    yield {"question": question, "answer": {"name": intent, "arguments": dict(slots)}, "intent": intent}


def make_snips(source: str, folder: Path) -> None:
    distinct: dict[str, dict] = {}
    for row in snips_rows(source):
        distinct.setdefault(row["question"].lower(), row)
    lines = [json.dumps(row) + "\n" for row in distinct.values()]
    random.Random(0).shuffle(lines)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(lines[SNIPS_TEST_ROWS:]))
    (folder / "test.jsonl").write_text("".join(lines[:SNIPS_TEST_ROWS]))


def make_clinc(source: str, folder: Path) -> None:
    """The requests that are in scope. The authors' validation rows join the training rows."""
    parts = json.loads(read_source(source))
    tested = {text for text, _ in parts["test"]}
    distinct: dict[str, list[str]] = {}
    for row in parts["train"] + parts["val"]:
        if row[0] not in tested:
            distinct.setdefault(row[0], row)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", list(distinct.values())), ("test", parts["test"])):
        random.Random(0).shuffle(rows)
        pl.DataFrame(rows, schema=["text", "intent"], orient="row").write_csv(folder / f"{name}.csv")


MAKERS = {"babi": make_babi, "stepgame": make_stepgame, "gsm8k": make_gsm8k, "snips": make_snips, "clinc": make_clinc}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", choices=MAKERS, help="build this data set alone")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data", help="default: examples/data")
    parser.add_argument("--babi-source", default=BABI_URL, help="URL or path of the tasks_1-20_v1-2 tar archive")
    parser.add_argument("--stepgame-source", default=STEPGAME_URL, help="URL or path of CompleteVersion/clean")
    parser.add_argument("--gsm8k-source", default=GSM8K_URL, help="URL or path of the folder grade_school_math/data")
    parser.add_argument("--snips-source", default=SNIPS_URL, help="URL or path of 2017-06-custom-intent-engines")
    parser.add_argument("--clinc-source", default=CLINC_URL, help="URL or path of data_full.json")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else MAKERS:
        MAKERS[name](getattr(arguments, f"{name}_source"), arguments.out / name)
        print(f"Wrote {arguments.out / name}")


if __name__ == "__main__":
    main()
