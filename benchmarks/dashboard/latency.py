"""How much sooner the dashboard gives a second question's first token than the first question's."""

import argparse
import json
import os
import platform
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.progress import track
from drive_leo.scenes import Frame, Scene

# The rest of the dashboard needs PyAV, and benchmarks must import without it.
if TYPE_CHECKING:
    from drive_leo.apps.dashboard.workspace import Workspace

TARGET = 10
FIRST = "What is the current action and its justification?"
SECOND = "Are there any pedestrians on the road?"


def answered(workspace: "Workspace", scene: Scene, query: Query) -> dict[str, Any]:
    return {key: value for news in workspace.assistant.reply(scene, query) for key, value in news.items()}


def measure_scene(workspace: "Workspace", position: int) -> dict[str, Any]:
    """The second question is a follow-up of the first."""
    scene = workspace.index[position]
    first = answered(workspace, scene, Query(FIRST))
    follow_up = Query(SECOND, ((FIRST, first["answer"]),))
    second = answered(workspace, scene, follow_up)
    model = workspace.assistant.model.value
    assert model and first["encode_time"] is not None and second["encode_time"] is None
    return {
        "scene": scene.id,
        "scene_tokens": model.view(scene).tokens,
        "encode_seconds": first["encode_time"],
        "first_seconds": first["first_token_time"],
        "second_seconds": second["first_token_time"],
        "same_answer": model.answer(model.encode(scene), [follow_up])[0].text == second["answer"],
    }


def measure(
    model: str, scenes: Path | None, repeats: int, device: str, max_new_tokens: int
) -> dict[str, Any]:
    from drive_leo.apps.dashboard.workspace import Workspace

    settings = {"max_new_tokens": max_new_tokens}
    with tempfile.TemporaryDirectory() as scratch:
        unused = Path(scratch, "labels.jsonl")
        workspace = Workspace(scenes, model, device=device, settings=settings, judge="none", save_to=unused)
        with closing(workspace):
            # The first call of all pays for starting the libraries, which would flatter the ratio.
            # The engine finds frames by their content, so this picture is in no scene.
            Image.effect_noise((640, 360), 40).save(noise := Path(scratch, "noise.png"))
            answered(workspace, Scene("noise", (Frame(str(noise)),)), Query(FIRST))
            workspace.reading.settled.wait()
            positions = range(min(repeats, len(workspace.index)))
            runs = [measure_scene(workspace, position) for position in track(positions, "Asking", "scene")]
    first, second = (
        statistics.median(run[key] for run in runs) for key in ("first_seconds", "second_seconds")
    )

    import torch

    return {
        "model": model,
        "first_seconds": first,
        "second_seconds": second,
        "ratio": first / second,
        "target": TARGET,
        "same_answers": all(run["same_answer"] for run in runs),
        "max_new_tokens": max_new_tokens,
        "machine": {"kind": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()},
        "device": device,
        "scenes": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="leo-small")
    parser.add_argument("--scenes", type=Path, help="a scene file (default: the sample)")
    parser.add_argument("--repeats", type=int, default=3, help="how many scenes the medians are taken over")
    parser.add_argument("--max-new-tokens", type=int, default=12)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be 1 or more")
    try:
        result = measure(given.model, given.scenes, given.repeats, given.device, given.max_new_tokens)
    except DriveLeoError as error:
        raise SystemExit(f"error: {error}") from None
    if given.json:
        print(json.dumps(result, indent=2))
    else:
        print(
            f"{given.model}, median of {len(result['scenes'])} scenes: the first answer began after "
            f"{result['first_seconds']:.3f} s, the second after {result['second_seconds']:.3f} s; "
            f"{result['ratio']:.1f}× sooner (target {TARGET}×)."
        )
    if not result["same_answers"]:
        raise SystemExit("error: the streamed answer differs from that of `answer`.")


if __name__ == "__main__":
    main()
