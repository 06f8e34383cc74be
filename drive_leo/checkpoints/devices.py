"""Where a model runs, and in what precision."""

import torch

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

DEVICES = ("auto", "cpu", "cuda", "mps")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16, and does not merely emulate it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def choose_device(name: str = "auto", dtype: str = "auto") -> tuple[torch.device, torch.dtype]:
    """The dtype `auto` is bf16 on a GPU that has it, and fp32 elsewhere."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, numbered, index = name.partition(":")
    if kind not in available or (numbered and not index.isdigit()):
        raise DriveLeoError(f"{name!r} is not a device; choose one of {', '.join(DEVICES)}.")
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise DriveLeoError(f"PyTorch finds no {name} device on this machine; use --device auto or cpu.")
    device, dtype = torch.device(name), dtype.lower()
    if dtype == "auto":
        dtype = "bf16" if kind == "cuda" and has_bf16(device) else "fp32"
    if dtype not in DTYPES:
        raise DriveLeoError(f"{dtype!r} is not a dtype; choose auto, fp32 or bf16.")
    return device, DTYPES[dtype]


def warn_if_emulated(device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16 and device.type != "mps" and not has_bf16(device):
        kind = "processor" if device.type == "cpu" else "GPU"
        notify(f"note: this {kind} only emulates bf16, so it will be slow; fp32 is quicker here.")
