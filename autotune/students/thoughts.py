"""How a model marks its reasoning. Traces and verifiers know one way, `<think>...</think>`, and models have several."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

OPEN, CLOSE = "<think>", "</think>"


class Markers(NamedTuple):
    token: str  # a model that has this token uses these markers
    opening: str
    closing: str
    without_thought: str = ""  # leads a reply that has no reasoning


THINK_TAGS = Markers(CLOSE, OPEN, CLOSE)
_KNOWN = (
    Markers(  # gpt-oss
        token="<|channel|>",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant<|channel|>final<|message|>",
        without_thought="<|channel|>final<|message|>",
    ),
    Markers("<channel|>", "<|channel>thought\n", "<channel|>"),  # Gemma 4
    Markers("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    THINK_TAGS,
)


@dataclass(frozen=True)
class Thoughts:
    """Translates between a trace and what one model writes."""

    markers: Markers | None  # None: the model was not trained to think, and learns the tags as text
    prompt_ends: Literal["before", "inside", "after"]  # the thought; a template may open it, or write an empty one

    @classmethod
    def of(cls, added_tokens: Collection[str], prompt: str) -> Self:
        """`prompt` is any, as the model's template writes it."""
        markers = next((known for known in _KNOWN if known.token in added_tokens), None)
        if markers is None and OPEN in prompt:
            markers = THINK_TAGS
        if markers and prompt.rstrip().endswith(markers.opening.rstrip()):
            return cls(markers, "inside")
        return cls(markers, "after" if markers and prompt.rstrip().endswith(markers.closing) else "before")

    @property
    def are_expected(self) -> bool:
        return self.markers is not None and self.prompt_ends != "after"

    def to_model(self, trace: str) -> list[str]:
        """The trace as it goes on from a prompt. Every other piece, from the second on, is one of the markers."""
        markers = self.markers or THINK_TAGS
        thought, closed, answer = trace.partition(CLOSE)
        if self.prompt_ends == "inside":
            if not closed:
                return ["", markers.closing, f"\n{trace}"]
            return [thought.removeprefix(OPEN).lstrip(), markers.closing, answer]
        if not closed or not thought.lstrip().startswith(OPEN):
            return ["", markers.without_thought, trace]
        before, _, thought = thought.partition(OPEN)
        if self.prompt_ends == "after":  # thinking is turned off, so the reasoning is part of the reply
            return [f"{thought.strip()}\n\n{answer.lstrip()}".lstrip()]
        return [before, markers.opening, thought, markers.closing, answer]

    def from_model(self, reply: str) -> str:
        markers = self.markers or THINK_TAGS
        reply = reply.replace(markers.opening, OPEN).replace(markers.closing, CLOSE)
        return OPEN + reply if self.prompt_ends == "inside" else reply.removeprefix(markers.without_thought)
