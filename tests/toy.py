"""A task that takes no time to learn: each kind of thing has a number, and some kinds are rare."""

import json
import os
import random
import re
import time
from pathlib import Path


def number_of(prompt):
    return str(7 * int(re.search(r"kind (\d+)", prompt)[1]) % 101)


def rows(n, start=0, kinds=range(40)):
    made = []
    for i in range(start, start + n):
        kind = random.Random(i).choices(kinds, [1 / (rank + 1) ** 1.3 for rank in range(len(kinds))])[0]
        question = f"What is the number of item {i}, which is of kind {kind}?"
        made.append({"question": question, "reasoning": f"Its kind is {kind}.", "answer": number_of(question)})
    return made


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def config(path, **changes):
    return {
        "name": "toy",
        "epsilon": 0.05,
        "folder": str(Path(__file__).parent),
        "prompts": {"path": str(path)},
        "teacher": {"kind": "recorded"},
        "student": {"kind": "python", "class": "toy:Memory"},
    } | changes


def write_toml(path, config):
    def inline(value):
        pairs = value.items() if isinstance(value, dict) else None
        return json.dumps(value) if pairs is None else "{" + ", ".join(f"{k} = {inline(v)}" for k, v in pairs) + "}"

    Path(path).write_text("".join(f"{key} = {inline(value)}\n" for key, value in config.items() if value is not None))
    return path


class Memory:
    first_quota = 16
    generated = 0
    trained_on = []

    def __init__(self):
        self.traces = {}

    def generate(self, prompts):
        Memory.generated += len(prompts)
        return [self.traces.get(number_of(str(prompt)), "Answer: none") for prompt in prompts]

    def train(self, examples, seed):
        Memory.trained_on += [example.input for example in examples]
        self.traces |= {number_of(str(example.input)): example.targets[0] for example in examples}

    def save(self, folder):
        (folder / "traces.json").write_text(json.dumps(self.traces))

    def load(self, folder):
        self.traces = json.loads((folder / "traces.json").read_text())


class Wide(Memory):
    shard_size = 8192


class Hesitant(Memory):
    """Sampled, it is right half the time where the number is even, though it has not learned it."""

    retries = 6

    def sample(self, prompts, seeds):
        texts, numbers = self.generate(prompts), map(number_of, prompts)
        return [
            f"A hunch.\nAnswer: {number}" if int(number) % 2 == 0 and random.Random(seed).random() < 0.5 else text
            for text, number, seed in zip(texts, numbers, seeds, strict=True)
        ]


class Lucky(Hesitant):
    """Its hunches are always right, and teach it nothing."""

    def sample(self, prompts, seeds):
        return [f"A hunch.\nAnswer: {number_of(prompt)}" for prompt in prompts]

    def train(self, examples, seed):
        super().train([example for example in examples if "hunch" not in example.targets[0]], seed)


class Guesser(Memory):
    """Its samples vary where it has not learned the number."""

    def sample(self, prompts, seeds):
        texts = zip(self.generate(prompts), seeds, strict=True)
        return [text.replace("none", "none" if seed % 2 else "few") for text, seed in texts]


class Bluffer(Memory):
    """Where it has not learned an even number, it is right without reasoning, and half of its samples are not."""

    def generate(self, prompts):
        bluffs = (f"Answer: {number_of(prompt) if int(number_of(prompt)) % 2 == 0 else 'none'}" for prompt in prompts)
        return [self.traces.get(number_of(prompt), bluff) for prompt, bluff in zip(prompts, bluffs, strict=True)]

    def sample(self, prompts, seeds):
        texts = zip(self.generate(prompts), super().generate(prompts), seeds, strict=True)
        return [greedy if seed % 2 else learned for greedy, learned, seed in texts]


class Dunce(Memory):
    def train(self, examples, seed):
        pass


class Blank(Dunce):
    def generate(self, prompts):
        return [""] * len(prompts)


class Rote(Memory):
    """It knows only the very items that it was taught, however they are spelled."""

    def generate(self, prompts):
        return [self.traces.get(item_of(prompt), "Answer: none") for prompt in prompts]

    def train(self, examples, seed):
        self.traces |= {item_of(example.input): example.targets[0] for example in examples}


def item_of(prompt):
    return re.search(r"\d+", str(prompt))[0]


class Genius(Memory):
    def generate(self, prompts):
        return [f"Answer: {number_of(prompt)}" for prompt in prompts]


calls = []


def teacher(prompt, sample):
    calls.append((prompt, sample))
    if log := os.environ.get("TOY_LOG"):
        with Path(log).open("a") as file:
            print(prompt, file=file)
    return f"I recall it.\nAnswer: {number_of(prompt)}"


def paid(prompt, sample):
    return {"trace": teacher(prompt, sample), "usd": 0.01}


def slow(prompt, sample):
    time.sleep(0.01)
    return teacher(prompt, sample)


def one_in_four(prompt, sample):
    calls.append((prompt, sample))
    return f"Answer: {number_of(prompt) if random.Random(f'{prompt}{sample}').random() < 0.25 else 'wrong'}"


def always_wrong(prompt, sample):
    calls.append((prompt, sample))
    return "Answer: banana"


def check(answer, row):
    return answer == number_of(row["prompt"]) and row["reasoning"].startswith("Its kind")


def sleepy(answer, row):
    """A banana is always right, and takes a minute to check for as long as a file is there."""
    if answer == "banana" and Path("hang").exists():
        time.sleep(60)
    return answer in (row["answer"], "banana")


def unruly(answer, row):
    print("noise that is not a verdict")
    while answer == "hang":
        pass
    if answer == "die":
        os._exit(1)
    return 1 / len(answer.replace("raise", "")) > 0
