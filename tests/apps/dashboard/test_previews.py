import io
import re
from contextlib import closing
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from drive_leo.apps.dashboard.player.drawings import drawings
from drive_leo.apps.dashboard.player.media import Media
from drive_leo.apps.dashboard.player.state import gauges
from drive_leo.apps.dashboard.player.views import player
from drive_leo.apps.dashboard.replay.actions import questions
from drive_leo.errors import DriveLeoError
from drive_leo.media.preview import write_scene_video
from drive_leo.scenes import Frame, KeyObject, Question, Reading, Recording, Scene, read_scenes
from tests.apps.dashboard.footage import COLOURS, colours_at, nearest_colour, picture, played


def fetched(media, link):
    return media.fetch(link.removeprefix("media/"))


@pytest.fixture
def media():
    with closing(Media()) as media:
        yield media


def test_frames_play_at_their_own_times_whatever_their_sizes(tmp_path):
    shots = [(10.0, (127, 71)), (10.5, (64, 64)), (13.0, (300, 100))]
    frames = [
        Frame(picture(tmp_path / f"{n}.png", COLOURS[n], size), time) for n, (time, size) in enumerate(shots)
    ]
    write_scene_video(Scene("a", tuple(reversed(frames))), tmp_path / "a.mp4")
    assert colours_at(tmp_path / "a.mp4", [0, 0.45, 0.55, 2.95, 3.05]) == [0, 0, 1, 1, 2]


def test_a_scene_plays_its_own_stretch_of_the_recording(scene_file, tmp_path):
    write_scene_video(read_scenes(scene_file)[1], tmp_path / "a.mp4")
    assert colours_at(tmp_path / "a.mp4", [0, 0.95, 1.05, 2.01]) == [2, 2, 3, 4]
    frames = played(tmp_path / "a.mp4")
    assert len(frames) > 20 and frames[-1][0] < 2.1


def test_the_surround_view_puts_cameras_where_they_sit(scene_file, tmp_path):
    write_scene_video(read_scenes(scene_file)[2], tmp_path / "a.mp4")
    image = played(tmp_path / "a.mp4")[0][1]
    centres = [(image.width * x // 6, image.height * y // 4) for y in (1, 3) for x in (1, 3, 5)]
    assert [nearest_colour(image.getpixel(centre)) for centre in centres] == [0, 1, 2, 3, 4, 5]


def test_what_does_not_decode_is_never_given_out(scene_file, media):
    junction, *_, unreadable = read_scenes(scene_file)
    as_recording = replace(junction, recording=Recording(str(scene_file), 0, 4))
    for link in (media.picture(unreadable.frames[0], 99), media.video(unreadable), media.video(as_recording)):
        with pytest.raises(DriveLeoError, match="not a readable"):
            fetched(media, link)
    assert list(media.folder.iterdir()) == []
    assert media.fetch(junction.frames[0].path) is None


def test_a_picture_is_served_as_pixels_alone(tmp_path, media):
    path = tmp_path / "a.jpg"
    picture(path, COLOURS[2])
    path.write_bytes(path.read_bytes() + b"something else")
    served = fetched(media, media.picture(Frame(str(path)), 64))
    assert b"something else" not in served and Image.open(io.BytesIO(served)).size == (64, 36)


def test_videos_on_disk_are_bounded_and_made_again(scene_file, media, monkeypatch):
    monkeypatch.setattr("drive_leo.apps.dashboard.player.media.MAX_VIDEO_BYTES", 1)
    first, second = map(media.video, read_scenes(scene_file)[:2])
    for link in (first, second, first):
        video = fetched(media, link)
        assert list(media.folder.iterdir()) == [video]


def test_the_strip_counts_from_the_players_zero(scene_file, media):
    shown = player(media, read_scenes(scene_file)[1])
    assert re.findall(r'data-seek="(.*?)" title="Go to (.*?)"', shown) == [
        (f"{n}.0", f"0:0{n}") for n in range(3)
    ]
    assert "drive.avi from 0:02 to 0:04" in shown


def test_tags_are_drawn_on_their_cameras_with_the_scenes_boxes(scene_file, media):
    car = KeyObject("<c1,CAM_BACK,30.0,20.5>", "back", (10, 12, 50, 29))
    scene = replace(read_scenes(scene_file)[2], objects=(car,))
    texts = ["Is <c1,CAM_BACK,30,20.5> near <c2,CAM_FRONT_LEFT,100.0,60.0>?", "No, <c3,CAM_ROOF,1.0,1.0> is."]
    left, back = ElementTree.fromstring(f"<p>{drawings(media, scene, texts[0], texts[1:])}</p>")
    for camera, colour in ((left, 0), (back, 4)):
        pixels = Image.open(io.BytesIO(fetched(media, camera.find("image").get("href"))))
        assert (camera.get("viewBox"), nearest_colour(pixels.getpixel((5, 5)))) == ("0 0 128 72", colour)
    assert [float(back.find("g/rect").get(side)) for side in ("x", "y", "width", "height")] == [
        10,
        12,
        40,
        17,
    ]
    assert [left.find("g/circle").get(axis) for axis in ("cx", "cy")] == ["100.0", "60.0"]
    assert drawings(media, scene, "Is it raining?", ["No, 1 of 2."], {"Model": "3, 4, 5, 6"}) == ""


def test_boxes_are_drawn_on_their_own_frames(scene_file, media):
    answers = {
        "first": "At <box frame=1>[50, 40, 10, 20]</box>, <box frame=9>[1, 1, 2, 2]</box>",
        "<b>": "[1, 2, 4, 8]",
    }
    drawn = drawings(media, read_scenes(scene_file)[0], "Where?", ["<box>[12, 20, 60, 48]</box>"], answers)
    boxes = {}
    for frame in ElementTree.fromstring(f"<p>{drawn}</p>"):
        colour = nearest_colour(
            Image.open(io.BytesIO(fetched(media, frame.find("image").get("href")))).getpixel((5, 5))
        )
        for shape in frame.findall("g"):
            boxes[shape.get("data-tag")] = (
                colour,
                *(float(shape.find("rect").get(k)) for k in ("x", "y", "width", "height")),
            )
    assert boxes == {"True": (4, 12, 20, 48, 28), "first": (1, 10, 20, 40, 20), "<b>": (4, 1, 2, 3, 6)}


def test_paths_are_drawn_from_above_to_one_scale(media):
    def points(*given):
        lines = ElementTree.fromstring(drawings(media, scene, "Plan?", *given)).iter("g")
        return {
            g.get("data-path"): np.array([p.split(",") for p in g[0].get("points").split()], float)
            for g in lines
        }

    true, turning = [(5.0 * n, 0.0) for n in range(1, 7)], [(4.0 * n, n * n / 2) for n in range(1, 7)]
    scene = Scene("a", (), (Question("plan", "Plan?", (str(true),), category="plan"),))
    drawn = points([str(true)], {"Model": f"I would drive {turning}."})
    (car, *_, end), square = drawn["True"], np.concatenate(list(drawn.values()))
    scale = (car[1] - end[1]) / 30
    # Forward is up the page, and left is left.
    assert np.allclose((car - drawn["Model"][1:])[:, ::-1] / scale, turning, atol=0.05) and scale > 0
    assert square.min() >= 0 and square.max() <= 200
    assert points([], {"Model": str(turning)}).keys() == {"True", "Model"}


def test_the_state_is_read_in_words_at_each_time():
    telemetry = (Reading(10, {"speed_mps": 8.14, "yaw_rate_dps": -0.01}), Reading(10.5, {}))
    scene = Scene("a", (), state={"speed_mps": 0.0, "command": "turn left", "gear": 3}, telemetry=telemetry)
    names, readings, _ = gauges(scene, 10)
    assert names == ["Speed", "Yaw rate", "Command", "Gear"]
    assert readings == [(0, ["8.1 m/s", "0.0 °/s", "turn left", "3"]), (0.5, ["–", "–", "turn left", "3"])]
    assert gauges(replace(scene, telemetry=()), 10).readings == [(0, ["0.0 m/s", "turn left", "3"])]


def test_a_long_list_of_questions_is_grouped_by_category():
    own = tuple(
        Question(f"q{n}", f"Question {n}?", category=("planning", "perception")[n % 3 > 0]) for n in range(90)
    )
    assert re.findall(r"<summary>(\w+) <.*?>(\d+)", questions(Scene("a", (), own))) == [
        ("planning", "30"),
        ("perception", "60"),
    ]
    assert "<summary>" not in questions(Scene("a", (), own[:5]))
