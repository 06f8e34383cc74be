"""Notices and progress bars. Both go to standard error, which leaves standard output to results."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clock(seconds: float) -> str:
    """`1:23`, `−1:23.5` or `1:01:23`, to a millisecond as frames are named, so that `--at` takes it."""
    minutes, rest = divmod(round(abs(seconds), 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    text = f"{hours}:{minutes:02d}:{rest:06.3f}" if hours else f"{minutes}:{rest:06.3f}"
    return ("−" if round(seconds, 3) < 0 else "") + text.rstrip("0").rstrip(".")


def notify(message: str) -> None:
    with tqdm.get_lock():
        # Not tqdm.write, which would also draw the bars that are still waiting to appear, and leave them.
        bars = [bar for bar in list(tqdm._instances) if _has_appeared(bar)]
        for bar in bars:
            bar.clear(nolock=True)
        print(message, file=sys.stderr)
        for bar in bars:
            bar.refresh(nolock=True)


def _has_appeared(bar: tqdm) -> bool:
    return hasattr(bar, "start_t") and bool(bar.last_print_t >= bar.start_t + bar.delay)


def progress_bar(label: str, total: int | None, unit: str, *, done: int = 0, show: bool = True) -> tqdm:
    """A bar that appears once work has taken a second, and that redraws rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(
        desc=label, total=total, unit=unit, initial=done, delay=1, mininterval=interval, disable=not show
    )


def track(items: Iterable[Item], label: str, unit: str, total: int | None = None) -> Iterator[Item]:
    if total is None and hasattr(items, "__len__"):
        total = len(items)  # type: ignore[arg-type]
    with progress_bar(label, total, unit) as bar:
        for item in items:
            yield item
            bar.update()
