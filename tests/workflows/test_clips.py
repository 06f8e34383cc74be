"""The Python calls: frames of a video, fresh draws, the car's state, and arguments of wrong types."""

from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

import drive_leo
from drive_leo import DriveLeoError, Frame, Query, Scene

WRONG = [None, -1.5, np.nan, "x", b"x", [None], [[1]], {1: 2}, {"a": object()}, object(), Path("x"), len]


@pytest.fixture(scope="module")
def model(tiny_model):
    return drive_leo.load(tiny_model)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Eight seconds at 10 Hz."""
    path = tmp_path_factory.mktemp("video") / "drive.mp4"
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10, width=32, height=32)
        for number in range(81):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 3 * number, np.uint8))))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("frames", "at", "times"),
    [
        (None, None, [4, 8]),
        (7, 7, range(1, 8)),
        (16, 3, np.linspace(0, 3, 16)),
        ([-7, -1], None, [2, 8]),
    ],
)
def test_a_video_gives_as_many_frames_as_are_asked_for(model, video, frames, at, times):
    shown = [each.frame.time for each in model.encode(video, at=at, frames=frames).view.frames]
    assert np.subtract(shown, shown[0]) == pytest.approx(np.subtract(times, times[0]), abs=0.051)


def test_with_no_seed_each_sample_is_fresh(model, tiny_model, scenes):
    def samples(model, **given):
        clip = model.encode(scenes[0])
        return {each.ids for _ in range(2) for each in clip.ask(["Why?"] * 2, temperature=50, **given)}

    assert len(samples(model)) == 4
    (seeded,) = samples(model, seed=3)
    assert samples(drive_leo.load(tiny_model, seed=3)) == {seeded}
    draws = model.encode(scenes[0]).ask([Query("Why?", draw=n) for n in range(3)], temperature=50, seed=3)
    assert draws[0].ids == seeded and len({each.ids for each in draws}) == 3


def test_state_and_system_come_from_the_scene_or_the_call(model, scenes):
    state, scene = {"speed_mps": 8.1, "command": "turn left"}, scenes[0]
    (plain,) = drive_leo.ask(scene, "Why?", model)
    (stored,) = drive_leo.ask(replace(scene, state=state, system="Drive."), "Why?", model)
    (given,) = drive_leo.ask(scene.frames, "Why?", model, state=state, system_prompt="Drive.")
    assert stored.ids == given.ids and stored.prompt_tokens == given.prompt_tokens > plain.prompt_tokens + 20


def test_a_wrong_value_anywhere_is_taken_or_named(model, tiny_model, scenes):
    scene, clip, escaped = scenes[0], model.encode(scenes[0]), []
    decoding = dict.fromkeys(["temperature", "top_p", "seed", "stop"]) | {"stop": (), "max_new_tokens": 1}
    encoding = dict.fromkeys(["at", "frames", "max_tiles", "system_prompt", "state", "think"])
    asking = {"device": "cpu", "dtype": "auto", "settings": None, "state": None}
    path = scene.frames[0].path

    def by_hand(path, time, camera, **parts):
        return model.encode(Scene(**{"id": "a", "frames": (Frame(path, time, camera),)} | parts))

    calls = {
        model.encode: {"media": scene, **encoding},
        clip.ask: {"questions": "Why?", **decoding},
        lambda **given: list(clip.stream(**given)): {"question": "Why?", **decoding},
        clip.yes_probabilities: {"questions": "Why?"},
        lambda **given: clip.ask(Query(**given), max_new_tokens=1): {
            "question": "?",
            "history": (),
            "draw": 0,
        },
        drive_leo.ask: {"media": path, "questions": "Why?", "model": model, **asking},
        by_hand: {"path": path, "time": 0, "camera": "front", "state": None, "system": None},
    }
    for call, right in calls.items():
        call(**right)
        for name, value in ((name, value) for name in right for value in WRONG):
            try:
                call(**right | {name: value})
            except DriveLeoError:
                pass
            except Exception as error:
                escaped.append(f"{name}={value!r}: {error!r}")
    assert not escaped, "\n".join(escaped)
    for wrong in ({"model": 3}, {"device": 0}, {"dtype": None}, {"settings": "x"}, {"frames": object()}):
        with pytest.raises(DriveLeoError, match=next(iter(wrong))):
            drive_leo.load(**{"model": tiny_model} | wrong)
