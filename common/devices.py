"""Capabilities of the CPU or GPU that torch runs on."""

import torch
from torch.utils import _triton

from .errors import InputError


def create_autocast_context(device: str, enabled: bool = True) -> torch.autocast:
    """Use bfloat16 where the hardware multiplies it natively; elsewhere float32 is faster."""
    if device == "cuda":
        is_native = torch.cuda.is_bf16_supported(False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.autocast(device, torch.bfloat16, enabled and is_native)


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device; use --device cpu, or see python-gpu.exe.md")


def has_triton() -> bool:
    """Torch installs Triton on Linux but not on Windows, and Triton needs a recent GPU."""
    return _triton.has_triton()
