"""From replies to verdicts, asking the verifier once for each distinct prompt and answer."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.protocols import Verifier
from autotune.types import Prompt, Rollouts, Verdict

FAULTS = ("raised", "error")


def shown(found: str | None, verifier: Verifier) -> str | None:
    return None if found is None else verifier.shown(found)


def answers_of(rollouts: Rollouts, verifier: Verifier) -> list[str | None]:
    """A reply that was cut off has no answer: its `3` may have been on the way to `31`."""
    found = {text: verifier.find(text) for text in set(rollouts.texts)}
    answers = list(map(found.__getitem__, rollouts.texts))
    for i in np.flatnonzero(rollouts.cut_off):
        answers[i] = None
    return answers


class Grader:
    """Lives for one shard, so that its count does not depend on which process did what before."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.checks: Counter[int] = Counter()  # verifier calls, by prompt id
        self._verdicts: dict[tuple[int, str | None], Verdict] = {}

    def __call__(self, prompts: Sequence[Prompt], answers: Sequence[str | None]) -> list[Verdict]:
        pairs = list(zip([prompt.key for prompt in prompts], answers, strict=True))
        known = self._verdicts
        new = [(pair, prompt) for pair, prompt in dict(zip(pairs, prompts, strict=True)).items() if pair not in known]
        known.update((pair, "no_answer") for pair, _ in new)
        if asked := [(pair, prompt, pair[1]) for pair, prompt in new if pair[1] is not None]:
            keys, own_prompts, own_answers = zip(*asked, strict=True)
            known.update(zip(keys, self.verifier.check(own_prompts, own_answers), strict=True))
            self.checks.update(prompt.id for prompt in own_prompts)
        return list(map(known.__getitem__, pairs))

    def of_replies(self, prompts: Sequence[Prompt], replies: Iterable[str]) -> list[Verdict]:
        return self(prompts, list(map(self.verifier.find, replies)))

    def forget_errors(self) -> None:
        """So that those checks are made again."""
        self._verdicts = {pair: verdict for pair, verdict in self._verdicts.items() if verdict not in FAULTS}
