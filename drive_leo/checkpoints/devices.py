"""Where a model runs, and in what precision."""

import os
import shutil
import subprocess
from functools import cache

import torch

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

DEVICES = ("auto", "cpu", "cuda", "mps")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
"""These list the GPUs of a job, from 0,"""
_SLURM_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS")
"""and these count them."""


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16, and does not merely emulate it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


@cache
def _listed_by(nvidia_smi: str) -> str | None:
    """The first card that this process may use, or else that a driver is there and is broken."""
    try:
        said = subprocess.run([nvidia_smi, "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "version mismatch" in said:
        return "a GPU whose driver does not match its library"
    cards = (line.partition(":")[2].partition("(")[0] for line in said.splitlines() if line.startswith("GPU"))
    return next((f"a GPU ({card.strip()})" for card in cards), None)


def _gpu_in_reach() -> str | None:
    """Why a GPU is expected here, whatever PyTorch finds."""
    if any(map(os.environ.get, _SLURM_GPUS)) or any(
        os.environ.get(n, "").strip("0") for n in _SLURM_GPU_COUNTS
    ):
        return "This Slurm job was given a GPU"
    if "SLURM_JOB_ID" in os.environ or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None  # The machine's cards are other jobs', or the user has hidden them.
    if nvidia_smi := shutil.which("nvidia-smi"):
        card = _listed_by(nvidia_smi)
    else:
        card = "a GPU" if torch.cuda.device_count() or os.path.exists("/dev/nvidia0") else None
    return card and f"This machine has {card}"


def _why_no_cuda() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return f"PyTorch {torch.__version__} is built for CPUs alone; install a build for the GPU"
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"PyTorch's {built} cannot reach one; update the driver, or install a PyTorch for an older one"


def choose_device(name: str = "auto", dtype: str = "auto") -> tuple[torch.device, torch.dtype]:
    """The dtype `auto` is bf16 on a GPU that has it, and fp32 elsewhere.

    The device `auto` never stands for the CPU where there is a GPU that PyTorch cannot use.
    """
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
        if name == "cpu" and (expected := _gpu_in_reach()):
            raise DriveLeoError(f"{expected}, but {_why_no_cuda()}, or go on with --device cpu.")
    kind, numbered, index = name.partition(":")
    if kind not in available or (numbered and not index.isdigit()):
        raise DriveLeoError(f"{name!r} is not a device; choose one of {', '.join(DEVICES)}.")
    if kind == "cuda" and not available[kind]:
        raise DriveLeoError(f"There is no {name} device to use: {_why_no_cuda()}, or use --device cpu.")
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
