"""A language model on this machine as the teacher or the reference."""

from collections.abc import Sequence

import numpy as np

from autotune import draws
from autotune.config.sources import HuggingFace
from autotune.protocols import Model, RoundContext
from autotune.sources.keys import store_key, usable_templates
from autotune.sources.local import Stored, replies_of
from autotune.types import Messages, Reply, Request, as_messages


class LocalModel(Stored):
    shard_size = 128

    def __init__(self, settings: HuggingFace, revision: str, default_template: str) -> None:
        self.settings, self.revision, self.max_tokens = settings, revision, settings.max_tokens
        self.templates = usable_templates(settings.template, default_template)
        self.writer = settings.writer(revision)
        self._model: Model | None = None

    def probe(self, strict: bool = False) -> list[str]:
        self._load()
        return []

    def keys(self, request: Request, context: RoundContext) -> list[str]:
        return [self._key(request, template) for template in self.templates]

    def write(self, requests: Sequence[Request], model: int) -> list[Reply]:
        # Seeded by the key and not by the run, so that every run would have got the reply that is stored.
        template = self.templates[0]
        seeds = np.array([[draws.key(self._key(request, template))] for request in requests], np.uint64)
        return replies_of(self._load().sample([self._messages(request, template) for request in requests], seeds))

    def _key(self, request: Request, template: str) -> str:
        messages = self._messages(request, template)
        return store_key("huggingface", self.revision, self.settings.temperature, messages, request.sample)

    def _messages(self, request: Request, template: str) -> Messages:
        return as_messages(request.prompt.input, template, self.settings.system)

    def _load(self) -> Model:
        self._model = self._model or self._new_model()
        return self._model

    def _new_model(self) -> Model:
        from autotune.students.codec import Codec
        from autotune.students.language_model import LanguageModel, load_pretrained
        from autotune.students.network import Network

        module, tokenizer = load_pretrained(self.settings.model, self.revision, self.settings.device)
        network, codec = Network(module), Codec(tokenizer, module.generation_config.eos_token_id)
        context_length = network.max_positions or 1 << 17
        return LanguageModel(lambda: network, codec, self.max_tokens, context_length, self.settings.temperature)
