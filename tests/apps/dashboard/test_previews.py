import io
import re
from contextlib import closing
from dataclasses import replace
from xml.etree import ElementTree

import av
import pytest
from PIL import Image

from drive_leo.apps.dashboard.replay.media import Media
from drive_leo.apps.dashboard.replay.uploads import MAX_IMAGES, Upload
from drive_leo.apps.dashboard.views import clock, player, questions, tagged
from drive_leo.errors import DriveLeoError
from drive_leo.media.preview import write_scene_video
from drive_leo.media.video import save_clip
from drive_leo.scenes import Frame, KeyObject, Question, Recording, Scene, read_scenes
from drive_leo.storage.files import file_digest
from tests.apps.dashboard.footage import COLOURS, make_video, nearest_colour, picture


def played(path):
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return [(frame.time, frame.to_image()) for frame in file.decode(stream)]


def colours_at(path, times):
    frames = played(path)
    shown = ([image for start, image in frames if start <= time][-1] for time in times)
    return [nearest_colour(image.getpixel((image.width // 2, image.height // 2))) for image in shown]


def colours_of(frames):
    return [nearest_colour(Image.open(frame.path).getpixel((5, 5))) for frame in frames]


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
    monkeypatch.setattr("drive_leo.apps.dashboard.replay.media.MAX_VIDEO_BYTES", 1)
    first, second = map(media.video, read_scenes(scene_file)[:2])
    for link in (first, second, first):
        video = fetched(media, link)
        assert list(media.folder.iterdir()) == [video]


def test_an_uploaded_video_gives_the_clip_that_ends_at_the_playhead(tmp_path, media):
    upload = Upload([make_video(tmp_path / "my drive.avi")], media.folder)
    assert colours_of(upload.clip(5.5).frames) == [1, 2, 3, 4, 5]
    assert colours_of(upload.clip(1.2).frames) == [0, 1]
    assert upload.clip(99).frames[-1].time == pytest.approx(5.9)
    assert colours_at(upload.preview, [0.5, 2.95, 3.05, 5.5]) == [0, 2, 3, 5]


def test_an_mpg_upload_plays_and_is_asked_about(tmp_path, media):
    upload = Upload([make_video(tmp_path / "old.mpg", seconds=3, rate=25, codec="mpeg2video")], media.folder)
    assert colours_of(upload.clip(2.5).frames) == colours_at(upload.preview, [0.5, 1.5, 2.5]) == [0, 1, 2]


def test_the_time_that_is_shown_gives_the_frames_of_ask(tmp_path, media):
    path = make_video(tmp_path / "a.avi", seconds=7, rate=26)
    frames = Upload([path], media.folder).clip(6.538).frames
    assert clock(frames[-1].time) == "0:06.5"
    theirs = save_clip(path, 6.5, tmp_path / "ask")
    assert [(f.time, file_digest(f.path)) for f in frames] == [(f.time, file_digest(f.path)) for f in theirs]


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
    left, back = ElementTree.fromstring(f"<p>{tagged(media, scene, texts)}</p>")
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
    assert tagged(media, scene, ["Is it raining?"]) == ""


def test_a_long_list_of_questions_is_grouped_by_category():
    own = tuple(
        Question(f"q{n}", f"Question {n}?", category=("planning", "perception")[n % 3 > 0]) for n in range(90)
    )
    assert re.findall(r"<summary>(\w+) <.*?>(\d+)", questions(Scene("a", (), own))) == [
        ("planning", "30"),
        ("perception", "60"),
    ]
    assert "<summary>" not in questions(Scene("a", (), own[:5]))


def test_uploaded_images_are_in_natural_order(tmp_path, media):
    files = [picture(tmp_path / f"frame{name}.png", COLOURS[n]) for n, name in ((2, 10), (0, 1), (1, 2))]
    upload = Upload(files, media.folder)
    assert colours_of(upload.clip(upload.start_at).frames) == [0, 1, 2]
    assert colours_of(upload.clip(1.97).frames) == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.mp4": b""}, "^a.mp4 is empty"),
        ({"a.mp4": b"no video"}, "^a.mp4 is not a readable video"),
        ({"notes.txt": b"no picture"}, "^notes.txt is not a readable image"),
        ({"a.qt": b"1"}, r"^a.qt is a video in a format that is not read \(.qt\); convert"),
        ({"a.mp4": b"1", "b.png": b"2"}, "by itself"),
        ({f"{number}.png": b"1" for number in range(MAX_IMAGES + 1)}, "too large"),
    ],
)
def test_a_bad_upload_is_named_and_leaves_nothing(tmp_path, media, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DriveLeoError, match=message) as refusal:
        Upload([tmp_path / name for name in files], media.folder)
    assert str(media.folder) not in str(refusal.value)
    assert list(media.folder.iterdir()) == []


def test_an_overlong_video_is_refused(tmp_path, media):
    with pytest.raises(DriveLeoError, match=r"long\.avi lasts over 10 minutes"):
        Upload([make_video(tmp_path / "long.avi", seconds=605, rate=1)], media.folder)
