"""What differs between a CPU, a CUDA card and a Mac's GPU."""

import gc
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from autotune.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, is_present in present.items() if is_present))
    device = torch.device(name)
    if not present[device.type] or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise InputError(f'device = "{name}", but torch finds no such device here. Use "auto".')
    return device


def pick_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """By default, bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    elif device.type == "mps":
        is_native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    return torch.bfloat16 if is_native else torch.float32


def total_memory(device: torch.device) -> int:
    """In bytes. Sizes follow from this and never from what is free, so that results repeat."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # outside a container, or in one without a limit
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    signs = ("out of memory", "can't allocate memory", "Invalid buffer size", "CUBLAS_STATUS_ALLOC_FAILED")
    is_worded_so = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_worded_so or isinstance(error, torch.OutOfMemoryError)


def release_memory(device: torch.device) -> None:
    """Call this outside the `except` block, whose traceback holds the tensors."""
    if device.type in ("cuda", "mps"):
        gc.collect()
        torch.get_device_module(device).empty_cache()


def attention_kernels(device: torch.device) -> AbstractContextManager[None]:
    """All but cuDNN's, which builds a plan for each new shape and is reported to corrupt batched decoding."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
