"""ROSE's motive: does a layer's knowledge lie in its weights' directions, or in their lengths?

One layer at a time, every projection is replaced as the ROSE supplement describes. It scored MMLU; this
scores next-token prediction on a text, which needs no data set and which a small model does above chance.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.harness.measuring import show
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.progress import track

TEXT = (
    "When the traffic light turns red, the driver has to stop the car behind the white line and wait until "
    "it turns green. If a pedestrian is crossing the road, the driver should slow down and let them pass. "
    "In heavy rain the road is slippery, so it takes longer to stop and it is important to keep a safe "
    "distance from the car in front. Before changing lanes, look in the mirror and check the blind spot."
)

Change = Callable[[Tensor, Tensor], Tensor]
CHANGES: dict[str, Change] = {
    "keep direction": lambda x, w: F.linear(F.normalize(x, dim=-1), F.normalize(w, dim=-1)),
    "keep magnitude": lambda x, w: x.norm(dim=-1, keepdim=True) * w.norm(dim=-1),
    "add noise": lambda x, w: F.linear(x, w + torch.randn_like(w)),
}


@torch.no_grad()
def accuracy(
    language: Any, ids: Tensor, layer: nn.Module | None = None, change: Change | None = None
) -> float:
    projections = [each for each in layer.modules() if isinstance(each, nn.Linear)] if layer else []
    hooks = [
        each.register_forward_hook(lambda m, x, _: change and change(x[0], m.weight)) for each in projections
    ]
    try:
        guesses = language(input_ids=ids, use_cache=False).logits.argmax(-1)
    finally:
        for hook in hooks:
            hook.remove()
    return 100 * float((guesses[:, :-1] == ids[:, 1:]).float().mean())


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(results["unchanged"], color="grey", linestyle="--", label="unchanged")
    for name in CHANGES:
        axes.plot(results["layers"], results[name], marker="o", ms=4, label=name)
    axes.set(xlabel="the layer that is changed", ylabel="next tokens right (%)", ylim=(-2, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="single-small", help="a Leo, whose language model is probed")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, of which the first 512 tokens are used")
    parser.add_argument("--every", type=int, default=2, help="probe every Nth layer")
    parser.add_argument("--plot", type=Path, default=Path("direction-probe.png"))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    loaded = load_model(resolve_model(arguments.model))
    language = loaded.model.language_model
    language.config._attn_implementation = "sdpa"
    text = re.sub(r"\s+", " ", arguments.text.read_text(encoding="utf-8") if arguments.text else TEXT)
    ids = torch.tensor([loaded.processor.chat.encode([text])[:512]])
    layers = list(range(0, len(language.model.layers), arguments.every))
    torch.manual_seed(0)
    results = {
        "model": arguments.model,
        "tokens": ids.shape[1],
        "layers": layers,
        "unchanged": accuracy(language, ids),
    }
    for name, change in CHANGES.items():
        results[name] = [
            accuracy(language, ids, language.model.layers[i], change) for i in track(layers, name, "layer")
        ]
    plot(results, arguments.plot)
    show(results, arguments.json)


if __name__ == "__main__":
    main()
