"""A student's rollouts on a vLLM server that loads its adapters. Training stays in this process."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openai
import torch

from autotune import draws
from autotune.errors import AutoTuneError
from autotune.files import digest
from autotune.students.adapters import FOR_VLLM, WEIGHTS
from autotune.students.decoding import Decoded
from autotune.students.network import Network, Pair
from autotune.students.tokens import Tokens
from autotune.types import Floats, Ints, Seeds

CONCURRENCY = 256  # vLLM batches what is in flight
CHECKED_PROMPTS, CHECKED_TOKENS = 4, 32
# Mean differences in the log-probability of a token, in nats.
MAX_DIFFERENCE = 0.25  # well above bfloat16's rounding, and below what another model makes
MIN_EFFECT = 0.02  # of an adapter; a smaller one is lost in that rounding

# Without these, the model's own generation config would apply.
_PLAIN_SAMPLING = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}


@dataclass(kw_only=True)
class ServedModel:
    """Stands in for `Network.generate`. Tokens go in and come out, so the server's chat template plays no part."""

    url: str
    base_model: str
    adapter: Path | None
    get_network: Callable[[], Network]  # the same model, in this process
    get_base_network: Callable[[], Network]
    checked: set[str]  # the names under which the server has been seen to agree with us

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
            if name not in self.checked and (limits > 0).any():
                self._check(name, prompts, limits, stops)
                self.checked.add(name)
            with ThreadPoolExecutor(CONCURRENCY) as pool:
                return list(pool.map(complete, range(len(prompts))))
        except (openai.APIError, LookupError, TypeError) as error:
            raise AutoTuneError(
                f"student.server failed ({type(error).__name__}: {error}). It must be vLLM, serving {self.base_model} "
                "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, and must see the run's folder."
            ) from None

    def _complete(
        self, model: str, prompt: Tokens, limit: int, stops: Tokens, seed: int | None, temperature: float
    ) -> Decoded:
        """vLLM takes a cap on a reply's length from the model's generation config, so one may take several requests."""
        tokens: Tokens = []
        log_prob = 0.0
        while len(tokens) < limit:
            sampling: dict[str, Any] = {"temperature": 0}
            if seed is not None:
                own_seed = draws.key(seed, len(tokens)) if tokens else seed
                sampling = {"temperature": temperature, "seed": own_seed >> 1}  # its seeds are signed
            choice = self._request(model, prompt + tokens, limit - len(tokens), stops, **sampling)
            tokens += [token for token in choice["token_ids"] if token not in stops]
            log_prob += sum(choice["logprobs"]["token_logprobs"])
            if choice["finish_reason"] == "stop":
                return Decoded(tokens, ended=True, log_prob=log_prob)
            if not choice["token_ids"]:
                break
        return Decoded(tokens, ended=False, log_prob=log_prob)

    def _request(self, model: str, prompt: Tokens, limit: int, stops: Tokens, **sampling: Any) -> dict[str, Any]:
        body = {"model": model, "prompt": prompt, "max_tokens": limit, "stop_token_ids": stops}
        body |= {"return_token_ids": True, "logprobs": 0, **_PLAIN_SAMPLING, **sampling}
        response: Any = self.client.post("/completions", cast_to=object, body=body)
        return response["choices"][0]

    def _check(self, name: str, prompts: Sequence[Tokens], limits: Ints, stops: Tokens) -> None:
        """vLLM may accept an adapter and apply none of it. Score a few of its replies here, with and without it."""
        rows = sorted(np.flatnonzero(limits > 0).tolist(), key=lambda i: len(prompts[i]))[:CHECKED_PROMPTS]
        choices = [
            self._request(name, prompts[i], min(int(limits[i]), CHECKED_TOKENS), stops, temperature=1, seed=i)
            for i in rows
        ]
        pairs = [(prompts[i], choice["token_ids"]) for i, choice in zip(rows, choices, strict=True)]
        theirs = np.concatenate([choice["logprobs"]["token_logprobs"] for choice in choices])
        base = _token_log_probs(self.get_base_network(), pairs)
        ours = _token_log_probs(self.get_network(), pairs) if self.adapter else base
        difference, effect = np.abs(theirs - ours).mean(), np.abs(base - ours).mean()
        if effect > MIN_EFFECT and np.abs(theirs - base).mean() < difference / 2:
            fault = "accepted the adapter, but answers as the base model does. Try a later vLLM"
        elif not difference <= MAX_DIFFERENCE:
            fault = f"differs from this process by {difference:.2f} nats a token. Serve the same revision, unquantised"
        else:
            return
        raise AutoTuneError(f"student.server {fault}, or take the key out; then resume.")

    def _load_adapter(self) -> str:
        """The name to ask the server for. It follows the weights, so that no other run's adapter can pass for it."""
        if self.adapter is None:
            return self.base_model
        folder = self.adapter / FOR_VLLM if (self.adapter / FOR_VLLM).is_dir() else self.adapter
        name = f"autotune-{draws.key(digest(folder / WEIGHTS), str(folder)):016x}"  # vLLM may read the path again
        if not self._has(name):
            try:
                self.client.post("/load_lora_adapter", cast_to=str, body={"lora_name": name, "lora_path": str(folder)})
            except openai.BadRequestError:
                if not self._has(name):  # or else another worker has just loaded it
                    raise
        return name

    def _has(self, name: str) -> bool:
        return any(model.id == name for model in self.client.models.list())


@torch.inference_mode()
def _token_log_probs(network: Network, pairs: Sequence[Pair]) -> Floats:
    with network.scoring(pairs):
        return torch.cat(network.token_log_probs(pairs)).cpu().numpy()
