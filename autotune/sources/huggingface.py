"""A language model on this machine as the teacher or the reference."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from autotune import config, draws
from autotune.protocols import Errand, Model
from autotune.sources.local import Stored, replies_of, store_key
from autotune.types import Messages, Reply, Request, as_messages


class HuggingFace(Stored):
    shard_size = 128

    def __init__(self, settings: config.HuggingFace, revision: str) -> None:
        self.settings, self.revision, self.max_tokens = settings, revision, settings.max_tokens

    def probe(self) -> None:
        assert self._model

    def key(self, request: Request, errand: Errand) -> str:
        return self._key(request)

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        # Seeded by the key and not by the run, so that every run would have got the reply that is stored.
        seeds = np.array([[draws.key(self._key(request))] for request in requests], np.uint64)
        return replies_of(self._model.sample([self._messages(request) for request in requests], seeds))

    def _key(self, request: Request) -> str:
        return store_key(
            "huggingface", self.revision, self.settings.temperature, self._messages(request), request.sample
        )

    def _messages(self, request: Request) -> Messages:
        return as_messages(request.prompt.input, self.settings.template, self.settings.system)

    @cached_property
    def _model(self) -> Model:
        from autotune.students.codec import Codec
        from autotune.students.language_model import LanguageModel, load_pretrained
        from autotune.students.network import Network

        module, tokenizer = load_pretrained(self.settings.model, self.revision, self.settings.device)
        network, codec = Network(module), Codec(tokenizer, module.generation_config.eos_token_id)
        context_length = network.max_positions or 1 << 17
        return LanguageModel(lambda: network, codec, self.max_tokens, context_length, self.settings.temperature)
