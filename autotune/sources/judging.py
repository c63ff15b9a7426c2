"""From a source's replies to their outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.config.roles import SourceConfig
from autotune.errors import SourceError
from autotune.sources.trace_set import Outcome
from autotune.types import Reply, Request, Rollouts, Verdict
from autotune.verifiers.grader import Grader, answers_of, shown


class Judged(NamedTuple):
    request: Request
    reply: Reply
    answer: str | None
    outcome: Outcome


def judge(arrived: Sequence[tuple[Request, Reply]], grader: Grader, source: SourceConfig) -> list[Judged]:
    unfinished = np.array([reply.finish != "complete" for _, reply in arrived], bool)
    answers = answers_of(Rollouts([reply.text for _, reply in arrived], unfinished), grader.verifier)
    prompts = [request.prompt for request, _ in arrived]
    checked = [answer if prompt.is_labelled else None for prompt, answer in zip(prompts, answers, strict=True)]
    verdicts: list[Verdict | None] = [
        verdict if prompt.is_labelled or answer is None else None
        for prompt, answer, verdict in zip(prompts, answers, grader(prompts, checked), strict=True)
    ]
    return [
        Judged(request, reply, shown(answer, grader.verifier), _outcome(reply, verdict, source))
        for (request, reply), answer, verdict in zip(arrived, answers, verdicts, strict=True)
    ]


def _outcome(reply: Reply, verdict: Verdict | None, source: SourceConfig) -> Outcome:
    """`verdict` is None for an answer that has no gold to be checked against."""
    if reply.finish != "complete":
        return reply.finish
    if verdict is not None and verdict != "correct":
        return "error" if verdict == "raised" else verdict
    if hides_reasoning(reply) and not source.keeps_bare_answers:
        return "hidden"
    if verdict is None:
        return "unverified"
    if source.log_floor is None:
        return "kept"
    if reply.log_prob is None:
        raise SourceError("reference.coverage needs log-probabilities, and this reference gives none. Remove it.")
    return "kept" if reply.log_prob >= source.log_floor else "improbable"


def hides_reasoning(reply: Reply) -> bool:
    """The reasoning was billed and withheld, and what is left is a bare answer: a line, or a few words for pages."""
    if not reply.hidden_tokens or reply.finish != "complete":
        return False
    n_words = len(reply.text.split())
    return ("\n" not in reply.text and n_words <= 12) or n_words < min(40, reply.hidden_tokens / 15)
