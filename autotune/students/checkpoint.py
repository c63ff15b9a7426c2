"""A training checkpoint: a SHA-256 digest, and then the tensors in the safetensors format.

safetensors has no checksum of its own: a changed byte would load as a wrong weight.
"""

import hashlib
from pathlib import Path

import safetensors.torch
from torch import Tensor

from autotune.files import atomic

_DIGEST_BYTES = hashlib.sha256().digest_size


def save_checkpoint(path: Path, state: dict[str, Tensor]) -> None:
    payload = safetensors.torch.save(state)
    with atomic(path) as temporary, temporary.open("wb") as file:
        file.write(hashlib.sha256(payload).digest())
        file.write(payload)


def load_checkpoint(path: Path) -> dict[str, Tensor] | None:
    """None if there is none, or if it is damaged. Training then starts over, and ends with the same weights."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        digest = file.read(_DIGEST_BYTES)
        payload = file.read()
    if hashlib.sha256(payload).digest() != digest:
        return None
    return safetensors.torch.load(payload)
