"""Where a model runs, and in what precision."""

import torch

from drive_leo.errors import DriveLeoError

DEVICES = ("auto", "cpu", "cuda", "mps")


def choose_device(name: str = "auto") -> tuple[torch.device, torch.dtype]:
    """bf16 on a GPU that has it, and fp32 elsewhere: emulated bf16 is hundreds of times slower."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, numbered, index = name.partition(":")
    if kind not in available or (numbered and not index.isdigit()):
        raise DriveLeoError(f"{name!r} is not a device; choose one of {', '.join(DEVICES)}.")
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise DriveLeoError(f"PyTorch finds no {name} device on this machine; use --device auto or cpu.")
    native_bf16 = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.device(name), torch.bfloat16 if native_bf16 else torch.float32
