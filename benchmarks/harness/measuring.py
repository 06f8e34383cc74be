"""Time, peak memory and the machine's matrix-multiply rate."""

import ctypes
import gc
import json
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from drive_leo.model.cpu_linear import quick_linears


@dataclass(frozen=True)
class Measured:
    """`peak_bytes` is the most memory in use beyond what was held at the start; None where unknown."""

    result: Any
    seconds: float
    peak_bytes: int | None


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def measure(work: Callable[[], Any], device: torch.device) -> Measured:
    gc.collect()
    on_gpu, on_linux = device.type == "cuda", sys.platform == "linux"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    elif on_linux:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
        before = _resident("VmRSS")
    # One thread is timed by the processor's time, which other jobs disturb less.
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    seconds = clock() - start
    if not (on_gpu or on_linux):
        return Measured(result, seconds, None)
    return Measured(
        result, seconds, (torch.cuda.max_memory_allocated() if on_gpu else _resident("VmHWM")) - before
    )


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, at the best of several large products, by PyTorch's usual way or by ours."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product = partial(torch.nn.functional.linear, matrix, matrix)
    seconds = [measure(product, device).seconds for _ in range(6)]
    with quick_linears(device):
        seconds += [measure(product, device).seconds for _ in range(6)]
    return 2.0 * size**3 / min(seconds)


def machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "dtype": str(dtype),
        "torch": torch.__version__,
        "matmul_gflops": matmul_rate(device, dtype) / 1e9,
    }


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def show(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
        return

    def lines(values: dict[str, Any], indent: str) -> None:
        for key, value in values.items():
            if isinstance(value, dict) and list(value) == ["median", "least", "most"]:
                print("{}{}: {:.4g} ({:.4g} to {:.4g})".format(indent, key, *value.values()))
            elif isinstance(value, dict):
                print(f"{indent}{key}")
                lines(value, indent + "  ")
            else:
                print(f"{indent}{key}: {f'{value:.4g}' if isinstance(value, float) else value}")

    lines(results, "")
