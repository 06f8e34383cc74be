from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from drive_leo.data_prep.motion import prepare_motion
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Scene, read_scenes, write_scenes
from tests.data_prep.makers import run

COARSE = np.random.default_rng(0).integers(30, 220, (12, 40, 3), np.uint8)
STREET = np.asarray(Image.fromarray(COARSE).resize((320, 96), Image.Resampling.BICUBIC))


def view(place):
    return STREET[:, 4 * place : 4 * place + 160]


def drive(folder, name, places, cameras=("front",)):
    frames = []
    for time, place in enumerate(places):
        for number, camera in enumerate(cameras):
            Image.fromarray(view(place + 20 * number)).save(path := folder / f"{name}-{time}-{camera}.png")
            frames.append(Frame(str(path), 10 + time, camera))
    return Scene(name, tuple(frames))


def places(scene):
    pictures = [np.asarray(Image.open(frame.path), int) for frame in scene.frames]
    return [min(range(40), key=lambda place: np.abs(view(place) - picture).mean()) for picture in pictures]


def test_threes_end_on_one_picture_and_only_their_order_tells_them_apart(tmp_path):
    shown = {"a": range(5), "b": range(3, 10), "waiting": [12, 13, 14, 14, 14], "short": [16, 17]}
    write_scenes(tmp_path / "val.jsonl", [drive(tmp_path, *entry) for entry in shown.items()])
    said = run("prepare", "motion", tmp_path / "val.jsonl", "--out", tmp_path / "out").stderr
    assert "1 scene in which the car hardly moves and 1 scene with fewer than 5 moments" in said
    scenes = read_scenes(tmp_path / "out/val.jsonl")
    assert list(map(places, scenes)) == [[0, 1, 2], [4, 3, 2], [2, 2, 2], [4, 5, 6], [8, 7, 6], [6, 6, 6]]
    assert [[q.answers[0] for q in scene.questions] for scene in scenes[:3]] == [
        ["Yes, it is moving.", "It is going forward."],
        ["Yes, it is moving.", "It is going backward."],
        ["No, it is standing still."],
    ]
    assert len({scene.frames[-1] for scene in scenes[:3]}) == 1
    assert {tuple(frame.time for frame in scene.frames) for scene in scenes[:3]} == {(10, 11, 12)}
    assert len({Path(frame.path).read_bytes() for frame in scenes[2].frames}) == 3
    assert {scene.drive for scene in scenes} == {"a"}


def test_every_camera_is_kept_and_a_seed_gives_the_same_bytes(tmp_path):
    write_scenes(source := tmp_path / "s.jsonl", [drive(tmp_path, "a", range(3), ("front", "rear"))])

    def made(out, seed):
        backward = read_scenes(prepare_motion([source], tmp_path / out, frames=2, seed=seed)["s"])[1]
        assert places(backward) == [2, 22, 1, 21]
        return [Path(frame.path).read_bytes() for frame in backward.frames]

    assert made("one", 0) == made("two", 0) != made("two", 1)
    with pytest.raises(DriveLeoError, match="only 1 scene with fewer than 5 moments"):
        prepare_motion([source], tmp_path / "out")
    with pytest.raises(DriveLeoError, match="both read and written"):
        prepare_motion([source], tmp_path, frames=2)
