"""The certified share of SmolLM2-135M at 5%, and which score of confidence ranks its answers better."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

import autotune
from autotune.commands.evaluate import judged
from autotune.commands.load import Tuned
from autotune.method.batch import PromptBatch
from autotune.method.bounds import upper_bound
from autotune.method.confidence import answer_with_confidence
from autotune.method.thresholds import curve
from autotune.results.wording import at_most, percent
from autotune.steps.shards import in_chunks
from autotune.types import Bools, Evidence, Prompt, silent
from benchmarks.common import QUICK_RECIPE, SMOL, Settings, babi, options, run, show

EPSILON = 0.05


def clinc(data: Path, name: str) -> Settings:
    return {
        "name": name,
        "prompts": {"path": str(data / "clinc" / "train.csv"), "prompt": "text", "answer": "intent"},
        "teacher": {"kind": "answers"},
        "student": {"kind": "huggingface", "model": SMOL, "max_new_tokens": 16} | QUICK_RECIPE,
    }


def first_rows(tuned: Tuned, test_file: Path, n_rows: int) -> list[Prompt]:
    """The test files are shuffled."""
    rows = [row for _, page in tuned.sheet(test_file).rows() for row in page.select("prompt", "answer").rows()]
    return [Prompt(i, i, *row) for i, row in enumerate(rows[:n_rows])]


def errors(is_wrong: Bools) -> str:
    if not len(is_wrong):
        return "no rows"
    bound = upper_bound(int(is_wrong.sum()), len(is_wrong), 0.05)
    return f"{len(is_wrong):,} rows, {percent(is_wrong.mean())} error (at most {at_most(bound)})"


def ranking(tuned: Tuned, prompts: list[Prompt], evidence: Evidence) -> tuple[str, str, str, str]:
    """How well one score tells the right answers from the wrong."""
    components, members = tuned.predictor.components, tuned.predictor.members

    def models(number: int) -> Any:
        model: Any = components.models(number)
        return replace(model, evidence=evidence)

    scores, verdicts, n_rollouts = [], [], 0
    for chunk in in_chunks(prompts, components.student.shard_size):
        batch = PromptBatch(chunk, models, components.verifier, seed=0)
        replies, confidence = answer_with_confidence(batch, components.curriculum.rule, members)
        scores.append(confidence)
        verdicts.append(batch.correct(batch.all_rows, replies.answers))
        n_rollouts += batch.n_rollouts.sum()
    confidence, correct = np.concatenate(scores), np.concatenate(verdicts)
    n_pairs = correct.sum() * (~correct).sum()
    auroc = f"{mannwhitneyu(confidence[correct], confidence[~correct]).statistic / n_pairs:.3f}" if n_pairs else "-"
    _, n, n_wrong = curve(confidence, correct)
    widest = n[n_wrong <= EPSILON * n].max(initial=0) / len(prompts)
    return evidence, auroc, percent(widest), f"{n_rollouts / len(prompts):.0f}"


def main() -> None:
    arguments = options(
        ["clinc", "babi"],
        clinc_traces=(576, "the budget on CLINC150"),
        babi_traces=(256, "the budget on bAbI"),
        certificate=(2000, "certificate prompts; 0 is the package default"),
        compared=(300, "test rows on which the two scores are compared; 0 leaves that out"),
    )
    data = arguments.data
    cases = {
        "clinc": (clinc, arguments.clinc_traces, data / "clinc" / "test.csv", 4500),
        "babi": (babi, arguments.babi_traces, data / "babi" / "test.parquet", 1000),
    }
    for part in arguments.only:
        settings, n_traces, test_file, n_test = cases[part]
        name = f"share-{part}-{n_traces}-{arguments.certificate or 'default'}"
        split = {"certificate": arguments.certificate or None}
        result = run(settings(data, name) | {"epsilon": EPSILON, "budget": {"traces": n_traces}, "split": split})
        tuned = autotune.load(name)
        prompts = first_rows(tuned, test_file, n_test)
        predictions, is_wrong = judged(tuned.predictor, prompts, silent)
        is_confident = np.array([row["confident"] for row in predictions])
        rows = [
            ("teacher traces", f"{result.n_cot:,}"),
            ("error", f"{percent(result.error)} of {result.n_holdout:,} (at most {at_most(result.error_bound)})"),
            ("confident share", percent(result.confident_share)),
            ("its error", f"{percent(result.confident_error)} (at most {at_most(result.confident_error_bound)})"),
            ("test file", errors(is_wrong)),
            (f"confident, {percent(is_confident.mean())} of it", errors(is_wrong[is_confident])),
            ("unsure", errors(is_wrong[~is_confident])),
        ]
        show(name, ["what", "measured"], rows)
        if arguments.compared:
            header = ["score", "AUROC", f"widest share with {percent(EPSILON)} error seen", "rollouts a prompt"]
            kinds: tuple[Evidence, ...] = ("probability", "samples")
            show("The two scores", header, [ranking(tuned, prompts[: arguments.compared], kind) for kind in kinds])


if __name__ == "__main__":
    main()
