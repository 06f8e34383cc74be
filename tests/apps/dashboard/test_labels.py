import shutil
import uuid
from dataclasses import replace

import pytest

from drive_leo.apps.dashboard.page.status import Status
from drive_leo.apps.dashboard.saving.actions import Save
from drive_leo.apps.dashboard.saving.labels import Decision, Labels
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Question, Scene, read_scenes, write_scenes
from tests.apps.dashboard.footage import change, save, saved

LIGHT, VAN = "Is the light red?", "Is there a van ahead?"


def put(labels, scene, question, answer):
    held = labels.reviewed.get((scene.id, question.id))
    with labels.editing() as edit:
        edit(
            scene,
            question,
            Decision(answer=answer, seen=held and held.answers[0], token=uuid.uuid4().hex),
            None,
        )
    return (
        {q.id: q for kept in read_scenes(labels.path) for q in kept.questions} if labels.path.exists() else {}
    )


def test_saving_again_replaces_and_leaves_the_source_alone(workspace, scene_file):
    before = scene_file.read_bytes()
    save(workspace, "junction", LIGHT, "No.", "model", question_id="light")
    save(workspace, "junction", LIGHT, " It is amber.\n", question_id="light", seen="No.")
    assert workspace.labels.reviewed["junction", "light"].replaces == ("Yes, it is red.", "Yes.", "No.")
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
    assert put(labels, scene, first, "No.")["first"] == replace(
        Question("first", "Stop?", ("No.",)), source="user", replaces=("Yes.",)
    )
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
        tmp_path / "s.reviewed.jsonl",
        [Scene("s", (), (own[0], replace(own[1], answers=("2",), source="user"), by_hand))],
    )
    labels = Labels(tmp_path / "s.reviewed.jsonl", ())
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
    good = change("motorway", VAN, "No.", question_id="van")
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


def test_an_answer_that_was_not_seen_is_not_replaced(workspace):
    before = Status().run(workspace)["time"]
    save(workspace, "motorway", VAN, "A van.", by="first")
    theirs = {"answer": "A van.", "source": "user", "reviewer": "first"}
    assert Status(since=before).run(workspace)["labels"] == [(("motorway", "van"), theirs)]
    for seen in (None, "An earlier one."):
        result = save(workspace, "motorway", VAN, "A bus.", by="second", seen=seen)
        assert (result["conflict"], result["label"]) == (True, theirs)
    assert (
        save(workspace, "motorway", VAN, "A bus.", by="second", seen="A van.")["label"]["reviewer"]
        == "second"
    )
    assert saved(workspace.labels.path) == {"motorway/van": ("A bus.", "user")}


@pytest.mark.parametrize("second", ["A bus.", "A van."])
def test_an_undo_undoes_only_ones_own_even_in_the_same_words(workspace, second):
    def held():
        return [(*q.answers, q.reviewer) for q in Labels(workspace.labels.path, ()).reviewed.values()]

    save(workspace, "motorway", VAN, "A van.", by="first", token="1")
    save(workspace, "motorway", VAN, second, by="second", token="2", seen="A van.")
    assert save(workspace, "motorway", VAN, None, by="first", seen="A van.", undoes="1")["conflict"]
    assert held() == [(second, "second")]
    save(workspace, "motorway", VAN, "A van.", by="second", seen=second, undoes="2")
    assert held() == [("A van.", "first")]
    before = Status().run(workspace)["time"]
    save(workspace, "motorway", VAN, None, by="first", seen="A van.", undoes="1")
    assert held() == [] and Status(since=before).run(workspace)["labels"] == [(("motorway", "van"), None)]


def test_saves_may_come_twice_and_be_undone_after_a_restart(workspace, open_workspace, predictor):
    batch = Save(changes=[change("motorway", VAN, "1", token="1"), change("motorway", VAN, "2", seen="1")])
    for _ in range(2):
        assert not any("conflict" in result for result in batch.by("first").run(workspace)["results"])
    restarted, undo = open_workspace(predictor), {"seen": "2", "undoes": batch.changes[1].token}
    assert save(restarted, "motorway", VAN, "1", by="second", **undo)["conflict"]
    for _ in range(2):
        assert "conflict" not in save(restarted, "motorway", VAN, "1", by="first", **undo)
    assert saved(workspace.labels.path) == {"motorway/van": ("1", "user")}


@pytest.mark.parametrize("name", ["train.jsonl", "other.reviewed.jsonl"])
def test_a_file_that_no_review_wrote_is_never_changed(open_workspace, predictor, scene_file, tmp_path, name):
    running = open_workspace(predictor, save_to=tmp_path / name)
    foreign = shutil.copy(scene_file, tmp_path / name)
    for attempt in (
        lambda: open_workspace(predictor, save_to=foreign),
        lambda: save(running, "motorway", VAN, "1"),
    ):
        with pytest.raises(DriveLeoError, match="no review saved"):
            attempt()
    assert foreign.read_bytes() == scene_file.read_bytes()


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
