"""The same comparison at Leo-8B's real shapes, on random weights in bf16. It needs no download.

The language model is trained in full, which needs an 80 GB card; `--lora` fits a smaller one.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.harness.comparisons import Comparison
from benchmarks.harness.measuring import machine, show
from benchmarks.harness.workloads import WIDESCREEN, make_clip, random_model
from drive_leo.checkpoints.devices import choose_device
from drive_leo.progress import notify
from drive_leo.training.parts import checkpoint_activations, unfreeze
from drive_leo.training.planning.memory import activation_bytes
from drive_leo.training.planning.survey import Workload
from drive_leo.training.recipe import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--no-checkpointing", action="store_true", help="keep activations, for speed")
    parser.add_argument(
        "--narrow", action="store_true", help="try the script on a narrow model, on any device"
    )
    parser.add_argument("--questions", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.narrow or torch.cuda.is_available()):
        sys.exit("error: PyTorch finds no CUDA device; run this on a GPU, or try it with --narrow.")
    device, dtype = choose_device()
    results = {"machine": machine(device, dtype)}
    rate = results["machine"]["matmul_gflops"] * 1e9
    loaded = random_model("leo-8b", device, dtype, narrow=arguments.narrow)
    with tempfile.TemporaryDirectory() as folder:
        clip = make_clip(Path(folder), WIDESCREEN, arguments.questions, 12)
        warm_up = replace(clip, questions=clip.questions[:2])
        notify("Measuring prediction")
        comparison = Comparison(loaded, rate)
        comparison.prediction(warm_up, 2, 12)
        results["prediction"] = comparison.prediction(clip, arguments.questions, 12)
        notify("Measuring decoding steps of fixed shapes")
        results["decoding"] = comparison.fixed_steps(clip, 64)

        notify("Measuring training")
        unfreeze(
            loaded.model,
            load_recipe("lingoqa-8b-lora" if arguments.lora else "lingoqa-8b", {"data": "unused"}),
        )
        if not arguments.no_checkpointing:
            checkpoint_activations(loaded.model)
        comparison = Comparison(loaded, rate)
        comparison.training(warm_up, 1)
        results["training"] = training = comparison.training(clip, 1)

    text = sum(loaded.processor.count_tokens(each.question, each.answers[0]) for each in clip.questions)
    work = Workload(
        most_tokens_at_once=training["root_tokens"] + text,
        most_tiles_at_once=6,
        most_labels_at_once=12 * arguments.questions,
    )
    gradients = sum(each.nbytes for each in loaded.model.parameters() if each.requires_grad)
    results["dry_run_estimate_mib"] = {
        "activations": activation_bytes(loaded.model, not arguments.no_checkpointing, work) / 2**20,
        "gradients": gradients / 2**20,
    }
    show(results, arguments.json)
    if not (results["prediction"]["agree"] and results["decoding"]["agree"] and training["agree"]):
        sys.exit("error: the two sides disagree.")


if __name__ == "__main__":
    main()
