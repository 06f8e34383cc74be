import shutil

import numpy as np
import pytest

from drive_leo.boxes import find_boxes
from drive_leo.data_prep.lingoqa import prepare_lingoqa
from drive_leo.data_prep.sample import prepare_sample
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import read_image
from drive_leo.scenes import read_scenes


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return prepare_sample(tmp_path_factory.mktemp("sample"))


def pixels(frame):
    return np.asarray(read_image(frame.path), int)


def test_it_is_in_lingoqas_layout_and_is_reused(sample, tmp_path):
    folder, val = sample["val"].parent, read_scenes(sample["val"])
    assert read_scenes(prepare_lingoqa(folder, tmp_path)["val"]) == val
    assert [(len(scene.frames), len(scene.questions)) for scene in val] == [(5, 5)] * 6
    assert {len(question.answers) for scene in val for question in scene.questions} == {2}
    made = {path: path.stat().st_mtime_ns for path in folder.rglob("*.jpg")}
    prepare_sample(folder)
    assert made == {path: path.stat().st_mtime_ns for path in folder.rglob("*.jpg")}


def test_the_answers_agree_with_the_pixels(sample):
    def shows_green(frame):
        red, green, _ = pixels(frame)[:300].transpose(2, 0, 1)
        return ((green > 220) & (red < 110)).sum() > 20

    checked = set()
    for scene in read_scenes(sample["val"]) + read_scenes(sample["train"]):
        first, last = scene.frames[0], scene.frames[-1]
        for question in scene.questions:
            topic, answer = question.id.rpartition("-")[2], question.answers[0]
            if topic == "moving":
                road_moved = abs(pixels(first) - pixels(last))[470:550].mean() > 1
                assert answer.startswith("Yes") == road_moved, question
            elif topic == "daylight":
                assert ("night" in answer) == (pixels(last).mean() < 70), question
            elif topic == "signal":
                assert ("green" in answer) == shows_green(last), question
            elif topic == "change" and "green" in answer:
                assert answer.startswith("Yes") != shows_green(first), question
            else:
                continue
            checked.add((topic, answer))
    assert len(checked) == 9


def test_the_planning_scenes_agree_with_the_drives_and_the_pixels(sample):
    scenes = {scene.id: scene for scene in read_scenes(sample["planning"])}
    following = scenes["sunset-following"]
    plan, manoeuvre, where = following.questions
    assert following.state["speed_mps"] == 9 and plan.answers[0].endswith("(22.50, 0.00), (27.00, 0.00)]")
    assert "9 m/s" in manoeuvre.reasoning
    assert scenes["night-light-turns-green"].questions[1].answers == ("Go straight, moving off.",)
    left, top, right, bottom = map(int, find_boxes(where.answers[0])[0].corners)
    red, green, _ = pixels(following.frames[-1]).transpose(2, 0, 1)
    paint = (red > 2.5 * green) & (red > 100)
    assert paint[top:bottom, left:right].mean() > 0.25
    assert (
        paint[top:bottom, left:right].sum() > 0.98 * paint[top - 9 : bottom + 9, left - 9 : right + 9].sum()
    )


def test_an_earlier_releases_sample_is_replaced_unless_it_was_edited(sample, tmp_path):
    folder = shutil.copytree(
        sample["val"].parent, tmp_path / "old", ignore=shutil.ignore_patterns(".*", "plan*")
    )
    for path in folder.glob("*.jsonl"):
        path.write_text(path.read_text().replace('"version": 3', '"version": 1'))
    unedited = (folder / "val.jsonl").read_text()
    (folder / "val.jsonl").write_text(unedited.replace("Yes.", "No."))
    with pytest.raises(DriveLeoError, match="--overwrite"):
        prepare_sample(folder)
    (folder / "val.jsonl").write_text(unedited)
    assert prepare_sample(folder)["val"].read_text() == sample["val"].read_text()
