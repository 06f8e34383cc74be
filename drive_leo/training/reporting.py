"""`report_to`: transformers' own integrations, which get the same logs as the run's folder."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from drive_leo.errors import DriveLeoError, did_you_mean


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
