import shutil
from dataclasses import replace

import pytest

from drive_leo.apps.dashboard.actions import Save
from drive_leo.apps.dashboard.review.labels import Labels
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Question, Scene, read_scenes, write_scenes
from tests.apps.dashboard.footage import save, saved

LIGHT, VAN = "Is the light red?", "Is there a van ahead?"


def put(labels, scene, question, answer):
    with labels.editing() as edit:
        edit(scene, question, answer, "user")
    return (
        {q.id: q for kept in read_scenes(labels.path) for q in kept.questions} if labels.path.exists() else {}
    )


def test_saving_again_replaces_and_leaves_the_source_alone(workspace, scene_file):
    before = scene_file.read_bytes()
    assert save(workspace, "junction", LIGHT, "No.", "model", question_id="light")["before"] is None
    again = save(workspace, "junction", LIGHT, " It is amber.\n", question_id="light")
    assert again["before"] == {"answer": "No.", "source": "model"}
    assert saved(workspace.labels.path) == {"junction/light": ("It is amber.", "user")}
    assert read_scenes(workspace.labels.path)[0].frames == workspace.index[0].frames
    assert scene_file.read_bytes() == before


@pytest.mark.parametrize(
    "parent", [{}, {"source": "user"}, {"source": "model"}, {"source": "model", "teacher": "big"}]
)
def test_a_follow_up_brings_its_parent_unreviewed_and_takes_it_away_again(tmp_path, parent):
    first, why = Question("first", "Stop?", ("Yes.",), **parent), Question("why", "Why?", parent="first")
    scene, labels = Scene("a", (), (first, why)), Labels(tmp_path / "saved.jsonl", ())
    held = put(labels, scene, why, "A red light.")
    assert (replace(held["first"], context=False), held["why"].parent) == (first, "first")
    assert list(labels.reviewed) == list(Labels(labels.path, ()).reviewed) == [("a", "why")]
    assert put(labels, scene, first, "No.")["first"] == Question("first", "Stop?", ("No.",), source="user")
    assert put(labels, scene, first, None) == held
    assert put(labels, scene, why, None) == {}


def test_a_parent_with_no_answer_is_left_out_until_it_has_one(tmp_path):
    own = (Question("a", "A?", ("1",)), Question("b", "B?", parent="a"), Question("c", "C?", parent="b"))
    scene, labels = Scene("s", (), own), Labels(tmp_path / "saved.jsonl", ())
    assert [(q.id, q.parent) for q in put(labels, scene, own[2], "3").values()] == [("a", None), ("c", "a")]
    assert [q.parent for q in put(labels, scene, own[1], "2").values()] == [None, "a", "b"]


def test_a_file_of_the_first_release_keeps_its_answers_and_is_mended(tmp_path):
    own = (Question("a", "A?"), Question("b", "B?", parent="a"), Question("c", "C?"))
    by_hand = Question("mine", "Mine?", ("Yes.",), parent="b")
    write_scenes(
        tmp_path / "saved.jsonl",
        [Scene("s", (), (own[0], replace(own[1], answers=("2",), source="user"), by_hand))],
    )
    labels = Labels(tmp_path / "saved.jsonl", ())
    assert list(labels.reviewed) == [("s", "b")]
    held = put(labels, Scene("s", (), own), own[2], "3")
    assert list(held) == ["b", "mine", "c"] and held["mine"] == by_hand


def test_words_find_the_scenes_own_question_unless_they_fit_several(open_workspace, predictor, tmp_path):
    whys = (Question(f"why-{name}", "Why?", parent=name) for name in "ab")
    write_scenes(
        tmp_path / "s.jsonl", [Scene("s", (), (Question("a", "Is it wet?"), Question("b", "B?"), *whys))]
    )
    workspace = open_workspace(predictor, scenes=tmp_path / "s.jsonl")
    assert save(workspace, "s", " is it  WET", "Yes.")["key"] == ("s", "a")
    assert save(workspace, "s", "Is it dry?", "No.")["key"][1].startswith("added-")
    assert "2 of this scene’s questions" in save(workspace, "s", "Why?", "Rain.")["error"]


def test_what_the_page_did_not_show_is_refused_and_holds_nothing_up(workspace):
    good = {"subject": {"scene": "motorway"}, "question_id": "van", "question": VAN, "answer": "No."}
    faults = {
        "has no scene 'gone'": {"subject": {"scene": "gone"}},
        "No scene is open": {"subject": {}},
        "other frames": {"subject": {"scene": "surround", "stamp": "another"}},
        "no longer has this question": {"question": "Is there a bus ahead?"},
        "answer is empty": {"answer": " "},
        "over 20,000 characters": {"answer": "x" * 20_001},
    }
    *refused, _ = Save(changes=[*(good | fault for fault in faults.values()), good]).run(workspace)["results"]
    assert all(message in result["error"] for message, result in zip(faults, refused, strict=True))
    assert saved(workspace.labels.path) == {"motorway/van": ("No.", "user")}


def test_two_dashboards_share_a_file(workspace):
    other = Labels(workspace.labels.path, ())
    save(workspace, "junction", LIGHT, "1")
    put(other, workspace.index[1], workspace.index[1].questions[0], "2")
    save(workspace, "surround", VAN, "3")
    assert [answer for answer, _ in saved(workspace.labels.path).values()] == ["1", "2", "3"]


def test_saving_refuses_what_would_spoil_a_file(workspace, scene_file, tmp_path):
    source, question = shutil.copy(scene_file, tmp_path / "source.jsonl"), Question("two", "Two?")
    (tmp_path / "link.jsonl").symlink_to(source)
    with pytest.raises(DriveLeoError, match="never changed"):
        Labels(tmp_path / "link.jsonl", [source])
    save(workspace, "junction", "One?", "1")
    with pytest.raises(DriveLeoError, match="another scene with the id 'junction'"):
        put(workspace.labels, Scene("junction", (Frame("/other.jpg"),)), question, "2")
    with pytest.raises(DriveLeoError, match="cannot be written"):
        put(Labels(source / "below-a-file.jsonl", ()), workspace.index[0], question, "2")
    assert len(saved(workspace.labels.path)) == 1
