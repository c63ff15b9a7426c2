"""The certified share of SmolLM2-135M at 5%, and which score of confidence ranks its answers better."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

import autotune
from autotune.commands.evaluate import Score
from autotune.method.batch import PromptBatch
from autotune.method.confidence import answer_with_confidence
from autotune.method.thresholds import curve
from autotune.results.wording import at_most, percent
from autotune.steps.shards import in_chunks
from autotune.types import Evidence, Prompt
from benchmarks.common import SMOL, Settings, babi, options, run, show

EPSILON = 0.05


def clinc(data: Path, name: str) -> Settings:
    return {
        "name": name,
        "prompts": {"path": str(data / "clinc" / "train.csv"), "prompt": "text", "answer": "intent"},
        "teacher": {"kind": "answers"},
        "student": {"kind": "huggingface", "model": SMOL, "max_new_tokens": 16},
    }


def side(score: Score) -> str:
    return f"{score.n:,} rows, {percent(score.error)} error (at most {at_most(score.error_bound)})"


def ranking(name: str, test_file: Path, n_rows: int, evidence: Evidence) -> tuple[str, str, str, str]:
    """How well one score tells the right answers from the wrong, on rows from all over the test file."""
    tuned = autotune.load(name)
    components, members = tuned.predictor.components, tuned.predictor.members
    rows = [row for _, page in tuned.sheet(test_file).rows() for row in page.select("prompt", "answer").rows()]
    picked = np.random.default_rng(0).permutation(len(rows))[:n_rows].tolist()

    def models(number: int) -> Any:
        model: Any = components.models(number)
        return replace(model, evidence=evidence)

    scores, verdicts, n_rollouts = [], [], 0
    for chunk in in_chunks(picked, components.student.shard_size):
        batch = PromptBatch([Prompt(i, i, *rows[i]) for i in chunk], models, components.verifier, seed=0)
        replies, confidence = answer_with_confidence(batch, components.curriculum.rule, members)
        scores.append(confidence)
        verdicts.append(batch.correct(batch.all_rows, replies.answers))
        n_rollouts += batch.n_rollouts.sum()
    confidence, correct = np.concatenate(scores), np.concatenate(verdicts)
    n_pairs = correct.sum() * (~correct).sum()
    auroc = f"{mannwhitneyu(confidence[correct], confidence[~correct]).statistic / n_pairs:.3f}" if n_pairs else "-"
    _, n, n_wrong = curve(confidence, correct)
    widest = n[n_wrong <= EPSILON * n].max(initial=0) / len(picked)
    return evidence, auroc, percent(widest), f"{n_rollouts / len(picked):.0f}"


def main() -> None:
    arguments = options(
        ["clinc", "babi"],
        clinc_traces=(1500, "the budget on CLINC150"),
        babi_traces=(256, "the budget on bAbI"),
        certificate=(0, "certificate prompts, if not the default"),
        compared=(500, "test rows on which the two scores are compared; 0 leaves that out"),
    )
    data = arguments.data
    cases = {
        "clinc": (clinc, arguments.clinc_traces, data / "clinc" / "test.csv"),
        "babi": (babi, arguments.babi_traces, data / "babi" / "test.parquet"),
    }
    for part in arguments.only:
        settings, n_traces, test_file = cases[part]
        name = f"share-{part}-{n_traces}-{arguments.certificate or 'default'}"
        split = {"certificate": arguments.certificate or None}
        result = run(settings(data, name) | {"epsilon": EPSILON, "budget": {"traces": n_traces}, "split": split})
        tested = autotune.evaluate(name, test_file, track=False)
        rows = [
            ("teacher traces", f"{result.n_cot:,}"),
            ("error", f"{percent(result.error)} of {result.n_holdout:,} (at most {at_most(result.error_bound)})"),
            ("confident share", percent(result.confident_share)),
            ("its error", f"{percent(result.confident_error)} (at most {at_most(result.confident_error_bound)})"),
            ("test file", side(tested)),
            (f"confident, {percent(tested.confident.n / tested.n)} of it", side(tested.confident)),
            ("unsure", side(tested.unsure)),
        ]
        show(name, ["what", "measured"], rows)
        if arguments.compared:
            header = ["score", "AUROC", f"widest share with {percent(EPSILON)} error seen", "rollouts a prompt"]
            kinds: tuple[Evidence, ...] = ("probability", "samples")
            show("The two scores", header, [ranking(name, test_file, arguments.compared, kind) for kind in kinds])


if __name__ == "__main__":
    main()
