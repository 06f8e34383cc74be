"""Where logs go: TensorBoard in the run's folder, and transformers' integrations for `report_to`."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError, did_you_mean


class Board:
    """TensorBoard's file of events. Its own writer has a thread, in which a full disk is a traceback."""

    def __init__(self, folder: Path, resumed_at: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}"
        self._write(file_version="brain.Event:2")
        # This drops the points beyond the checkpoint, which are about to be logged again.
        self._write(step=resumed_at + 1, session_log={"status": "START"})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def _write(self, **event: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


def check_reporting(names: Sequence[str]) -> None:
    if not names:
        return
    from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            known = sorted(INTEGRATION_TO_CALLBACK)
            raise DriveLeoError(
                f"report_to={name} is not one of {', '.join(known)}{did_you_mean(name, known)}"
            )
        if name not in get_available_reporting_integrations():
            raise DriveLeoError(f"report_to={name} is not installed here; install it, or set report_to=none.")


@contextmanager
def reporting(names: Sequence[str]) -> Iterator[None]:
    """transformers leaves Weights & Biases' run open, so a sweep's next run would be logged into it."""
    try:
        yield
    finally:
        if "wandb" in names and (wandb := sys.modules.get("wandb")):
            wandb.finish()
