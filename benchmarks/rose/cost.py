"""ROSE beside Leo: operations and time from the frames to an answer's first token, at 1, 5 and 30 frames."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.harness.measuring import machine, measure, show
from benchmarks.harness.workloads import FOUR_BY_THREE, make_clip
from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.loading import LoadedModel, load_model, resolve_model
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.progress import notify
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.scenes import Scene


def _cpu_attention(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *rest: Any, **named: Any
) -> int:
    """PyTorch counts only its GPU kernels. Like those, this counts causal attention's masked half too."""
    return int(sdpa_flop_count(query, *((*query[:2], *shape[2:]) for shape in (key, value))))


def _gflop(work: Callable[[], Any]) -> float:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(display=False, custom_mapping={kernel: _cpu_attention})
    # The counter does not see oneDNN's kernels.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), counter:
        work()
    return float(counter.get_total_flops()) / 1e9


@torch.no_grad()
def cost(loaded: LoadedModel, clip: Scene) -> dict[str, Any]:
    """The encoders are measured apart from the rest, since that is where the two designs differ."""
    model, processor = loaded.model, loaded.processor
    plan = processor.plan(clip.frames)
    tiles = torch.from_numpy(processor.root(plan).tiles).to(model.device)
    encode = partial(type(model).features, model)
    encoded = measure(partial(encode, tiles), model.device)
    model.features = lambda *_: encoded.result

    def rest() -> None:
        """One pass on this thread, since the counter cannot see the engine's."""
        turn = Turn(processor.prompt(plan.anchor, clip.questions[0].question), [0])
        with quick_linears(model.device):
            model(row_of([Tree(processor.root(plan), [turn])]).to(model.device))

    return {
        "prompt_tokens": len(plan.ids),
        "encoders": {"gflop": len(tiles) * _gflop(partial(encode, tiles[:1])), "seconds": encoded.seconds},
        "after_encoders": {"gflop": _gflop(rest), "seconds": measure(rest, model.device).seconds},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["leo-small", "rose-small"])
    parser.add_argument("--frames", nargs="+", type=int, default=[1, 5, 30])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device, dtype = choose_device()
    results = {"machine": machine(device, dtype)}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            settings = {"frames": max(arguments.frames), "tiling": "none"}
            loaded = load_model(resolve_model(name, settings), dtype)
            loaded.model.to(device)
            results[name] = {}
            # The first count is measured twice, and the first of those, which warms up, is dropped.
            for frames in (min(arguments.frames), *arguments.frames):
                notify(f"Measuring {name} on {frames} frames")
                results[name][f"{frames} frames"] = cost(
                    loaded, make_clip(Path(folder), FOUR_BY_THREE, 1, 2, frames)
                )
    show(results, arguments.json)


if __name__ == "__main__":
    main()
