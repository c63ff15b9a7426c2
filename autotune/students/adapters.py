"""LoRA adapters in PEFT's format: which layers get one, and putting one on a base model and taking it off again."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FOR_VLLM = "vllm"  # a subfolder, for a model whose layers vLLM knows by other names
_PREFIX = "base_model.model."

# Experts would multiply an adapter's size by their number, and a router that moves undoes their training.
_MIXTURE_OF_EXPERTS = r"\.experts\.|\.router\b|\.(gate|shared_expert_gate)$"
# State-space layers hand these weights straight to a fused kernel, past any adapter.
_STATE_SPACE = r"\.(mixer|mamba)\.(out_proj|dt_proj|x_proj)$"


def layers_to_adapt(module: Any) -> list[str]:
    """The linear layers of the language model, less its output layer and those above."""
    in_decoder = set(module.get_decoder().modules()) - {module.get_output_embeddings()}
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer in in_decoder
        and not re.search(f"{_MIXTURE_OF_EXPERTS}|{_STATE_SPACE}", name)
    ]


class _Update(NamedTuple):
    """A layer computes as if `scale * up @ down` were added to its weight."""

    name: str
    layer: Any
    down: Tensor
    up: Tensor
    scale: float

    def merged_weight(self, device: torch.device) -> Tensor:
        """With the very rounding of peft's `merge_and_unload`."""
        delta = (self.up.to(device) @ self.down.to(device)).mul_(self.scale)
        weight = self.layer.weight.data.to(device)
        return (delta.T if isinstance(self.layer, Conv1D) else delta).add_(weight).to(weight.dtype).contiguous()


class AdapterSlot:
    """A base model that wears one adapter at a time. Its own weights stay on the device, and are never written to.

    With `merges`, the adapted layers get merged copies of their weights. Otherwise the adapter runs beside them, which
    is slower and takes next to no memory. peft would merge in place, and subtracting again leaves rounding behind.
    """

    def __init__(self, module: Any, merges: bool) -> None:
        self.module, self.merges = module, merges
        self._originals: dict[torch.nn.Parameter, Tensor] = {}
        self._hooks: list[Any] = []

    def load(self, folder: Path | None) -> None:
        for parameter, original in self._originals.items():
            parameter.data = original
        for hook in self._hooks:
            hook.remove()
        self._originals, self._hooks = {}, []
        if folder is None:
            return
        if json.loads((folder / CONFIG).read_text()).get("target_parameters"):
            self._merge_with_peft(folder)
            return
        device, dtype = self.module.device, self.module.dtype
        for update in self._updates(folder):
            if self.merges:
                weight = update.layer.weight
                self._originals[weight], weight.data = weight.data, update.merged_weight(device)
            else:
                down, up = update.down.to(device, dtype), (update.scale * update.up).to(device, dtype)
                self._hooks.append(update.layer.register_forward_hook(partial(_add_update, down, up)))

    def merged_state(self, folder: Path | None) -> dict[str, Tensor]:
        """The weights of the loaded model as one, for saving. What has to be merged for that is merged on the CPU."""
        state = self.module.state_dict()
        if folder and self._hooks:
            for update in self._updates(folder):
                state[f"{update.name}.weight"] = update.merged_weight(torch.device("cpu"))
        return state

    def _updates(self, folder: Path) -> Iterator[_Update]:
        config, weights = json.loads((folder / CONFIG).read_text()), load_file(folder / WEIGHTS)
        for key, down in weights.items():
            if key.endswith(".lora_A.weight"):
                name = key.removeprefix(_PREFIX).removesuffix(".lora_A.weight")
                up = weights[f"{_PREFIX}{name}.lora_B.weight"]
                yield _Update(name, self.module.get_submodule(name), down, up, config["lora_alpha"] / config["r"])

    def _merge_with_peft(self, folder: Path) -> None:
        """Version 0.1 adapted a mixture's stacked experts too, which are not layers."""
        import peft

        peft_model = peft.PeftModel.from_pretrained(self.module, folder)
        for name, parameter in peft_model.named_parameters():
            if ".base_layer." in name and "lora_" not in name:
                self._originals[parameter], parameter.data = parameter.data, parameter.data.clone()
        peft_model.merge_and_unload()


def _add_update(down: Tensor, up: Tensor, _: torch.nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return torch.addmm(outputs.flatten(0, -2), inputs[0].flatten(0, -2) @ down.T, up.T).view(outputs.shape)


def write_copy_for_vllm(folder: Path) -> None:
    """For a model that also sees images, of which transformers loads only the text part, as with Qwen3.5.

    vLLM loads the whole, and silently applies no adapter whose keys do not have the whole's names.
    """
    old, new = "model.layers.", "model.language_model.layers."
    (copy := folder / FOR_VLLM).mkdir()
    weights = load_file(folder / WEIGHTS)
    save_file({key.replace(_PREFIX + old, _PREFIX + new): value for key, value in weights.items()}, copy / WEIGHTS)
    (copy / CONFIG).write_text((folder / CONFIG).read_text().replace(f'"{old}', f'"{new}'))
