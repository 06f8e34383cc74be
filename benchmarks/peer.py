"""Training against ms-swift, on one narrow random base that both sides load from disk.

Each side runs its own command on the same clips in the same steps, and their losses must agree.
ms-swift needs an environment of its own, with torchvision, timm and qwen-vl-utils.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.bases import QWEN_TOKEN_IDS, QWENS, TILES_A_FRAME, save_internvl, save_qwen
from benchmarks.harness.measuring import show
from benchmarks.harness.processes import DRIVE_LEO, run
from benchmarks.harness.workloads import QWEN_FRAME, make_clip
from drive_leo.progress import notify
from drive_leo.scenes import Scene, write_scenes
from drive_leo.storage.files import read_json

RATE = 1e-4


@dataclass(frozen=True)
class Base:
    """`model_type` and `template` are ms-swift's names for it."""

    save: Callable[[Path], None]
    size: tuple[int, int]
    max_tiles: int
    model_type: str
    template: str


BASES = {
    "internvl": Base(
        save_internvl,
        (448 * TILES_A_FRAME, 448),
        2 * TILES_A_FRAME,
        "internvl",
        "internvl.InternvlhfTemplate",
    ),
    **{
        name: Base(partial(save_qwen, kind=kind), QWEN_FRAME, 6, kind, f"qwen.{template}")
        for (name, kind), template in zip(QWENS.items(), ("Qwen3VLTemplate", "Qwen3_5Template"), strict=True)
    },
}

# ms-swift's own template, with our tokenizer's ids, and no label on the line break after an answer's end.
TEMPLATE = """
from swift.template import register_template
from swift.template.templates import internvl, qwen
from swift.template.templates.utils import ChatmlTemplateMeta

for each in (qwen.Qwen3VLTemplate, qwen.Qwen3_5Template):
    each.image_token_id, each.video_token_id = {image_token_id}, {video_token_id}
register_template(
    ChatmlTemplateMeta("same", template_cls={template}, suffix=["<|im_end|>"], default_system=None)
)
"""


def ours(folder: Path, base: Base, clip: Scene, steps: int) -> dict[str, Any]:
    write_scenes(folder / "scenes.jsonl", [replace(clip, id=str(step)) for step in range(steps)])
    settings = {
        "model.base": folder / "model",
        "model.max_tiles": base.max_tiles,
        "model": "single-8b",
        "data": "scenes.jsonl",
        "output": "ours",
        "batch_size": len(clip.questions),
        "learning_rate": RATE,
        "schedule": "constant",
        "warmup_ratio": 0,
        "weight_decay": 0,
        "deepspeed": "none",
        "gradient_checkpointing": "false",
        "logging_steps": 1,
        "device": "cpu",
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    memory = run([*DRIVE_LEO, "train", "lingoqa-8b-fast", *words], folder / "ours.log")
    return _outcome(folder / "ours" / "trainer_state.json", memory)


def peer(folder: Path, base: Base, clip: Scene, steps: int, python: Path, batch: int) -> dict[str, Any]:
    samples = [
        {
            "messages": [
                {"role": "user", "content": f"Frame1: <image>Frame2: <image>{question.question}"},
                {"role": "assistant", "content": question.answers[0]},
            ],
            "images": [frame.path for frame in clip.frames],
        }
        for question in clip.questions
    ]
    (folder / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples * steps))
    (folder / "template.py").write_text(TEMPLATE.format(template=base.template, **QWEN_TOKEN_IDS))
    flags = {
        "model": folder / "model",
        "model_type": base.model_type,
        "external_plugins": "template.py",
        "template": "same",
        "check_model": "false",
        "dataset": "samples.jsonl",
        "dataset_shuffle": "false",
        "train_dataloader_shuffle": "false",
        "output_dir": "peer",
        "add_version": "false",
        "tuner_type": "full",
        "freeze_vit": "true",
        "freeze_aligner": "false",
        "torch_dtype": "float32",
        "use_cpu": "true",
        "fp16": "false",
        "attn_impl": "sdpa",
        "max_length": 8192,
        "use_logits_to_keep": "true",
        "gradient_checkpointing": "false",
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": len(samples) // batch,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.999,
        "weight_decay": 0,
        "dataloader_num_workers": 0,
        "logging_steps": 1,
        "save_only_model": "true",
        "report_to": "none",
    }
    words = [word for key, value in flags.items() for word in (f"--{key}", value)]
    memory = run([python, "-m", "swift.cli.sft", *words], folder / "peer.log")
    return _outcome(folder / "peer" / "logging.jsonl", memory)


def _outcome(log: Path, memory: float) -> dict[str, Any]:
    """Both sides are timed by transformers' Trainer, from its first step to its last."""
    state = json.loads(log.read_text().splitlines()[-1]) if log.suffix == ".jsonl" else read_json(log)
    history = state["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    return {"seconds": history[-1]["train_runtime"], "peak_mib": memory, "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the Python of ms-swift's environment")
    parser.add_argument("--base", choices=list(BASES), default="internvl")
    parser.add_argument("--steps", type=int, default=2, help="each is one clip of 15 questions")
    parser.add_argument(
        "--batch", type=int, default=1, choices=(1, 3, 5, 15), help="ms-swift's questions at once"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        folder = Path(name)
        base = BASES[arguments.base]
        base.save(folder / "model")
        clip = make_clip(folder, base.size, 15, 12)
        notify("Training with ms-swift")
        theirs = peer(folder, base, clip, arguments.steps, arguments.python.absolute(), arguments.batch)
        notify("Training with drive-leo")
        own = ours(folder, base, clip, arguments.steps)
    gap = max(abs(a - b) / b for a, b in zip(own["losses"], theirs["losses"], strict=True))
    results = {"speedup": theirs["seconds"] / own["seconds"], "agree": gap < 1e-4, "loss_gap": gap}
    show(results | {"threads": torch.get_num_threads(), "ours": own, "ms-swift": theirs}, arguments.json)
    if not results["agree"]:
        sys.exit("error: the two sides' losses disagree.")


if __name__ == "__main__":
    main()
