"""peft's LoRA forward pass, with the scaling and the sum done inside the last matrix product."""

from functools import partial

import peft
import torch

_ADAPTER = "default"  # peft's name for a model's only adapter


def fuse_lora_layers(model: peft.PeftModel) -> None:
    """The change goes with the LoRA layers when the adapter is unloaded."""
    for layer in model.modules():
        if type(layer) is peft.tuners.lora.Linear:  # a subclass, such as a quantised one, computes something else
            layer.forward = partial(_fused_forward, layer)


def _fused_forward(layer: peft.tuners.lora.Linear, inputs: torch.Tensor) -> torch.Tensor:
    flat = inputs.flatten(0, -2)
    down = layer.lora_A[_ADAPTER].weight.to(flat.dtype)
    up = layer.lora_B[_ADAPTER].weight.to(flat.dtype)
    outputs = layer.base_layer(flat).addmm_(flat @ down.T, up.T, alpha=layer.scaling[_ADAPTER])
    return outputs.unflatten(0, inputs.shape[:-1])
