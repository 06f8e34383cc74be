"""Whether ten times the scenes cost ten times the time, and no more memory, in training and prediction."""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.measuring import measure, show
from benchmarks.harness.workloads import SQUARE, make_clip, random_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.scenes import write_scenes
from drive_leo.training.launch import train
from drive_leo.workflows.predict import predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=20, help="the smaller count")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    cpu = torch.device("cpu")
    results: dict[str, Any] = {"train": {}, "predict": {}}
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        folder = Path(name)
        save_model(random_model("single-8b", cpu, torch.float32, narrow=True), folder / "model")
        # Every scene has a frame of its own, or the engine would encode just one.
        clip = make_clip(folder, SQUARE, 6, 12, frames=max(2, 10 * arguments.scenes))
        clips = [replace(clip, id=str(number), frames=(frame,)) for number, frame in enumerate(clip.frames)]
        # The first, small count only warms up.
        for count in (2, arguments.scenes, 10 * arguments.scenes):
            scenes = folder / f"{count}.jsonl"
            write_scenes(scenes, clips[:count])
            settings = {
                "model": folder / "model",
                "data": scenes,
                "output": folder / f"run-{count}",
                "device": "cpu",
            }
            jobs = {
                "train": partial(
                    train,
                    "lingoqa-small",
                    settings | {"epochs": 1, "save_steps": 10**9, "logging_steps": 100},
                ),
                "predict": partial(
                    predict,
                    scenes,
                    folder / "model",
                    folder / f"{count}.csv",
                    device="cpu",
                    settings={"max_new_tokens": 12},
                ),
            }
            for kind, job in jobs.items():
                run = measure(job, cpu)
                if count > 2:
                    results[kind][f"{count} scenes"] = {
                        "seconds": run.seconds,
                        "peak_extra_mib": (run.peak_bytes or 0) / 2**20,
                    }
    show(results, arguments.json)


if __name__ == "__main__":
    main()
