"""A whole step of GRPO beside TRL's GRPOTrainer: one clip, four questions, and eight completions of each.

Each side runs in a process of its own, with the same base, LoRA, picture, prompts and reward, and no
completion may end early. Then ours learns from TRL's own completions, and must find its loss and gradient.
It needs `pip install trl`.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as hf
import yaml
from PIL import Image
from torch import Tensor

from benchmarks.harness.measuring import machine, show
from benchmarks.harness.workloads import make_clip
from drive_leo.checkpoints.loading import load_processor
from drive_leo.checkpoints.lora import PROJECTIONS
from drive_leo.checkpoints.sources import read_processor
from drive_leo.inference.interface import Answer
from drive_leo.progress import notify
from drive_leo.scenes import Question, Scene, write_scenes
from drive_leo.training.job import prepare_job
from drive_leo.training.objectives import grpo
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training
from drive_leo.training.trainer import SceneTrainer, training_arguments

CPU = torch.device("cpu")
GROUP, RANK = 8, 16
QUESTIONS = [f"Describe the {subject} in detail." for subject in ("road", "weather", "traffic", "scene")]


def reward(question: str, references: Sequence[str], answer: str) -> float:
    """It varies with the text, so that every group has a signal and none is skipped."""
    return zlib.crc32(answer.strip().encode()) / 2**32


@dataclass(frozen=True)
class Case:
    base: str
    scene: Scene
    folder: Path
    tokens: int
    kl: float = 0.0
    temperature: float = 1.0


@dataclass
class Step(hf.TrainerCallback):
    """A run's one step. `drawn` has each question's completions, as their ids and their text."""

    seconds: float = 0.0
    core_seconds: float = 0.0
    peak_mib: float = 0.0
    loss: float = 0.0
    gradient: dict[str, Any] = field(default_factory=dict)
    drawn: dict[str, list[tuple[list[int], str]]] = field(default_factory=dict)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        # A new adapter's A would have no gradient, and each side would draw its own.
        for name, parameter in _adapter(model).items():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(0.01 * torch.randn(parameter.shape, generator=generator))
        self.seconds, self.core_seconds = -time.perf_counter(), -time.process_time()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.gradient = {name: each.grad.numpy().copy() for name, each in _adapter(model).items()}

    def on_step_end(self, *given: Any, **named: Any) -> None:
        self.seconds += time.perf_counter()
        self.core_seconds += time.process_time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.peak_mib = peak / 2 ** (20 if sys.platform == "darwin" else 10)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self.loss = logs.get("loss", self.loss)


def _adapter(model: Any) -> dict[str, Tensor]:
    return {
        name.partition(".layers.")[2]: each for name, each in model.named_parameters() if ".lora_" in name
    }


def make_case(base: str, folder: Path, tokens: int, **settings: float) -> Case:
    """The picture is one tile, so that neither side resizes it."""
    model = {"base": base, "frames": 1, "max_tiles": 1, "frame_labels": False, "max_new_tokens": tokens}
    (folder / "model.yaml").write_text(yaml.safe_dump(model))
    side = load_processor(folder / "model.yaml").layout.tile_size
    questions = tuple(Question(str(number), text, ("-",)) for number, text in enumerate(QUESTIONS))
    scene = replace(make_clip(folder, (side, side), 0, 1, 1), questions=questions)
    write_scenes(folder / "scenes.jsonl", [scene])
    return Case(base, scene, folder, tokens, **settings)


def trl_step(case: Case) -> Step:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    model = hf.AutoModelForImageTextToText.from_pretrained(case.base, dtype=torch.float32)
    processor, step = read_processor(case.base, model.config), Step()
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = processor.image_processor.max_image_size
    processor.tokenizer.padding_side = "left"

    def rewards(question: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        texts = processor.tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        for asked, ids, text in zip(question, completion_ids, texts, strict=True):
            step.drawn.setdefault(asked, []).append((ids, text.strip()))
        return [reward("", (), text) for text in texts]

    picture = Image.open(case.scene.frames[0].path)
    rows = [
        {"prompt": [{"role": "user", "content": each}], "question": each, "image": picture}
        for each in QUESTIONS
    ]
    config = GRPOConfig(
        str(case.folder / "trl"),
        max_steps=1,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=len(QUESTIONS),
        max_completion_length=case.tokens,
        # An image's own token in a completion would stop TRL.
        generation_kwargs={"min_new_tokens": case.tokens, "suppress_tokens": [model.config.image_token_id]},
        beta=case.kl,
        temperature=case.temperature,
        # TRL's defaults for these two are slower on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    targets = rf".*text_model.*\.({'|'.join(PROJECTIONS)})"
    trainer = GRPOTrainer(
        model,
        rewards,
        config,
        Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[step],
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets),
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return step


def our_step(case: Case) -> Step:
    settings: dict[str, Any] = {"model": case.folder / "model.yaml", "data": case.folder / "scenes.jsonl"}
    settings |= {"output": case.folder, "rewards": f"{__file__}:reward", "device": "cpu", "max_steps": 1}
    settings |= {
        "batch_size": len(QUESTIONS),
        "lora_rank": RANK,
        "kl": case.kl,
        "temperature": case.temperature,
    }
    job = prepare_job(load_recipe("grpo-small", settings))
    loaded, step = load_for_training(job, torch.float32), Step()
    loaded.processor.chat.end_token = -1
    trainer = SceneTrainer(job, loaded, training_arguments(job, CPU, torch.float32))
    trainer.add_callback(step)
    trainer.train_from(None)
    (step.loss,) = trainer.unlogged_losses
    return step


def agreement(case: Case, theirs: Step) -> dict[str, Any]:
    drawn = [
        Answer(text, written=text, ids=tuple(ids)) for each in QUESTIONS for ids, text in theirs.drawn[each]
    ]
    with mock.patch.object(grpo, "draw", return_value=drawn):
        ours = our_step(case)
    own, other = (
        torch.cat([torch.from_numpy(side.gradient[name]).flatten() for name in theirs.gradient])
        for side in (ours, theirs)
    )
    gaps = {
        "loss_gap": abs(ours.loss - theirs.loss),
        "gradient_gap": float((own - other).norm() / other.norm()),
    }
    return gaps | {"agree": gaps["loss_gap"] < 1e-5 and gaps["gradient_gap"] < 1e-3}


def _apart(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def measure(case: Case) -> dict[str, Any]:
    sides = {"ours": _apart(our_step, case), "TRL": _apart(trl_step, case)}
    figures = ("seconds", "core_seconds", "peak_mib")
    result = {name: {key: getattr(side, key) for key in figures} for name, side in sides.items()}
    gains = {f"gain_in_{key}": result["TRL"][key] / result["ours"][key] for key in figures}
    return result | gains | _apart(agreement, case, sides["TRL"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tokens", type=int, nargs="*", default=[8, 64], help="each case's tokens a completion"
    )
    parser.add_argument("--base", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {"machine": machine(CPU, torch.float32)}
    for tokens in options.tokens:
        notify(f"Measuring completions of {tokens} tokens")
        with tempfile.TemporaryDirectory() as folder:
            results[f"{tokens} tokens"] = measure(make_case(options.base, Path(folder), tokens))
    show(results, options.json)
    if any(each.get("agree") is False for each in results.values()):
        sys.exit("error: on the same completions, the loss or the gradient is not TRL's.")


if __name__ == "__main__":
    main()
