"""The small interfaces that the steps of a round are written against."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from autotune.errors import warn
from autotune.types import (
    Evidence,
    Floats,
    Input,
    Progress,
    Prompt,
    Reply,
    Request,
    RequestId,
    Rollouts,
    Seeds,
    TrainingResult,
    TrainingRun,
    Verdict,
    silent,
)


class Model(Protocol):
    """A frozen model. Each result depends on the arguments alone."""

    @property
    def evidence(self) -> Evidence | None:
        """None if it has neither probabilities nor samples that vary."""

    def greedy(self, inputs: Sequence[Input]) -> Rollouts: ...

    def sample(self, inputs: Sequence[Input], seeds: Seeds, avoid: Sequence[Sequence[str]] = ()) -> Rollouts:
        """One rollout for each of `seeds[i, :]` on input i, flattened row by row.

        A model that can will not write any of `avoid[i]` again. Its `log_probs` are as they would be without that.
        """

    def log_probs(self, inputs: Sequence[Input], traces: Sequence[str]) -> Floats: ...


class Student(Protocol):
    """The base learner. Each model that it trains is a folder."""

    shard_size: int
    """The most prompts that it is handed at once: the unit of progress and of parallel work."""

    first_quota: int
    """The fewest traces that are worth a training run."""

    retries: int
    """Samples on each failure, before a teacher is paid for it. 0 if it could not unlearn a lucky guess."""

    def load(self, folder: Path | None) -> Model:
        """The model in `folder`, or the untrained one. Cheap when it was loaded before."""

    def train(self, training_run: TrainingRun, folder: Path) -> TrainingResult: ...


class Verifier(Protocol):
    instruction: str
    """A sentence that asks a model for an answer form that this verifier reads."""

    is_structured: bool
    """A gold answer is a whole value, query or program, and never a worked solution with the answer somewhere in it."""

    sound_gold: str | None
    """A pattern of gold answers that are sure to pass against themselves, so that a large file needs few checks."""

    @property
    def fault(self) -> str:
        """The cause of the latest fault, where it is known."""

    def find(self, reply: str) -> str | None:
        """The part of a reply that is judged and voted on; None if it gives no answer."""

    def shown(self, found: str) -> str:
        """What was found, as the answer that a user is given."""

    def stated(self, reply: str) -> str | None:
        """The answer, if the reply marks one as such."""

    def statement(self, answer: str) -> str:
        """The ending of a reply that gives this answer."""

    def check(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Verdict]:
        """Judge what was found, once for each prompt. A fault is a verdict, not an exception."""

    def normalise(self, answer: str) -> str:
        """The form under which votes for `answer` are pooled."""


class Ledger(Protocol):
    """One round's view of the trace store and of the dollar budget."""

    run_id: str

    def transaction(self) -> AbstractContextManager[object]:
        """`keep`, `reserve`, `settle`, `release` and `learn` go inside one, and are on the disk when it ends."""

    def find(self, keys: Sequence[str], max_tokens: int) -> dict[str, Reply]:
        """The stored replies, in the order of `keys`, less those that another token limit may have spoiled."""

    def keep(self, key: str, max_tokens: int, reply: Reply, request_id: RequestId | None, writer: str) -> None: ...

    def received(self) -> Mapping[RequestId, Mapping[str, Reply]]:
        """What this round has kept so far, in this process or an earlier one, by request and writer."""

    def claim(self, key: str) -> bool:
        """False while another thread or process is buying this reply."""

    def unclaim(self, key: str) -> None: ...

    def reserve(self, key: str, usd: float, is_free: bool) -> str | None:
        """Charge a request's worst case, and give the charge's name; None if that would pass the budget."""

    def settle(self, charge: str, usd: float | None) -> None:
        """With None the cost is unknown, and the reservation stands."""

    def release(self, charge: str) -> None:
        """The request cost nothing."""

    def fact(self, name: str) -> Mapping[str, Any]:
        """What has been learned of a seller. It lasts as long as the budget."""

    def learn(self, name: str, **values: Any) -> None: ...

    def note(self, name: str) -> Any:
        """A JSON value that lasts until the round's query is finished; None if there is none."""

    def write_note(self, name: str, value: Any) -> None: ...


@dataclass(frozen=True)
class RoundContext:
    """What a generator is given for one round."""

    ledger: Ledger
    model: int  # the latest student
    map_shards: Callable[
        [list[list[Request]]], Iterable[list[Reply]]
    ]  # the generator's `write` on each shard, anywhere
    progress: Progress = silent
    warn: Callable[[str], None] = warn


class TraceWriter(Protocol):
    """Whatever writes traces: a server, a local model, a function or a column."""

    def probe(self, strict: bool = False) -> list[str]:
        """Raise `InputError` if it cannot work, or with `strict` may not, and give any warnings. Spends nothing."""

    def worst_price(self, prompts: Sequence[Prompt]) -> float | None:
        """The mean of the most that a reply to each of these can cost; None if it has no price."""

    def generate(self, requests: Sequence[Request], context: RoundContext) -> Sequence[Reply | None]:
        """One reply for each request, or None where the budget did not allow it."""


class PromptSet(Protocol):
    """Prompts in a fixed order, read a shard at a time."""

    def __len__(self) -> int: ...

    def take(self, positions: Sequence[int]) -> list[Prompt]: ...
