import json
import re
from dataclasses import replace

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import (
    Frame,
    KeyObject,
    Question,
    Reading,
    Recording,
    Scene,
    fingerprint,
    read_scenes,
    shown_digest,
    write_scenes,
)
from tests.data_prep.makers import FIXTURES

STORED = (FIXTURES / "scenes-v1.jsonl").read_text()
STORED_2 = (FIXTURES / "scenes-v2.jsonl").read_text()
STORED_3 = (FIXTURES / "scenes-v3.jsonl").read_text()


def read(tmp_path, text):
    (tmp_path / "s.jsonl").write_bytes(text.encode())
    return read_scenes(tmp_path / "s.jsonl")


def line(**changes):
    return json.dumps({"id": "s", "frames": [], "questions": []} | changes)


def test_version_1_is_read(tmp_path):
    first, surround, blind = read(tmp_path, STORED)
    assert first == Scene(
        "007",
        (Frame(str(tmp_path / "images/0.jpg"), 0), Frame(str(tmp_path / "images/1.jpg"), 1)),
        (
            Question("q1", "Is the light red?", ("Yes, it is red.", "Yes.")),
            Question("q2", "Should you stop?", (), "planning", "q1", "user"),
        ),
        "monday",
        Recording(str(tmp_path.parent / "videos/monday.mp4"), 0, 1),
    )
    assert [(frame.time, frame.camera) for frame in surround.frames] == [(0, "CAM_FRONT"), (0, "CAM_BACK")]
    assert blind == Scene("text-only", ())


def test_version_2_is_read(tmp_path):
    tagged, labelled = read(tmp_path, STORED_2)
    assert tagged.questions[0].tags == (0, 3)
    assert tagged.objects == (
        KeyObject(
            "<c1,CAM_BACK,80.0,32.0>", "CAM_BACK", (60, 20, 100.5, 44), "Red van.", "Vehicle", "Moving"
        ),
        KeyObject("<c2,CAM_BACK,9.0,9.0>", "CAM_BACK"),
    )
    assert labelled.questions == (
        Question("q1", "Wet?", ("No.",), None, None, "model", (), "hf:big", 0.0, True),
    )


def test_version_3_is_read(tmp_path):
    (scene,) = read(tmp_path, STORED_3)
    assert scene.state == {"speed_mps": 8.1, "command": "turn left", "past": [[-4, 0.5]]}
    assert (scene.system, scene.telemetry[0]) == ("You drive on the left.", Reading(2.5, {"speed_mps": 8.4}))
    assert [(q.learn, q.reasoning, q.reviewer, q.replaces) for q in scene.questions] == [
        (False, None, None, None),
        (True, "The top lamp is lit.", "night-shift", ()),
    ]
    assert len({scene, *read(tmp_path, STORED_3)}) == 1


def test_digests_follow_what_a_model_is_shown_and_nothing_else(tmp_path):
    (scene,) = read(tmp_path, STORED_3)
    for name, content in (("0.jpg", "abc"), ("copy.jpg", "abc"), ("other.jpg", "abd")):
        (tmp_path / name).write_text(content)

    def framed(**changes):
        return replace(scene, frames=(replace(scene.frames[0], **changes),))

    def asked(**changes):
        return replace(scene, questions=(replace(scene.questions[0], **changes), scene.questions[1]))

    shown = [scene, framed(time=4), framed(camera="rear"), replace(scene, system=None)]
    shown += [framed(path=str(tmp_path / name)) for name in ("other.jpg", "gone.jpg")]
    shown += [replace(scene, state=state) for state in (None, scene.state | {"speed_mps": 8.2})]
    assert len(set(map(shown_digest, shown))) == len(shown)
    same = [
        framed(path=str(tmp_path / "copy.jpg"), time=3),
        replace(scene, id="b", telemetry=(), questions=()),
    ]
    same.append(replace(scene, state=dict(reversed(scene.state.items()))))
    assert set(map(shown_digest, same)) == {shown_digest(scene)}
    taught = [*shown, asked(learn=True), asked(reasoning="It is lit.")]
    assert len({fingerprint([one]) for one in taught}) == len(taught)
    assert fingerprint([replace(asked(reviewer="b", replaces=("No.",)), telemetry=())]) == fingerprint(
        [scene]
    )


@pytest.mark.parametrize(
    "scenes",
    [
        None,
        Scene("s", ()),
        [{"id": "s"}],
        [Scene("s", ("a.jpg",))],
        [Scene("s", (Frame(None),))],
        [Scene("s", (), (Question("q", "Day?", "Yes"),))],
        [Scene("s", (), state={"at": object()})],
    ],
)
def test_wrong_types_are_refused_before_they_make_a_file_that_cannot_be_read(tmp_path, scenes):
    with pytest.raises(DriveLeoError):
        write_scenes(tmp_path / "s.jsonl", scenes)
    with pytest.raises(DriveLeoError, match="give text, or a path"):
        read_scenes(scenes)
    assert not list(tmp_path.iterdir())


def test_fingerprints_are_those_that_stored_runs_hold(tmp_path):
    scenes = read(tmp_path, STORED)
    assert fingerprint(scenes) == "2921b5fb984271db"
    marked = tuple(replace(q, tags=(1,), teacher="big", confidence=0.5) for q in scenes[0].questions)
    scenes[0] = replace(scenes[0], questions=marked, objects=(KeyObject("<c1>", "front"),))
    assert fingerprint(scenes) == "2921b5fb984271db"


@pytest.mark.parametrize("stored", [STORED, STORED_2, STORED_3], ids=["1", "2", "3"])
def test_writing_gives_todays_form_and_follows_a_move(tmp_path, stored):
    scenes = read(tmp_path, stored)
    write_scenes(tmp_path / "copy.jsonl", scenes)
    assert (tmp_path / "copy.jsonl").read_text() == re.sub('"version": .', '"version": 3', stored)
    write_scenes(tmp_path / "a/b/moved.jsonl", scenes)
    assert read_scenes(tmp_path / "a/b/moved.jsonl") == scenes


@pytest.mark.parametrize(
    "text", ["\ufeff" + STORED, STORED.replace("\n", "\r\n"), STORED.replace("\n", "\n \n"), STORED.strip()]
)
def test_saved_another_way(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, STORED)


def test_a_typed_scene_needs_little(tmp_path):
    frames, questions = [{"path": "a.jpg"}, {"path": "b.jpg"}], [{"id": 1, "question": "Day?"}]
    (scene,) = read(tmp_path, line(id=7, frames=frames, questions=questions))
    assert (scene.id, scene.questions) == ("7", (Question("1", "Day?"),))
    assert [frame.time for frame in scene.frames] == [0, 1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{oops", "is not a scene"),
        ("[]", "one JSON object"),
        (line(version=4), "format version 4"),
        (line(state=[8.1]), "state: Input should be a valid dictionary"),
        (line(state={"speed_mps": float("inf")}), "finite"),
        (line(system="A" * 20_001), "system prompt of over 20,000"),
        (line(id="first"), "also on line 1"),
        (line(frames=[{"time": 1}]), "frames.0.path"),
        (line(frames=[{"path": "a", "time": float("nan")}]), "frames.0.time"),
        (line(questions=[{"id": "q", "question": "A?", "answer": "x"}]), "answer: no such key"),
        (line(questions=[{"id": "q", "question": "A?", "answers": "Yes"}]), "questions.0.answers"),
        (line(questions=[{"id": "q", "question": "A?"}] * 2), "two questions with the id"),
        (line(questions=[{"id": "q", "question": " "}]), "is empty"),
        (line(questions=[{"id": "q", "question": "A?", "confidence": 80}]), "confidence 80; give 0 to 1"),
        (line(objects=[{"tag": "<c1>", "camera": "front", "box": [1, 2]}]), "objects.0.box"),
        (line(questions=[{"id": "q", "question": "A?", "parent": "q"}]), "earlier question"),
        (line(questions=[{"id": "q", "question": "A" * 20_001}]), "over 20,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named(tmp_path, bad, message):
    with pytest.raises(DriveLeoError, match=f"line 2.*{message}"):
        read(tmp_path, f"{line(id='first')}\n{bad}\n")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    scenes = read(tmp_path, STORED)
    with pytest.raises(DriveLeoError, match="two scenes"):
        write_scenes(tmp_path / "s.jsonl", scenes * 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == [STORED]
