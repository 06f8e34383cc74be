"""Every command that writes, with small inputs in two editions. Each writes into `out`."""

import tarfile
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from drive_leo.scenes import Frame, Question, Scene, write_scenes
from tests.data_prep.makers import (
    lingoqa_row,
    write_image,
    write_json,
    write_nuscenes,
    write_rows,
    write_video,
)
from tests.tiny import write_yaml

CAR = "Is there a car?"


@dataclass(frozen=True)
class Writer:
    """`{}` in `words` is the folder of inputs. `adds` means that other inputs join what is there."""

    words: str
    has_inputs: bool = True
    adds: bool = False


_SETTINGS = {"device": "cpu", "max_steps": 1, "batch_size": 2, "model.frames": 1, "model.max_tiles": 1}
_TRAINING = " ".join(f"{key}={value}" for key, value in _SETTINGS.items())
WRITERS = {
    "prepare table": Writer("{}/table.csv --out out"),
    "prepare video": Writer("{}/drive.mp4 --out out --frames 2"),
    "prepare lingoqa": Writer("{}/lingoqa --out out"),
    "prepare drivelm": Writer("{}/drivelm.json --out out"),
    "prepare llava": Writer("{}/llava.json --out out"),
    "prepare nuscenes": Writer("{}/nuscenes --out out --frames 1"),
    "prepare motion": Writer("{}/scenes.jsonl --out out --frames 2"),
    "prepare sample": Writer("--out out", has_inputs=False),
    "download": Writer("nuscenes-mini --accept-terms --mirror MIRROR --out out", has_inputs=False),
    "split": Writer("{}/scenes.jsonl --out out --val 0.3"),
    "export": Writer("{}/scenes.jsonl --format llava --out out"),
    "inspect": Writer("{}/scenes.jsonl --model none --sheet out/sheet.jpg"),
    "search": Writer("{}/drive.mp4 -q car --index-model INDEX --threshold 0 --cut --out out", adds=True),
    "label": Writer("{}/open.jsonl --model MODEL --out out/labelled.jsonl", adds=True),
    "train": Writer(f"lingoqa-small model=MODEL data={{}}/scenes.jsonl {_TRAINING} output=out"),
    "sweep": Writer("{}/sweep.yaml data={}/scenes.jsonl output=out"),
    "merge": Writer("{}/run --out out"),
    "predict": Writer("{}/scenes.jsonl --model MODEL --out out/run.csv --table out/labels.csv"),
    "evaluate": Writer("{}/scenes.jsonl --model MODEL --metrics match --out out"),
    "score": Writer("{}/answers.csv --metrics match --out out/result.json"),
    "report": Writer("{}/answers.csv --metrics match --out out/report.html"),
    "submission": Writer("{}/answers.csv --references {}/scenes.jsonl --out out/submission.json"),
}
NOT_WRITERS = {"ask", "compare", "serve"}
ADD_ONLY = {"dashboard", "demo"}
"""One adds people's answers to a file, and the other names each output for all that decides it."""


def _pictures(folder, number, edition):
    """Three bitmaps that slide past, of one size in both editions."""
    ground = np.random.default_rng([number, edition]).integers(0, 256, (9, 24, 3), np.uint8)
    wide = Image.fromarray(ground).resize((96, 36), Image.Resampling.BICUBIC)
    for second in range(3):
        wide.crop((4 * second, 0, 4 * second + 64, 36)).save(folder / f"{number}-{second}.bmp")
    return tuple(Frame(str(folder / f"{number}-{second}.bmp"), float(second)) for second in range(3))


def write_inputs(folder, edition, model):
    """The second edition has other pictures and answers under the same names, and no `val` rows."""
    folder.mkdir()
    answer, last = ("Yes", "No")[edition], ("val", "train")[edition]
    scenes = [
        Scene(f"s{n}", _pictures(folder, n, edition), (Question(f"q{n}", CAR, (answer,)),), f"drive{n}")
        for n in range(3)
    ]
    write_scenes(folder / "scenes.jsonl", scenes)
    write_scenes(folder / "open.jsonl", [replace(s, questions=(Question("q", CAR),)) for s in scenes])
    write_video(folder / "drive.mp4", 30, numbers=range(100 * edition, 100 * edition + 30), noisy=True)
    rows = [f"drive.mp4,{CAR},{answer},train", f"0-0.bmp,{CAR},{answer},{last}"]
    (folder / "table.csv").write_text("\n".join(["file,question,answer,split", *rows]))
    rows = [f"q{n},s{n},{CAR},Yes,{answer}" for n in range(3)]
    (folder / "answers.csv").write_text(
        "\n".join(["question_id,segment_id,question,reference,answer", *rows])
    )
    for name, split in list({"action/train": "train", "evaluation/val": "val"}.items())[: 2 - edition]:
        row = lingoqa_row(split, answer=answer, split=split)
        for image in row["images"]:
            write_image(write_rows(folder / f"lingoqa/{name}.parquet", [row]).parent / image, edition)
    boxes = write_nuscenes(folder / "nuscenes") / "v1.0-mini/sample_annotation.json"
    boxes.write_text("[]" if edition else boxes.read_text())
    frame = {"QA": {"perception": [{"Q": CAR, "A": answer}]}, "image_paths": {"CAM_FRONT": "0-0.bmp"}}
    write_json(folder / "drivelm.json", {"drive": {"key_frames": {"first": frame}}})
    turns = [{"from": "human", "value": f"<image>\n{CAR}"}, {"from": "gpt", "value": answer}]
    write_json(folder / "llava.json", [{"id": "a", "image": "0-0.bmp", "conversations": turns}])
    with tarfile.open(folder.with_name("v1.0-mini.tgz"), "w:gz") as archive:
        archive.add(folder / "drivelm.json", "v1.0-mini/scene.json")
        archive.add(folder / "0-0.bmp", "samples/0.bmp")
    write_yaml(
        folder / "sweep.yaml",
        settings=_SETTINGS | {"model": model},
        held_out=0.3,
        grid={"learning_rate": [1e-3]},
        metric="match",
    )
    return _SETTINGS | {"model": model, "data": folder / "scenes.jsonl", "output": folder / "run"}
