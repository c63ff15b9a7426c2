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
from autotune.students.tree import Tokens
from autotune.types import Ints, Seeds

CONCURRENCY = 256  # vLLM batches what is in flight


@dataclass
class Served:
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
            if limits[i] <= 0:
                return Decoded([], False, 0.0)
            sampling = (
                {"temperature": 0}
                if seeds is None
                else {"temperature": temperature, "seed": int(seeds[i] >> 1), "logprobs": 0}
            )
            plain = {
                "top_p": 1,
                "top_k": -1,
                "repetition_penalty": 1,
            }  # or the model's own generation config would apply
            body = {
                "model": name,
                "prompt": prompts[i],
                "max_tokens": int(limits[i]),
                "stop_token_ids": stops,
                "return_token_ids": True,
            }
            response: Any = self.client.post("/completions", cast_to=object, body=body | plain | sampling)
            choice = response["choices"][0]
            log_prob = 0.0 if seeds is None else sum(choice["logprobs"]["token_logprobs"])
            return Decoded(
                [token for token in choice["token_ids"] if token not in stops],
                choice["finish_reason"] == "stop",
                log_prob,
            )

        try:
            name = self._load()
            with ThreadPoolExecutor(CONCURRENCY) as pool:
                return list(pool.map(complete, range(len(prompts))))
        except (openai.APIError, LookupError) as error:
            raise AutoTuneError(
                f"student.server failed ({type(error).__name__}: {error}). It must be vLLM, serving {self.base_model} "
                "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, and must see the run's folder."
            ) from None

    def _load(self) -> str:
        """Named by its weights, so that no other run's adapter can pass for it."""
        if self.adapter is None:
            return self.base_model
        name = f"autotune-{digest(self.adapter / 'adapter_model.safetensors')[:16]}"
        if all(model.id != name for model in self.client.models.list()):
            self.client.post(
                "/load_lora_adapter", cast_to=str, body={"lora_name": name, "lora_path": str(self.adapter)}
            )
        return name
