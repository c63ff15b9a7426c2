"""Screening, sampling and training, side by side with transformers, TRL and llama.cpp. Run it on an idle machine."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import autotune
from autotune import draws
from autotune.commands.export import export_model
from autotune.types import Example, TrainingRun, with_answer
from autotune.verifiers.extract import extract
from benchmarks import peers
from benchmarks.common import COMMAND, SMOL, WORK, babi, measured, options, run, show, timed

ATTENTIONS, BATCHES, SLOTS = ("sdpa", "eager"), (32, 128), (16, 48)
SHORT, LONG = 48, 128  # new tokens


def row(work: str, peer: str, n: int, ours: float, theirs: float, note: str = "") -> tuple[str, ...]:
    print(work, peer, ours, theirs, note, file=sys.stderr, flush=True)
    return work, peer, f"{n / ours:.1f}", f"{n / theirs:.1f}", f"{theirs / ours:.1f}×", note


def agreement(ours: Sequence[str], theirs: Sequence[str], read: Callable[[str], Any] = extract) -> str:
    return f"{sum(read(a) == read(b) for a, b in zip(ours, theirs, strict=True))} of {len(ours)} the same"


class Speed:
    """The short traces are bAbI's, from a trained model. The long ones are GSM8K's, from the untrained one."""

    def __init__(self, data: Path) -> None:
        self.short = pl.read_parquet(data / "babi" / "test.parquet")
        self.long = pl.read_ndjson(data / "gsm8k" / "test.jsonl")
        tiny = {"split": {"validation": 8, "certificate": 8}, "budget": {"traces": 128}}
        self.tuned = autotune.load(run(babi(data, "speed", method="uniform", **tiny)).path)
        if not (merged := WORK / "speed-merged").exists():
            export_model(self.tuned, merged, merged=True)
        self.merged, self.student = str(merged), self.tuned.predictor.components.student
        self.model = self.student.load(*self.tuned.predictor.folders.values())
        self.questions = self.short["question"].to_list()
        self.tuned.predict(self.questions[-8:])

    def screening(self) -> Iterator[tuple[str, ...]]:
        loaded = {attention: peers.load(self.merged, attention) for attention in ATTENTIONS}
        trials = {
            (a, b): timed(partial(peers.generate, loaded[a], self.questions[-128:], SHORT, b))[0]
            for a, b in product(ATTENTIONS, BATCHES)
        }
        attention, batch = min(trials, key=trials.__getitem__)
        peer, generate = f"`generate` ({attention}, batch {batch})", partial(peers.generate, loaded[attention])
        for prompts in (self.questions[:32], self.questions[:512]):
            ours, predictions = timed(partial(self.tuned.predict, prompts))
            theirs, texts = timed(partial(generate, prompts, SHORT, batch))
            yield row(
                f"`predict`, {len(prompts)} short",
                peer,
                len(prompts),
                ours,
                theirs,
                agreement([p["response"] for p in predictions], texts),
            )

        script = (sys.executable, "-m", "benchmarks.peers", self.merged)
        for n in (64, 768):
            with tempfile.TemporaryDirectory() as folder:
                self.short[512 : 512 + n].write_ndjson(file := Path(folder, "prompts.jsonl"))
                ours = measured(*COMMAND, "predict", "speed", file)[0]
                theirs = measured(*script, file, attention, batch, SHORT)[0]
            yield row(f"the command, {n:,} short", "a script of the same", n, ours, theirs, "with start-up")

        prompts, seeds = self.questions[:24], draws.mix(0, np.arange(24 * 16)).reshape(-1, 16)
        ours = timed(partial(self.model.sample, prompts, seeds))[0]
        yield row(
            "16 samples each, 24 short", peer, 24 * 16, ours, timed(partial(generate, prompts, SHORT, batch, 16))[0]
        )

        prompts, base = self.long["question"][:64].to_list(), replace(self.student.load(None), max_new_tokens=LONG)
        base.greedy(["warm"])
        ours, rollouts = timed(partial(base.greedy, prompts))
        theirs, texts = timed(partial(peers.generate, peers.load(SMOL, attention), prompts, LONG, batch))
        yield row(
            "greedy, 64 long", peer, 64, ours, theirs, agreement(rollouts.texts, texts, str) + ", token for token"
        )

    def llama(self) -> Iterator[tuple[str, ...]]:
        if shutil.which("llama-server"):
            prompts = self.questions[:192]
            self.tuned.predict(prompts[:1])
            ours, rollouts = timed(partial(self.model.greedy, prompts))
            trials = {}
            for slots in SLOTS:
                with peers.llama_server(self.merged, slots) as complete:
                    trials[slots] = timed(partial(complete, self.student.codec.prompts(prompts), SHORT))
            slots = min(trials, key=trials.__getitem__)
            peer, (theirs, texts) = f"llama.cpp (f16, {slots} slots)", trials[slots]
            yield row(
                f"greedy, {len(prompts)} short", peer, len(prompts), ours, theirs, agreement(rollouts.texts, texts)
            )

    def training(self) -> Iterator[tuple[str, ...]]:
        short = [(q, with_answer(r, a)) for q, r, a in self.short.select("question", "reasoning", "answer").iter_rows()]
        self.student.recipe = replace(self.student.recipe, min_steps=0)
        with tempfile.TemporaryDirectory() as scratch:
            choices = list(product(ATTENTIONS, (True, False)))
            trials = {  # the first is run twice, since it pays for the imports
                own: timed(partial(peers.train, SMOL, *own, self._tokens(short[-8:]), 1, Path(scratch)))[0]
                for own in (choices[0], *choices)
            }
            attention, autocast = min(trials, key=trials.__getitem__)
            train = partial(peers.train, SMOL, attention, autocast)
            for name, examples, unseen in (
                ("short", short[:64], short[-64:]),
                ("long", self.long[:32].rows(), self.long[-32:].rows()),
            ):
                (mine := Path(scratch, name)).mkdir()
                training_run = TrainingRun([Example(prompt, (trace,)) for prompt, trace in examples], None, 0, mine)
                ours, learned = timed(partial(self.student.train, training_run, mine))
                other = Path(scratch, f"trl-{name}")
                theirs = timed(partial(train, self._tokens(examples), learned.steps, other))[0]
                shutil.copy(mine / "limits.json", other)
                losses = [-self.student.load(f).log_probs(*zip(*unseen, strict=True)).mean() for f in (mine, other)]
                note = "{:.2f} and {:.2f} nats a held-out trace".format(*losses)
                yield row(
                    f"LoRA, {len(examples)} {name}, 2 passes",
                    f"TRL ({attention}{', autocast' * autocast})",
                    8 * learned.steps,
                    ours,
                    theirs,
                    note,
                )

    def _tokens(self, examples: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        prompts, traces = zip(*examples, strict=True)
        return list(zip(self.student.codec.prompts(prompts), self.student.codec.targets(traces), strict=True))


if __name__ == "__main__":
    arguments = options(["screening", "llama", "training"])
    speed = Speed(arguments.data)
    rows = [line for part in arguments.only for line in getattr(speed, part)()]
    title = f"{peers.DEVICE}, {speed.student.network.module.dtype}, {torch.get_num_threads()} threads"
    show(title, ["work", "peer", "ours a second", "theirs", "ratio", "check"], rows)
