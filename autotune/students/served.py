"""A student's rollouts on a vLLM server that loads its adapters. Training stays in this process."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import openai

from autotune.errors import AutoTuneError
from autotune.files import digest
from autotune.students.decoding import Decoded
from autotune.students.tokens import Tokens
from autotune.types import Ints, Seeds

CONCURRENCY = 256  # vLLM batches what is in flight


@dataclass
class ServedModel:
    """Stands in for `Network.generate`. Tokens go in and come out, so the server's chat template plays no part."""

    url: str
    base_model: str
    adapter: Path | None

    @cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=self.url, api_key=os.environ.get("VLLM_API_KEY", "none"))

    def generate(
        self, prompts: Sequence[Tokens], limits: Ints, stops: Tokens, seeds: Seeds | None, temperature: float
    ) -> list[Decoded]:
        def complete(i: int) -> Decoded:
            seed = None if seeds is None else int(seeds[i])
            return self._complete(name, prompts[i], int(limits[i]), stops, seed, temperature)

        try:
            name = self._load_adapter()
            with ThreadPoolExecutor(CONCURRENCY) as pool:
                return list(pool.map(complete, range(len(prompts))))
        except (openai.APIError, LookupError) as error:
            raise AutoTuneError(
                f"student.server failed ({type(error).__name__}: {error}). It must be vLLM, serving {self.base_model} "
                "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, and must see the run's folder."
            ) from None

    def _complete(
        self, model: str, prompt: Tokens, limit: int, stops: Tokens, seed: int | None, temperature: float
    ) -> Decoded:
        if limit <= 0:
            return Decoded.empty()
        body: dict[str, Any] = {
            "model": model,
            "prompt": prompt,
            "max_tokens": limit,
            "stop_token_ids": stops,
            "return_token_ids": True,
            # Without these three, the model's own generation config would apply.
            "top_p": 1,
            "top_k": -1,
            "repetition_penalty": 1,
        }
        if seed is None:
            body.update(temperature=0)
        else:
            body.update(temperature=temperature, seed=seed >> 1, logprobs=0)  # vLLM's seeds are signed
        response: Any = self.client.post("/completions", cast_to=object, body=body)
        choice = response["choices"][0]
        return Decoded(
            tokens=[token for token in choice["token_ids"] if token not in stops],
            ended=choice["finish_reason"] == "stop",
            log_prob=0.0 if seed is None else sum(choice["logprobs"]["token_logprobs"]),
        )

    def _load_adapter(self) -> str:
        """The name to ask the server for. It follows the weights, so that no other run's adapter can pass for it."""
        if self.adapter is None:
            return self.base_model
        name = f"autotune-{digest(self.adapter / 'adapter_model.safetensors')[:16]}"
        if all(model.id != name for model in self.client.models.list()):
            self.client.post(
                "/load_lora_adapter", cast_to=str, body={"lora_name": name, "lora_path": str(self.adapter)}
            )
        return name
