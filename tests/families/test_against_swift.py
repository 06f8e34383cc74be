"""A Qwen's ids and labels are those that ms-swift 4.6's templates made of the same samples, in training.

Its samples had `<image>` or `<video>` before the first question, the state's line in that question, the
reasoning in a think block, `"loss": false`, `<bbox>` with `objects`, and a video of four frames.
"""

import json
from dataclasses import replace

import pytest
from PIL import Image

from drive_leo.checkpoints.loading import load_processor
from drive_leo.checkpoints.sources import read_config
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.scenes import Frame, Scene
from drive_leo.spec import VISUAL_TOKEN
from tests import bases, places

RECORDED = json.loads((places.FIXTURES / "families/ms-swift-4.6.json").read_text())
"""A run of one id is `[id, count]`."""
TURNS = {
    "state": [("What next?", "Slow down.", None)],
    "reasoning": [("What next?", "Stop.", "The light is red.")],
    "history": [("Is it green?", "Yes.", None), ("Look again.", "No.", None)],
    "boxes": [
        ("What is in <box>[12, 20, 60, 48]</box>?", "A van, beside <box>[100, 50, 400, 300]</box>.", None)
    ],
    "video": [("What next?", "Stop.", None)],
}


@pytest.mark.parametrize("name", RECORDED)
def test_ids_and_labels(model_on, tmp_path, name):
    processor = load_processor(model_on(name), {"video": True, "frames": 4})
    config, tokenizer = read_config(processor.spec.base), processor.chat.tokenizer
    Image.new("RGB", (448, 336)).save(tmp_path / "a.png")
    for case, theirs in RECORDED[name].items():
        frames = tuple(Frame(str(tmp_path / "a.png"), n / 2) for n in range(4 if case == "video" else 1))
        scene = Scene("a", frames)
        if case == "state":
            scene = replace(scene, state={"speed_mps": 8.1, "command": "turn left"}, system="Drive well.")
        plan = processor.plan(scene)
        turns = [
            replace(processor.turn(plan.anchor, question, answer, n - 1, reasoning), scored=answer != "Yes.")
            for n, (question, answer, reasoning) in enumerate(TURNS[case])
        ]
        row = row_of([Tree(processor.root(plan), turns)])
        pad = config.video_token_id if case == "video" else config.image_token_id
        ids = [
            id_ for run in theirs["ids"] for id_ in ([run[0]] * run[1] if isinstance(run, list) else [run])
        ]

        # It also learns the line break after the end of the turn, and the empty thought that we only give.
        assert row.ids.masked_fill(row.ids == VISUAL_TOKEN, pad).tolist() + tokenizer.encode("\n") == ids, (
            case
        )
        given = tokenizer.encode(bases.EMPTY_THOUGHT) * ("3.5" in name and case != "reasoning")
        assert [ids[place] for place in theirs["labelled"][: len(given)]] == given, case
        assert row.labelled.tolist() == theirs["labelled"][len(given) : -1], case
