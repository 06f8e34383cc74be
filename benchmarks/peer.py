"""Training against ms-swift, on one small random InternVL that both sides load from disk.

Each side runs its own command on the same clips in the same steps, and their losses must agree.
ms-swift needs an environment of its own, with torchvision and timm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from benchmarks.measuring import show
from benchmarks.workloads import NARROW_INTERNVL, make_clip, small_tokenizer
from drive_leo.files import read_json, write_json
from drive_leo.progress import notify
from drive_leo.scenes import Scene, write_scenes

TILES_A_FRAME = 5
"""With their thumbnails, two such frames give one encoder the paper's 3,072 visual tokens."""
RATE = 1e-4

# ms-swift's own template, except that it leaves the line break after an answer's end token unlabelled.
TEMPLATE = """
from swift.template import register_template
from swift.template.templates.internvl import InternvlhfTemplate
from swift.template.templates.utils import ChatmlTemplateMeta

register_template(
    ChatmlTemplateMeta("same", template_cls=InternvlhfTemplate, suffix=["<|im_end|>"], default_system=None)
)
"""


def save_internvl(folder: Path) -> None:
    torch.manual_seed(0)
    shapes = NARROW_INTERNVL | {"text_config": NARROW_INTERNVL["text_config"] | {"initializer_range": 0.1}}
    hf.InternVLForConditionalGeneration(hf.InternVLConfig(**shapes)).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    marks = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    named = {"extra_special_tokens": {f"{name}_token": mark for name, mark in marks.items()}}
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | named)
    pixels = {
        "size": {"height": 448, "width": 448},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    write_json(
        folder / "processor_config.json",
        {
            "processor_class": "InternVLProcessor",
            "image_processor": {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": TILES_A_FRAME}
            | pixels,
            "video_processor": {"video_processor_type": "InternVLVideoProcessor"} | pixels,
        },
    )


def _run(command: list[Any], log: Path) -> float:
    """The command's peak memory in MiB."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{log.read_text()[-3000:]}\nerror: {log.stem} failed.")
    return usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def ours(folder: Path, clip: Scene, steps: int) -> dict[str, Any]:
    write_scenes(folder / "scenes.jsonl", [replace(clip, id=str(step)) for step in range(steps)])
    settings = {
        "model.base": folder / "model",
        "model.max_tiles": 2 * TILES_A_FRAME,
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
    memory = _run(
        [sys.executable, "-m", "drive_leo.apps.cli", "train", "lingoqa-8b-fast", *words], folder / "ours.log"
    )
    return _outcome(folder / "ours" / "trainer_state.json", memory)


def peer(folder: Path, clip: Scene, steps: int, python: Path, batch: int) -> dict[str, Any]:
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
    (folder / "template.py").write_text(TEMPLATE)
    flags = {
        "model": folder / "model",
        "model_type": "internvl",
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
    memory = _run([python, "-m", "swift.cli.sft", *words], folder / "peer.log")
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
    parser.add_argument("--steps", type=int, default=2, help="each is one clip of 15 questions")
    parser.add_argument(
        "--batch", type=int, default=1, choices=(1, 3, 5, 15), help="ms-swift's questions at once"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        folder = Path(name)
        save_internvl(folder / "model")
        clip = make_clip(folder, (448 * TILES_A_FRAME, 448), 15, 12)
        notify("Training with ms-swift")
        theirs = peer(folder, clip, arguments.steps, arguments.python.absolute(), arguments.batch)
        notify("Training with drive-leo")
        own = ours(folder, clip, arguments.steps)
    gap = max(abs(a - b) / b for a, b in zip(own["losses"], theirs["losses"], strict=True))
    results = {"speedup": theirs["seconds"] / own["seconds"], "agree": gap < 1e-4, "loss_gap": gap}
    show(results | {"threads": torch.get_num_threads(), "ours": own, "ms-swift": theirs}, arguments.json)
    if not results["agree"]:
        sys.exit("error: the two sides' losses disagree.")


if __name__ == "__main__":
    main()
