import html
from dataclasses import replace

import pytest

from drive_leo.apps.dashboard.page.status import Status
from drive_leo.apps.dashboard.replay import uploads
from drive_leo.apps.dashboard.replay.actions import ListScenes, Open, See
from drive_leo.apps.dashboard.replay.asking import Ask
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.scenes import MAX_TEXT_LENGTH, read_scenes, write_scenes
from tests.apps.dashboard.footage import MARKUP, asked, make_video, save, send_upload


@pytest.fixture
def uploaded(workspace, tmp_path):
    name = send_upload(workspace, make_video(tmp_path / "a.avi"))
    return lambda at: {"upload": name, "at": at}


def test_follow_ups_see_their_history_behind_one_encoding(workspace, watched, predictor):
    first = asked(workspace, "What is ahead?")
    queries = [Query("What is ahead?"), Query("And why?", (("What is ahead?", first["answer"]),))]
    second = asked(workspace, "And why?", history=queries[1].history)
    expected = predictor.answer(predictor.encode(workspace.index[0].frames), queries)
    assert [(t["answer"], t["cut_short"]) for t in (first, second)] == [
        (a.text, a.cut_short) for a in expected
    ]
    assert first["encode_time"] and second["encode_time"] is None
    assert watched.queries == queries


def test_a_follow_up_reads_neither_the_scene_nor_the_first_question_again(open_workspace, predictor):
    workspace, first, read = open_workspace(predictor), "What is ahead, and how far away? " * 9 + "Why?", []
    history = ((first, asked(workspace, first)["answer"]),)
    last_layer = predictor.model.language_model.model.norm
    with last_layer.register_forward_hook(lambda _, __, states: read.append(states.shape[1])):
        asked(workspace, "And why?", history=history)
    new = predictor.count_tokens(Query("And why?", history)) - predictor.count_tokens(first)
    assert 0 < max(read) <= new < predictor.count_tokens(first)


@pytest.mark.parametrize(("megabytes", "encoded_again"), [(100, False), (0, True)])
def test_the_engines_cache_is_bounded(open_workspace, tiny_model, megabytes, encoded_again):
    workspace = open_workspace(tiny_model, cache_megabytes=megabytes)
    *_, last = (asked(workspace, "What is ahead?", scene) for scene in ("junction", "motorway", "junction"))
    assert (last["encode_time"] is not None) == encoded_again


def test_closing_a_reply_ends_the_work(workspace, watched):
    reply = Ask(subject={"scene": "junction"}, question="One?").news(workspace)
    next(news for news in reply if "first_token_time" in news)
    assert workspace.busy
    reply.close()
    assert watched.tokens == 1 and not workspace.busy
    assert asked(workspace, "Two?")["stage"] == "done"


def test_an_overlong_question_is_refused_before_encoding(workspace, watched):
    for question, message in (
        (" ", "is empty"),
        ("x" * (MAX_TEXT_LENGTH + 1), "the limit is 20,000"),
        ("§" * 9000, "over the context of 8,192"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            asked(workspace, question)
    assert watched.encoded == []


def test_a_label_for_an_upload_is_at_the_playhead_and_outlives_it(
    workspace, watched, predictor, uploaded, monkeypatch
):
    turn = asked(workspace, "What is ahead?", subject=uploaded(5.0))
    assert watched.encoded[-1][-1].time == 5
    save(workspace, None, "Is it raining?", "No.", subject=uploaded(5.0))
    save(workspace, None, "What is ahead?", turn["answer"], "model", subject=uploaded(5.0))

    monkeypatch.setattr(uploads, "_KEPT_SECONDS", -1)
    Status().run(workspace)
    assert list(workspace.media.folder.iterdir()) == []
    assert "upload it again" in save(workspace, None, "Late?", "Yes.", subject=uploaded(5.0))["error"]
    (scene,) = read_scenes(workspace.labels.path)
    assert [question.source for question in scene.questions] == ["user", "model"]
    assert predictor.answer(predictor.encode(scene.frames), ["What is ahead?"])[0].text == turn["answer"]


def test_the_model_is_given_the_scenes_state_and_system_prompt(
    open_workspace, predictor, scene_file, tmp_path
):
    bare = read_scenes(scene_file)[0]
    scene = replace(bare, state={"speed_mps": 8.1}, system="You drive a lorry.")
    write_scenes(tmp_path / "state.jsonl", [scene])
    workspace = open_workspace(predictor, scenes=tmp_path / "state.jsonl")
    whole, without = (predictor.answer(predictor.encode(one), ["What now?"])[0].text for one in (scene, bare))
    assert asked(workspace, "What now?")["answer"] == whole != without
    assert f"<b>{predictor.view(scene).tokens}</b>" in See(subject={}).run(workspace)["sees"]


def test_scenes_can_be_browsed_when_the_model_fails(open_workspace):
    workspace = open_workspace("no-such-model.yaml")
    assert "no-such-model.yaml" in Status().run(workspace)["model_error"]
    assert "<video" in Open(subject={}).run(workspace)["player"]
    assert "motorway" in ListScenes().run(workspace)["list"]
    with pytest.raises(DriveLeoError, match=r"no model to ask.*no-such-model"):
        asked(workspace, "Anyone?")


def test_an_unreadable_frame_fails_only_its_own_question(workspace):
    with pytest.raises(DriveLeoError, match=r"private\.png is not a readable image"):
        asked(workspace, "What?", "unreadable")
    assert (
        "private.png is not a readable image" in See(subject={"scene": "unreadable"}).run(workspace)["sees"]
    )
    assert asked(workspace, "What?")["stage"] == "done"


def test_what_the_model_sees_is_its_own_view(workspace, predictor):
    view, panel = predictor.view(workspace.index[0].frames), See(subject={}).run(workspace)["sees"]
    assert f"<b>{view.tokens}</b> of 8,192 tokens" in panel
    assert panel.count('class="leo-tile"') == sum(len(chosen.boxes) for chosen in view.frames) > 2


def test_text_is_escaped(workspace):
    panel = Open(subject={}).run(workspace)["questions"]
    assert "<img" not in panel and MARKUP in html.unescape(panel)
