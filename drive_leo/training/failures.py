"""Telling a lack of memory from a lack of disk, since libraries report both as a RuntimeError."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate.utils import gather_object
from safetensors import SafetensorError

from drive_leo.errors import DriveLeoError, first_line

_NO_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory")
# What torch.save says of a write that failed, in place of the system's reason.
_NO_WRITE = ("inline_container", "PytorchStreamWriter", "iostream error")


def stop_together(problem: str | None) -> None:
    """If any rank has a problem, all raise it, so that none waits for another."""
    if first := next(filter(None, gather_object([problem])), None):
        raise DriveLeoError(first)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error) for w in _NO_MEMORY)


@contextmanager
def within_memory(when: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DriveLeoError(
            f"Out of memory {when}; lower micro_batch_tokens or model.max_tiles, or set "
            "gradient_checkpointing=true or deepspeed=zero3. `--dry-run --gpu-memory GB` says which will do."
        ) from None


@contextmanager
def saving(step: int, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, MemoryError, SafetensorError) as error:
        if is_out_of_memory(error):
            advice = "that is memory, not disk, so give the job the host memory that --dry-run estimates"
        elif isinstance(error, PermissionError):
            advice = "allow writing there"
        elif not isinstance(error, RuntimeError) or any(words in str(error) for words in _NO_WRITE):
            advice = "free some disk space, or lift the limit on files"
        else:
            raise
        raise DriveLeoError(
            f"Could not save step {step} in output={folder} ({first_line(error)[:120]}); "
            f"{advice}, and run the same command again."
        ) from None
