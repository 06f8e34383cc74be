"""What encoding a clip once saves, against plain transformers on the same weights, frames and questions."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from random import Random
from typing import Any

import torch

from benchmarks.harness.bases import QWENS, save_qwen
from benchmarks.harness.comparisons import Comparison
from benchmarks.harness.measuring import machine, measure, show
from benchmarks.harness.plain import PlainQwen, stock_sam
from benchmarks.harness.workloads import (
    FOUR_BY_THREE,
    QWEN_FRAME,
    SQUARE,
    WIDESCREEN,
    make_clip,
    random_model,
)
from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.inference.loading import load_engine
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.progress import notify
from drive_leo.training.parts import unfreeze
from drive_leo.training.planning.dealing import cost_of, deal
from drive_leo.training.planning.plan import StepPlan
from drive_leo.training.recipe import load_recipe

Result = dict[str, Any]
NO_DATA = {"data": "unused"}
NARROW = {"narrow": WIDESCREEN, **dict.fromkeys(QWENS, QWEN_FRAME)}
"""The models on random weights, which train in full, and their frames' size."""
LINGOQA_MIX = {11: 7, 44: 1}
"""Questions a clip, and how many such clips there are in every eight."""


class Bench:
    def __init__(self, folder: Path, device: str, train_batch: int, predict_batch: int) -> None:
        self.folder, self.train_batch, self.predict_batch = folder, train_batch, predict_batch
        self.device, self.dtype = choose_device(device)
        self.machine = machine(self.device, self.dtype)
        self.comparison = lru_cache(maxsize=1)(self._comparison)

    def _comparison(self, name: str, training: bool) -> Comparison:
        if name == "narrow":
            loaded = random_model("leo-8b", self.device, self.dtype, narrow=True)
        elif name in QWENS:
            save_qwen(self.folder / name, QWENS[name])
            loaded = load_model(resolve_model("single-8b", {"base": str(self.folder / name)}), self.dtype)
        else:
            loaded = load_model(resolve_model(name), self.dtype)
        if training:
            unfreeze(loaded.model, load_recipe("lingoqa-8b" if name in NARROW else "lingoqa-small", NO_DATA))
        loaded.model.to(self.device)
        plain = PlainQwen(loaded.model, loaded.processor.spec.base) if name in QWENS else None
        engine = None if training or name in NARROW else load_engine(name, device=str(self.device))
        comparison = Comparison(loaded, self.machine["matmul_gflops"] * 1e9, plain, engine)
        # Pages the weights in and starts the kernels, for both sides.
        warm_up = make_clip(self.folder, SQUARE, 1, 2, frames=1)
        _ = comparison.training(warm_up, 1) if training else comparison.prediction(warm_up, 1, 2)
        return comparison

    def compare(self, name: str, training: bool, questions: int = 15, tokens: int = 12) -> Result:
        clip = make_clip(self.folder, NARROW.get(name, FOUR_BY_THREE), questions, tokens)
        comparison = self.comparison(name, training)
        if training:
            return comparison.training(clip, self.train_batch)
        return comparison.prediction(clip, self.predict_batch, tokens)

    def mix(self) -> Result:
        """One clip of each length, weighted as in LingoQA."""
        clips = {questions: self.compare("narrow", True, questions) for questions in LINGOQA_MIX}
        ours, baseline = (
            sum(count * clips[questions][side]["seconds"] for questions, count in LINGOQA_MIX.items())
            for side in ("ours", "baseline")
        )
        agree = all(clip["agree"] for clip in clips.values())
        return {"speedup": baseline / ours, "agree": agree} | {f"{n} questions": c for n, c in clips.items()}

    def batch_tokens(self, ranks: int = 8) -> Result:
        """Counted, not timed: what Leo-8B's step plan gives each rank, on 400 clips in LingoQA's mix."""
        processor = self.comparison("narrow", True).loaded.processor
        lengths = Random(0).choices(list(LINGOQA_MIX), list(LINGOQA_MIX.values()), k=400)
        clips = {questions: make_clip(self.folder, WIDESCREEN, questions, 12) for questions in LINGOQA_MIX}
        scenes = [replace(clips[questions], id=str(number)) for number, questions in enumerate(lengths)]
        counts = {}
        for limit in (1, 4, 8, None):
            recipe = load_recipe("lingoqa-8b", NO_DATA | {"questions_per_sequence": limit})
            steps = list(StepPlan([(scenes, 1.0)], recipe))[:-1]
            loads = [
                [sum(map(cost_of, hand)) for hand in deal(step, processor, ranks, recipe.micro_batch_tokens)]
                for step in steps
            ]
            counts[f"questions_per_sequence={limit}"] = {
                "clips_a_batch": sum(len({group.scene.id for group in step}) for step in steps) / len(steps),
                "tokens_a_batch": round(sum(map(sum, loads)) / len(steps)),
                "tokens_on_busiest_rank": round(sum(map(max, loads)) / len(steps)),
            }
        return counts

    @torch.no_grad()
    def sam(self) -> Result:
        """SAM-B on one 1024 px tile: each side's best of three turns."""
        spec = resolve_model("leo-small", {"encoders.1.image_size": 1024})
        encoder = load_model(spec, self.dtype).model.encoders[1].to(self.device)
        processor = spec.processor(spec.config())
        tile = processor.root(processor.plan(make_clip(self.folder, SQUARE, 1, 2, frames=1).frames)).tiles
        pixels = encoder.pixels(torch.from_numpy(tile).to(self.device))

        def ours(pixels: torch.Tensor) -> Any:
            with quick_linears(self.device):
                return encoder.backbone(pixels)

        sides = {name: stock_sam(encoder.backbone, name) for name in ("eager", "sdpa")}
        sides |= {"ours_with_plain_linears": encoder.backbone, "ours": ours}
        rounds = [
            {name: measure(partial(side, pixels), self.device) for name, side in sides.items()}
            for _ in range(3)
        ]
        runs = {name: min((each[name] for each in rounds), key=lambda run: run.seconds) for name in sides}
        gap = max(
            float((run.result.last_hidden_state - runs["ours"].result.last_hidden_state).abs().max())
            for run in runs.values()
        )
        return {
            **{
                f"speedup_over_{name}": runs[name].seconds / runs["ours"].seconds
                for name in ("eager", "sdpa")
            },
            "agree": gap < (1e-5 if self.dtype == torch.float32 else 0.1),
            "largest_difference": gap,
            **{
                name: {"seconds": run.seconds, "peak_extra_mib": (run.peak_bytes or 0) / 2**20}
                for name, run in runs.items()
            },
        }


CASES: dict[str, Callable[[Bench], Result]] = {
    "train-leo-small": lambda bench: bench.compare("leo-small", True),
    "train-single-small": lambda bench: bench.compare("single-small", True),
    "train-one-question": lambda bench: bench.compare("leo-small", True, questions=1),
    "predict-leo-small": lambda bench: bench.compare("leo-small", False),
    "predict-one-question": lambda bench: bench.compare("leo-small", False, questions=1),
    "predict-single-small": lambda bench: bench.compare("single-small", False),
    "train-narrow": lambda bench: bench.compare("narrow", True),
    "train-narrow-qwen3-vl": lambda bench: bench.compare("qwen3-vl", True),
    "train-narrow-qwen3.5": lambda bench: bench.compare("qwen3.5", True),
    "train-narrow-64-tokens": lambda bench: bench.compare("narrow", True, tokens=64),
    "train-narrow-lingoqa-mix": Bench.mix,
    "batch-tokens": Bench.batch_tokens,
    "predict-narrow-64-tokens": lambda bench: bench.compare("narrow", False, tokens=64),
    "sam": Bench.sam,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--train-batch", type=int, default=1, help="questions a batch for the baseline")
    parser.add_argument("--predict-batch", type=int, default=15, help="the same, in prediction")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.device, arguments.train_batch, arguments.predict_batch)
        results = {"machine": bench.machine}
        for name in arguments.cases or CASES:
            notify(f"Measuring {name}")
            results[name] = CASES[name](bench)
    show(results, arguments.json)
    if disagreeing := [name for name, result in results.items() if result.get("agree") is False]:
        sys.exit(f"error: the two sides disagree in {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
