"""The dashboard with the other kinds of model."""

import re

import pytest

from drive_leo.apps.dashboard.replay.actions import See
from drive_leo.inference.interface import Decoding, Query
from tests.apps.dashboard.footage import asked
from tests.apps.server.conftest import engine, start  # noqa: F401 (fixtures)


def make_rose(folder):
    from tests import tiny

    base, rose = tiny.make_internvl(folder / "base"), {"every": 1, "blocks": 4, "width": 16}
    return tiny.write_yaml(folder / "rose.yaml", architecture="rose", base=base, encoders=["base"], rose=rose)


def make_hf(folder):
    from tests.inference.test_hf import make_llava

    return f"hf:{make_llava(folder)}"


@pytest.mark.parametrize("make", [make_rose, make_hf])
def test_any_model_answers_and_shows_its_frames(open_workspace, tmp_path, make):
    workspace = open_workspace(make(tmp_path), settings={"max_new_tokens": 4})
    model, frames = workspace.assistant.model.value, workspace.index[0].frames
    query = Query("And why?", (("Is it red?", "Yes."),))
    turn = asked(workspace, query.question, history=query.history)
    assert turn["answer"] == model.answer(model.encode(frames), [query])[0].text
    panel = See(subject={"scene": "junction"}).run(workspace)["sees"]
    assert panel.count("<figure>") == 2 and f"<b>{model.view(frames).tokens}</b>" in panel


def test_a_qwen_frame_is_shown_whole_with_its_size_and_tokens(open_workspace, tmp_path):
    from tests import tiny

    base = tiny.make_qwen(tmp_path / "base", "qwen3_vl")
    workspace = open_workspace(tiny.write_yaml(tmp_path / "qwen.yaml", base=base, encoders=["base"]))
    panel = See(subject={"scene": "junction"}).run(workspace)["sees"]
    shown = re.findall(r"(\d+)×(\d+) · (\d+) tokens", panel)
    assert len(shown) == panel.count('class="leo-tile"') == 2 and " tile" not in panel
    # The frames are 128×72, and this base's tokens cover 8 pixels a side.
    assert set(shown) == {("128", "72", str(16 * 9))}


def test_an_endpoint_gets_the_frames_and_the_chat(open_workspace, predictor, start):  # noqa: F811
    start(predictor)
    workspace = open_workspace("openai:tiny", settings={"max_new_tokens": 4, "system_prompt": "Be brief."})
    query = Query("And why?", (("Is it red?", "Yes."),))
    scene = predictor.encode(workspace.index[0].frames, settings={"system_prompt": "Be brief."})
    (expected,) = predictor.answer(scene, [query], Decoding(4))
    assert asked(workspace, query.question, history=query.history)["answer"] == expected.text
    assert "2 frames · only the endpoint knows the tokens" in See(subject={}).run(workspace)["sees"]
