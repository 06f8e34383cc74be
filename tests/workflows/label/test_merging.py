"""A person's answer outlasts every run of `label`, and a teacher's lasts while all that decided it does."""

import os
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Question, Scene, read_scenes, write_scenes
from drive_leo.workflows.label import label
from tests.mock_endpoint import completion, mock_endpoint
from tests.places import FIXTURES

CAR, WHY = "Is there a car?", "Why?"


class Project:
    """Three scenes, of which a person has answered the first, and a teacher that says `reply`."""

    def __init__(self, folder):
        self.scenes, self.out = folder / "scenes.jsonl", folder / "labelled.jsonl"
        self.review, self.reply = folder / "labelled.reviewed.jsonl", "Yes."
        scenes = []
        for shade, name in enumerate("abc"):
            Image.new("RGB", (8, 8), shade).save(folder / f"{name}.bmp")
            question = Question("q", CAR, ("Yes",) * (name == "a"))
            scenes.append(Scene(name, (Frame(str(folder / f"{name}.bmp")),), (question,)))
        write_scenes(self.scenes, scenes)

    def label(self, **options):
        return label(self.scenes, "openai:teacher", self.out, **options)

    def questions(self):
        return {(scene.id, q.id): q for scene in read_scenes(self.out) for q in scene.questions}

    def said(self):
        return {scene + name.removeprefix("q"): q.answers[0] for (scene, name), q in self.questions().items()}

    def edit(self, path, name, **changes):
        def edited(scene):
            return replace(scene, questions=(replace(scene.questions[0], **changes), *scene.questions[1:]))

        write_scenes(path, [edited(scene) if scene.id == name else scene for scene in read_scenes(path)])

    def save_review(self, name, answer, path=None, **keys):
        path = path or self.review
        saved = {scene.id: scene for scene in read_scenes(path)} if path.exists() else {}
        scene = next(scene for scene in read_scenes(self.scenes) if scene.id == name)
        question = Question(**{"id": "q", "question": CAR, "answers": (answer,), "source": "user"} | keys)
        write_scenes(path, (saved | {name: replace(scene, questions=(question,))}).values())


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    with mock_endpoint(monkeypatch, lambda _: project.reply) as project.requests:
        project.label()
        yield project


@pytest.mark.parametrize("oldest", ["scenes", "out", "review"])
def test_each_files_latest_change_wins_whatever_the_files_times(project, oldest):
    def run():
        os.utime(getattr(project, oldest), (0, 0))
        project.label()
        return project.said()

    project.save_review("b", "Reviewed")
    project.edit(project.scenes, "a", answers=("No",))
    assert run() == {"a": "No", "b": "Reviewed", "c": "Yes."}
    project.edit(project.out, "b", answers=("Typed",))
    project.edit(project.out, "a", answers=("Typed too",))
    project.save_review("c", "Another")
    for _ in range(2):
        assert run() == {"a": "Typed too", "b": "Typed", "c": "Another"}
    project.save_review("c", "Changed my mind")
    project.save_review("b", "Seen and replaced", replaces=("Typed",), reviewer="one")
    assert run() == {"a": "Typed too", "b": "Seen and replaced", "c": "Changed my mind"}
    assert project.questions()["b", "q"].reviewer == "one"
    project.review.unlink()
    assert project.label().written == 3


def test_what_is_typed_over_a_label_becomes_a_persons_without_the_teachers_reasoning(project):
    project.reply = completion("Yes.", reasoning_content="A bonnet shows.")
    project.label()
    assert project.label(settings={"system_prompt": "Think."}).new == 2
    assert project.questions()["b", "q"].reasoning == "A bonnet shows."
    project.edit(project.out, "b", answers=("No.",))
    project.reply = "Perhaps."
    project.label()
    assert project.questions()["b", "q"] == Question("q", CAR, ("No.",), source="user")
    assert project.said()["c"] == "Perhaps."


@pytest.mark.parametrize("sides", [("scenes", "out"), ("scenes", "review"), ("out", "review")])
@pytest.mark.parametrize("apart", [False, True])
def test_two_peoples_answers_that_conflict_stop_it_and_change_nothing(project, sides, apart):
    def answer(side, text):
        if side == "review":
            return project.save_review("b", text, replaces=("Yes.",))
        project.edit(getattr(project, side), "b", answers=(text,))

    # The output shows whoever edits it what the others have said, so it is edited first.
    first, second = sorted(sides, key="out".__ne__)
    answer(first, "One")
    if apart:
        project.label()
    answer(second, "Two")
    before = {path: path.read_bytes() for path in project.out.parent.glob("*.json*")}
    with pytest.raises(DriveLeoError, match=r"conflict for 1 question.*scene 'b'") as raised:
        project.label()
    assert "'One' in" in str(raised.value) and "'Two' in" in str(raised.value)
    assert {path: path.read_bytes() for path in before} == before
    answer(second, "one.")
    project.label()
    assert project.said()["b"].lower().rstrip(".") == "one"


def test_a_review_corrects_the_scenes_but_accepting_a_prediction_replaces_no_reference(project):
    project.save_review("a", "Yes, it is red.", source="model", replaces=("Yes",))
    project.label()
    assert project.said()["a"] == "Yes"
    project.save_review("a", "No")
    project.label()
    assert project.said()["a"] == "No"


def test_what_leaves_the_scenes_loses_its_labels_and_keeps_its_peoples_answers(project):
    project.label(questions=WHY)
    why = next(name for _, name in project.questions() if name != "q").removeprefix("q")
    first, second, third = read_scenes(project.scenes)
    follow_up = Question("qf", "And then?", ("Stop.",), parent="q")
    write_scenes(project.scenes, [first, second, replace(third, questions=(*third.questions, follow_up))])
    project.label()
    write_scenes(project.scenes, [replace(second, questions=())])
    for _ in range(2):
        project.label()
        assert project.said() == {f"b{why}": "Yes.", "a": "Yes", "c": "Yes.", "cf": "Stop."}
        assert not project.questions()["c", "q"].learn


def test_an_answer_to_an_earlier_wording_is_kept_apart(project):
    project.edit(project.out, "b", answers=("No",))
    for name in "abc":
        project.edit(project.scenes, name, question="Is there a bus?")
    project.reply = "A bus."
    for _ in range(2):
        project.label()
        held = [(scene, q.question, *q.answers) for (scene, _), q in project.questions().items()]
        assert held == [
            ("a", "Is there a bus?", "Yes"),
            ("b", "Is there a bus?", "A bus."),
            ("b", CAR, "No"),
            ("c", "Is there a bus?", "A bus."),
        ]


def test_frames_are_known_by_their_content(project, tmp_path):
    def move_frames(folder):
        folder.mkdir()
        scenes = read_scenes(project.scenes)
        paths = (shutil.move(scene.frames[0].path, folder) for scene in scenes)
        write_scenes(
            project.scenes, [replace(s, frames=(Frame(p),)) for s, p in zip(scenes, paths, strict=True)]
        )

    project.save_review("b", "Mine")
    project.label()
    move_frames(tmp_path / "moved")
    assert project.label().new == 0
    Image.new("RGB", (8, 8), "red").save(tmp_path / "moved/c.bmp")
    assert project.label().new == 1
    move_frames(tmp_path / "again")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "again/b.bmp")
    with pytest.raises(DriveLeoError, match="other frames for the scene 'b'"):
        project.label()


def test_other_weights_behind_the_teachers_name_answer_all_again(project, capsys):
    assert project.label().new == 0
    project.reply = "No."
    assert project.label(questions=WHY).new == 5
    assert set(project.said().values()) == {"Yes", "No."}
    assert "2 unreviewed labels, since openai:teacher now answers otherwise" in capsys.readouterr().err


def test_a_follow_up_is_asked_again_once_its_parent_is_corrected(project):
    first, *others = read_scenes(project.scenes)
    follow_up = Question("f", WHY, parent="q")
    write_scenes(project.scenes, [replace(first, questions=(*first.questions, follow_up)), *others])
    project.label()
    project.save_review("a", "No")
    assert project.label().new == 1
    assert project.requests[-1]["messages"][-2]["content"] == "No"


def test_a_searchs_marks_are_taken_in_even_for_moments_that_are_not_listed(project, tmp_path):
    project.save_review("c", "No", tmp_path / "events.reviewed.jsonl", replaces=())
    write_scenes(tmp_path / "shortlist.jsonl", read_scenes(project.scenes)[:2])
    project.out = tmp_path / "from-search.jsonl"
    label(tmp_path, "openai:teacher", project.out)
    assert project.said() == {"a": "Yes", "b": "Yes.", "c": "No"}


def test_another_files_labels_are_not_replaced_unasked(project, tmp_path):
    write_scenes(other := tmp_path / "other.jsonl", [replace(read_scenes(project.scenes)[1], id="z")])
    with pytest.raises(DriveLeoError, match=r"holds the labels of scenes\.jsonl.*--overwrite"):
        label(other, "openai:teacher", project.out)
    label(other, "openai:teacher", project.out, overwrite=True)
    assert project.said() == {"z": "Yes."}


@pytest.mark.parametrize(
    ("stored", "without", "asked_again"),
    [("unrecorded", "", 1), ("unrecorded", "*.teacher", 0), ("v1", "", 1)],
)
def test_stored_labels_go_on_as_far_as_they_are_vouched_for(project, tmp_path, stored, without, asked_again):
    ignored = shutil.ignore_patterns(without)
    folder = shutil.copytree(FIXTURES / "labels" / stored, tmp_path / "stored", ignore=ignored)
    project.scenes, project.out = folder / "scenes.jsonl", folder / "labelled.jsonl"
    project.out.write_text(project.out.read_text().replace('["Yes."]', '["Typed"]', 1))
    assert project.label().new == 0
    assert project.label(settings={"system_prompt": "Be brief."}).new == asked_again
    assert project.said() == {"a": "Yes", "b": "Typed", "c": "Yes."}
