"""Screening, sampling and training, side by side with transformers, TRL and llama.cpp. Run it on an idle machine.

Each part runs in the device's own dtype, and as `PART-fp32` in float32. A peer's settings are the best of a few, tried
on the training prompts by the `tuning` part and kept in .benchmarks/. Everything is then timed on the test prompts.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import autotune
from autotune import draws
from autotune.commands.export import export_model
from autotune.commands.load import Tuned
from autotune.config.loading import load_config
from autotune.types import Example, TrainingRun, with_answer
from autotune.verifiers.extract import extract
from benchmarks import peers
from benchmarks.common import COMMAND, SMOL, WORK, babi, measured, options, run, show
from benchmarks.common import timed as wall_timed

ATTENTIONS, SLOTS = ("sdpa", "eager"), (16, 48)
SHORT, LONG, UNEQUAL = 48, 128, 384  # limits of new tokens; most replies run into the second
MERGED, PEER_SETTINGS = WORK / "speed-merged", WORK / "peer-settings.json"
Rows = Iterator[tuple[str, ...]]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """On one thread of a CPU it is processor time, with that of child processes, which other work disturbs less."""
    is_one_thread = peers.DEVICE.type == "cpu" and torch.get_num_threads() == 1
    clock = (lambda: sum(os.times()[:4])) if is_one_thread else time.perf_counter
    started, result = clock(), work()
    return clock() - started, result


def row(work: str, peer: str, n: int, ours: float, theirs: float, note: str = "") -> tuple[str, ...]:
    print(work, peer, ours, theirs, note, file=sys.stderr, flush=True)
    return work, peer, f"{n / ours:.2f}", f"{n / theirs:.2f}", f"{theirs / ours:.2f}×", note


def agreement(ours: Sequence[str], theirs: Sequence[str], read: Callable[[str], Any] = extract) -> str:
    return f"{sum(read(a) == read(b) for a, b in zip(ours, theirs, strict=True))} of {len(ours)} the same"


def best_settings(name: str, work: Callable[..., Any], *choices: Sequence[Any]) -> list[Any]:
    """The arguments with which `work` takes least time, found by changing one at a time."""

    @cache
    def seconds(*settings: Any) -> float:
        print(name, settings, spent := timed(partial(work, *settings))[0], file=sys.stderr, flush=True)
        return spent

    known = json.loads(PEER_SETTINGS.read_text()) if PEER_SETTINGS.exists() else {}
    if name not in known:
        best = [values[0] for values in choices]
        for i, values in enumerate(choices):
            best = min(([*best[:i], value, *best[i + 1 :]] for value in values), key=lambda one: seconds(*one))
        PEER_SETTINGS.write_text(json.dumps(known := known | {name: best}))
    return known[name]


def trained(data: Path) -> Tuned:
    """SmolLM2 after 128 of bAbI's traces. Its merged weights are in `MERGED`."""
    tiny = {"split": {"validation": 8, "certificate": 8}, "budget": {"traces": 128}}
    tuned = autotune.load(run(babi(data, "speed", method="uniform", **tiny)).path)
    if not MERGED.exists():
        export_model(tuned, MERGED, merged=True)
    return tuned


class Speed:
    """The short traces are bAbI's, from a trained model. The long ones are GSM8K's, from the untrained one."""

    def __init__(self, data: Path, dtype: str) -> None:
        self.data, self.dtype = data, dtype
        self.scale = 1 if dtype == "float32" else 2  # of the number of prompts
        self.short = pl.read_parquet(data / "babi" / "test.parquet")
        self.long = pl.read_ndjson(data / "gsm8k" / "test.jsonl")
        self.questions = self.short["question"].to_list()
        self.predictor = trained(data).predictor
        self.predictor = replace(self.predictor, config=load_config(self.predictor.config, [f"student.dtype={dtype}"]))
        self.student = self.predictor.components.student
        self.model = self.student.load(*self.predictor.folders.values())
        self.predictor.predict(self.questions[-8:])

    def tuning(self) -> Rows:
        self._generate("short"), self._generate("long"), self._trl()
        return iter(())

    def _generate(self, kind: str) -> tuple[str, Callable[..., list[str]], list[Any]]:
        """`generate` at its best: its name, the function, and its settings."""
        if kind == "short":
            model, limit, batches = str(MERGED), SHORT, (32, 16, 64, 128)
            prompts = pl.read_parquet(self.data / "babi" / "train.parquet")["question"][-64 * self.scale :].to_list()
        else:
            model, limit, batches = SMOL, LONG // 2, (32, 16, 64)
            prompts = pl.read_ndjson(self.data / "gsm8k" / "train.jsonl")["question"][-32 * self.scale :].to_list()
        load = cache(partial(peers.load, model, dtype=self.dtype))
        attention, batch = best_settings(
            f"generate {kind} {self.dtype}",
            lambda attention, batch: peers.generate(load(attention), prompts, limit, batch),
            ATTENTIONS,
            [batch for batch in batches if batch <= len(prompts)],
        )
        generate = partial(peers.generate, load(attention), batch=batch)
        generate(prompts[:2], 2)
        return f"`generate` ({attention}, batch {batch})", generate, [attention, batch]

    def screening(self) -> Rows:
        peer, generate, _ = self._generate("short")
        prompts = self.questions[: 64 * self.scale]
        ours, predictions = timed(partial(self.predictor.predict, prompts))
        theirs, texts = timed(partial(generate, prompts, SHORT))
        note = agreement([prediction["response"] for prediction in predictions], texts)
        yield row(f"`predict`, {len(prompts)} short", peer, len(prompts), ours, theirs, note)
        yield self._long("long", self.long["question"][: 16 * self.scale].to_list(), LONG)

    def unequal(self) -> Rows:
        yield self._long(
            "long of unequal length", self.long["question"][100 : 100 + 16 * self.scale].to_list(), UNEQUAL
        )

    def _long(self, work: str, prompts: list[str], limit: int) -> tuple[str, ...]:
        peer, generate, _ = self._generate("long")
        base = replace(self.student.load(None), max_new_tokens=limit)
        replace(base, max_new_tokens=2).greedy(["warm"])
        ours, rollouts = timed(partial(base.greedy, prompts))
        theirs, texts = timed(partial(generate, prompts, limit))
        mean = np.mean([len(tokens) for tokens in self.student.codec.targets(rollouts.texts)])
        note = f"{agreement(rollouts.texts, texts, str)}, token for token; {mean:.0f} tokens on average"
        return row(f"greedy, {len(prompts)} {work}", peer, len(prompts), ours, theirs, note)

    def sampling(self) -> Rows:
        peer, generate, _ = self._generate("short")
        prompts, seeds = self.questions[:24], draws.mix(0, np.arange(24 * 16)).reshape(-1, 16)
        ours = timed(partial(self.model.sample, prompts, seeds))[0]
        theirs = timed(partial(generate, prompts, SHORT, samples=16))[0]
        yield row("16 samples each, 24 short", peer, seeds.size, ours, theirs)

    def command(self) -> Rows:
        script, n = (sys.executable, "-m", "benchmarks.peers", MERGED), 64
        settings = self._generate("short")[2]
        with tempfile.TemporaryDirectory() as folder:
            self.short[512 : 512 + n].write_ndjson(file := Path(folder, "prompts.jsonl"))
            ours = timed(partial(measured, *COMMAND, "predict", "speed", file))[0]
            theirs = timed(partial(measured, *script, file, *settings, SHORT))[0]
        yield row(f"the command, {n} short", "a script of the same", n, ours, theirs, "with start-up")

    def llama(self) -> Rows:
        if shutil.which("llama-server"):
            prompts = self.questions[:192]
            self.predictor.predict(prompts[:1])
            ours, rollouts = wall_timed(partial(self.model.greedy, prompts))
            trials = {}
            for slots in SLOTS:
                with peers.llama_server(str(MERGED), slots) as complete:
                    trials[slots] = wall_timed(partial(complete, self.student.codec.prompts(prompts), SHORT))
            slots = min(trials, key=trials.__getitem__)
            peer, (theirs, texts) = f"llama.cpp (f16, {slots} slots)", trials[slots]
            yield row(
                f"greedy, {len(prompts)} short", peer, len(prompts), ours, theirs, agreement(rollouts.texts, texts)
            )

    def _trl(self) -> tuple[str, Callable[..., None]]:
        pairs, train = self._tokens(self._short_examples()[-72:-64]), partial(peers.train, SMOL, self.dtype)
        with tempfile.TemporaryDirectory() as scratch:
            train("sdpa", False, pairs[:1], 1, Path(scratch))  # which pays for the imports
            attention, autocast = best_settings(
                f"TRL {self.dtype}",
                lambda *settings: train(*settings, pairs, 1, Path(scratch)),
                ATTENTIONS,
                (False,) if self.dtype == "float32" else (False, True),
            )
        return f"TRL ({attention}{', autocast' * autocast})", partial(train, attention, autocast)

    def training(self) -> Rows:
        peer, train = self._trl()
        short, long = self._short_examples(), self.long.rows()
        self.student.recipe = self.student.recipe.with_exactly(passes=2)
        for name, examples, unseen in (("short", short[:16], short[-16:]), ("long", long[:8], long[-8:])):
            with tempfile.TemporaryDirectory() as scratch:
                mine, other = Path(scratch, "ours"), Path(scratch, "theirs")
                mine.mkdir()
                training_run = TrainingRun([Example(prompt, (trace,)) for prompt, trace in examples], None, 0, mine)
                ours, learned = timed(partial(self.student.train, training_run, mine))
                theirs = timed(partial(train, self._tokens(examples), learned.steps, other))[0]
                shutil.copy(mine / "limits.json", other)
                losses = [-self.student.load(f).log_probs(*zip(*unseen, strict=True)).mean() for f in (mine, other)]
            note = "{:.2f} and {:.2f} nats a held-out trace".format(*losses)
            yield row(f"LoRA, {len(examples)} {name}, 2 passes", peer, 8 * learned.steps, ours, theirs, note)

    def _short_examples(self) -> list[tuple[str, str]]:
        return [(q, with_answer(r, a)) for q, r, a in self.short.select("question", "reasoning", "answer").iter_rows()]

    def _tokens(self, examples: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        prompts, traces = zip(*examples, strict=True)
        return list(zip(self.student.codec.prompts(prompts), self.student.codec.targets(traces), strict=True))


if __name__ == "__main__":
    in_both = ["tuning", "screening", "unequal", "training"]
    arguments = options([*in_both, "sampling", "command", "llama", *(f"{part}-fp32" for part in in_both)])
    for dtype, is_fp32 in (("auto", False), ("float32", True)):
        if parts := [part.removesuffix("-fp32") for part in arguments.only if part.endswith("-fp32") == is_fp32]:
            speed = Speed(arguments.data, dtype)
            rows = [line for part in parts for line in getattr(speed, part)()]
            title = f"{peers.DEVICE}, {speed.student.network.module.dtype}, {torch.get_num_threads()} threads"
            show(title, ["work", "peer", "ours a second", "theirs", "ratio", "check"], rows)
