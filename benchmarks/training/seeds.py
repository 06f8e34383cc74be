"""One fine-tune at several seeds in each dtype, to tell what the dtype does from what chance does.

A CPU without bf16 instructions rounds as they would. Every run answers in fp32. Run it again to resume.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import drive_leo
from benchmarks.harness.measuring import show
from benchmarks.training.precision import computing
from drive_leo.checkpoints.devices import DTYPES
from drive_leo.training.recipe import as_overrides

METRICS = ("balanced_choice", "choice")


def scores_of(options: argparse.Namespace, dtype: str, seed: int) -> dict[str, float]:
    folder, features = options.out / f"{dtype}-{seed}", options.out / "features"
    own = {"dtype": dtype, "seed": seed, "output": folder / "run", "model.feature_cache": features}
    with computing(DTYPES[dtype]):
        run = drive_leo.train("lingoqa-small", as_overrides(options.settings) | own)
    settings = {"max_new_tokens": 16, "feature_cache": str(features)}
    result = drive_leo.evaluate(
        options.scenes, run, folder / "scores", metrics=METRICS, dtype="fp32", settings=settings
    )
    return {name: result[name] for name in METRICS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="to evaluate on")
    parser.add_argument("settings", nargs="+", metavar="KEY=VALUE", help="for lingoqa-small")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results: dict[str, Any] = {}
    for dtype in options.dtypes:
        runs = {f"seed {seed}": scores_of(options, dtype, seed) for seed in options.seeds}
        results[dtype] = runs | {
            "mean": {name: fmean(run[name] for run in runs.values()) for name in METRICS}
        }
    show(results, options.json)


if __name__ == "__main__":
    main()
