"""LoRA in bf16, ours and PEFT's under the same autocast, each held against fp32.

Three copies of one language model learn from the same steps, each with its own Adam. `gap` is how far a
side's losses are from fp32's. `term_kept` is how much of its adapter's effect on the logits a side shows,
for fp32's adapter after the first step, which is when that effect is smallest.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.measuring import show
from benchmarks.harness.workloads import FOUR_BY_THREE, make_clip
from drive_leo.checkpoints.devices import has_bf16
from drive_leo.checkpoints.lora import PROJECTIONS
from drive_leo.inputs import Row
from drive_leo.model.attention import TreeAttention
from drive_leo.progress import track
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.scenes import write_scenes
from drive_leo.training.job import TrainingJob, prepare_job
from drive_leo.training.planning.dealing import tokenise
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training

_ATEN = torch.ops.aten
_ATTENTION = _ATEN._scaled_dot_product_flash_attention_for_cpu
_PRODUCTS = (_ATEN.mm, _ATEN.addmm, _ATEN.bmm, _ATEN.convolution, _ATTENTION)
_PRODUCTS += (_ATEN._scaled_dot_product_flash_attention_for_cpu_backward,)  # type: ignore[assignment]


class Bf16ByRounding(TorchDispatchMode):
    """What bf16 instructions compute, for a CPU without them: sums in fp32, rounded when they are whole."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.overloadpacket not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value

        found = func(*map(wide, args), **{key: wide(each) for key, each in (kwargs or {}).items()})
        if func.overloadpacket is _ATTENTION:
            return found[0].bfloat16(), found[1]
        return found.bfloat16() if isinstance(found, Tensor) else tuple(each.bfloat16() for each in found)


@contextmanager
def computing(dtype: torch.dtype) -> Iterator[None]:
    emulated = dtype == torch.bfloat16 and not has_bf16(torch.device("cpu"))
    with Bf16ByRounding() if emulated else nullcontext():
        yield


class Side:
    """`logits` takes a row and its embeddings, and gives those at its labels."""

    def __init__(self, model: Any, dtype: torch.dtype, logits: Callable[[Row, Tensor], Tensor]) -> None:
        self.dtype, self._logits = dtype, logits
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer, self.losses = torch.optim.Adam(self.trained), list[float]()

    def logits(self, row: Row, embeddings: Tensor) -> Tensor:
        with computing(self.dtype), torch.autocast("cpu", torch.bfloat16, self.dtype == torch.bfloat16):
            return self._logits(row, embeddings.to(self.dtype)).float()

    def step(self, row: Row, embeddings: Tensor, rate: float) -> Tensor:
        """Returns the gradient."""
        loss = F.cross_entropy(self.logits(row, embeddings), row.labels[row.labelled])
        self.optimizer.zero_grad()
        with computing(self.dtype):
            loss.backward()
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.losses.append(loss.item())
        return torch.cat([each.grad.flatten() for each in self.trained])

    @torch.no_grad()
    def logits_with(self, values: Sequence[Tensor], row: Row, embeddings: Tensor) -> Tensor:
        own = [each.data for each in self.trained]
        for each, value in zip(self.trained, values, strict=True):
            each.data = value
        found = self.logits(row, embeddings)
        for each, value in zip(self.trained, own, strict=True):
            each.data = value
        return found - found.mean(-1, keepdim=True)


def ours(model: Any, dtype: torch.dtype) -> Side:
    def logits(row: Row, embeddings: Tensor) -> Tensor:
        tree = TreeAttention(row.lengths, row.parents, embeddings.device, embeddings.dtype)
        found: Tensor = model.answer_losses(model.read(embeddings, row.positions, tree), row).logits
        return found

    return Side(model, dtype, logits)


def pefts(model: Any, job: TrainingJob) -> Side:
    """transformers' own language model, with the weights and the new adapter of ours."""
    language = model.language_model
    plain = hf.AutoModelForCausalLM.from_config(
        copy.deepcopy(language.config), dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    rank = job.recipe.lora_rank
    adapted = get_peft_model(plain, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=PROJECTIONS))
    plain.load_state_dict(language.state_dict())

    def logits(row: Row, embeddings: Tensor) -> Tensor:
        # The questions see the frames and not each other, as they would in rows of their own.
        segments = torch.repeat_interleave(torch.tensor(row.lengths))
        sees = ((segments[:, None] == segments) | (segments == 0)).tril()
        inputs = {"position_ids": row.positions, "attention_mask": sees[None, None], "use_cache": False}
        found: Tensor = adapted(
            inputs_embeds=embeddings[None], logits_to_keep=row.labelled - 1, **inputs
        ).logits
        return found[0]

    return Side(adapted, torch.bfloat16, logits)


def compare(job: TrainingJob) -> dict[str, Any]:
    exact = load_for_training(job, torch.float32)
    sides = {"fp32": ours(exact.model, torch.float32), "PEFT": pefts(exact.model, job)}
    sides["ours"] = ours(load_for_training(job, torch.bfloat16).model, torch.bfloat16)
    results: dict[str, Any] = {name: {} for name in sides}
    for number, step in enumerate(track(job.plan, "Training", "step")):
        sequence = tokenise(max(step, key=lambda group: len(group.questions)), exact.processor)
        row = row_of([Tree(exact.processor.root(sequence.root), sequence.turns)])
        with torch.no_grad():
            embeddings = exact.model.embed(row)[0]
        before = [each.detach().clone() for each in sides["fp32"].trained]
        gradients = {
            name: each.step(row, embeddings, job.recipe.learning_rate) for name, each in sides.items()
        }
        if number == 0:
            after = [each.detach().clone() for each in sides["fp32"].trained]
            terms = {
                name: (
                    side.logits_with(after, row, embeddings) - side.logits_with(before, row, embeddings)
                ).flatten()
                for name, side in sides.items()
            }
            for name in ("PEFT", "ours"):
                results[name]["term_kept"] = float(terms[name] @ terms["fp32"] / terms["fp32"].square().sum())
                results[name]["first_gradient_cosine"] = float(
                    F.cosine_similarity(gradients[name], gradients["fp32"], 0)
                )
    for name, side in sides.items():
        results[name]["losses"] = [round(loss, 4) for loss in side.losses]
        if name != "fp32":
            gaps = [own / loss - 1 for own, loss in zip(side.losses, sides["fp32"].losses, strict=True)]
            results[name] |= {"mean_gap": fmean(map(abs, gaps)), "largest_gap": max(gaps, key=abs)}
    ours_, theirs = results["ours"], results["PEFT"]
    # Either side's losses stray by a few parts in a thousand from rounding alone.
    close = ours_["mean_gap"] < theirs["mean_gap"] + 0.005
    return results | {"agree": close and abs(1 - ours_["term_kept"]) < abs(1 - theirs["term_kept"]) + 0.02}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="for lingoqa-small, such as data=FILE"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scenes = Path(name, "scenes.jsonl")
        write_scenes(scenes, [make_clip(Path(name), FOUR_BY_THREE, 6, 12, 1)])
        fixed = [f"output={name}/run", "train=language"]
        words = [f"data={scenes}", "model=single-small", "max_steps=6", *options.settings, *fixed]
        results = compare(prepare_job(load_recipe("lingoqa-small", words)))
    show(results, options.json)
    if not results["agree"]:
        sys.exit("error: our bf16 LoRA is further from fp32 than PEFT's.")


if __name__ == "__main__":
    main()
