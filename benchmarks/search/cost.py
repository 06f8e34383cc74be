"""What `search` costs: a second question, a later run, and memory as the footage grows.

    python -m benchmarks.search.cost time FOLDER_OF_JPEGS --model MODEL
    python -m benchmarks.search.cost memory --model MODEL --minutes 10 120

Times are the processor's, so that other work on the machine matters little.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.harness.measuring import show
from drive_leo.inference.loading import load_engine
from drive_leo.model.encoders import VisionEncoder

FIRST, SECOND, LATER = "Is there a green traffic light?", "Are there parked cars?", "Is there a cyclist?"


def timed(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Whole searches, but for loading the model. Each has frames of its own, which no cache holds."""
    from drive_leo.workflows.search import search

    tiles: list[int] = []

    def load() -> Any:
        settings = {"feature_cache": str(scratch / "features")}
        settings |= {name: value for name in ("frames", "max_tiles") if (value := getattr(given, name))}
        engine: Any = load_engine(given.model, dtype=given.dtype, settings=settings)
        for encoder in (part for part in engine.model.modules() if isinstance(part, VisionEncoder)):
            encoder.register_forward_pre_hook(lambda _, inputs: tiles.append(len(inputs[0])))
        return engine

    def run(engine: Any, turn: int, *questions: str) -> dict[str, float]:
        folder = scratch / f"footage{turn}"
        folder.mkdir(exist_ok=True)
        images = sorted(given.folder.glob("*.jpg"))[turn * given.moments :][: given.moments if turn else 1]
        for image in images:
            shutil.copy(image, folder)
        tiles.clear()
        started = time.process_time()
        search(folder, questions, engine, scratch / f"found{turn}")
        return {
            "cpu_seconds_a_moment": (time.process_time() - started) / len(images),
            "tiles_encoded": sum(tiles),
        }

    engine = load()
    run(engine, 0, FIRST, SECOND)  # To warm up.
    # In the order 1, 2, 2, 1, against drift.
    runs = [run(engine, turn, *[FIRST, SECOND][:count]) for turn, count in enumerate((1, 2, 2, 1), 1)]
    one, two = ({name: mean(runs[at][name] for at in pair) for name in runs[0]} for pair in ((0, 3), (1, 2)))
    del engine
    engine = load()
    run(engine, 0, LATER)
    return {
        "one_question": one,
        "two_questions": two,
        "added_percent": 100 * (two["cpu_seconds_a_moment"] / one["cpu_seconds_a_moment"] - 1),
        "a_later_question": run(engine, 1, LATER),
        "the_same_again": run(engine, 1, FIRST),
    }


def write_noise(path: Path, seconds: int) -> None:
    """A small video at one frame a second, no two of them alike."""
    import av

    random = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 1, width=64, height=36, options={"preset": "ultrafast"})
        for _ in range(seconds):
            pixels = random.integers(0, 256, (3, 4, 3), np.uint8).repeat(12, 0).repeat(16, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def memory(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """The command's peak resident memory, in a process of its own, on one recording of each length."""
    results = {}
    for minutes in given.minutes:
        folder = scratch / f"{minutes}-minutes"
        folder.mkdir()
        write_noise(folder / "drive.mp4", 60 * minutes)
        words = ["search", folder, "-q", FIRST, "--model", given.model, "--out", f"{folder}-found"]
        command = [sys.executable, "-m", "drive_leo.apps.cli", *map(str, words)]
        child = os.posix_spawn(
            sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]
        )
        _, status, usage = os.wait4(child, 0)
        if status:
            sys.exit(f"The search of {minutes} minutes failed.")
        results[folder.name] = {"peak_megabytes": usage.ru_maxrss / 1024, "cpu_seconds": usage.ru_utime}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = parser.add_subparsers(required=True)
    timing, growing = kinds.add_parser("time"), kinds.add_parser("memory")
    timing.add_argument("folder", type=Path)
    timing.add_argument("--moments", type=int, default=4, help="in each search")
    timing.add_argument("--frames", type=int)
    timing.add_argument("--max-tiles", type=int)
    timing.add_argument("--dtype", default="auto")
    growing.add_argument("--minutes", type=int, nargs="+", default=[10, 120])
    for kind, work in ((timing, timed), (growing, memory)):
        kind.add_argument("--model", required=True)
        kind.add_argument("--json", action="store_true")
        kind.set_defaults(work=work)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        show(given.work(given, Path(scratch)), given.json)


if __name__ == "__main__":
    main()
