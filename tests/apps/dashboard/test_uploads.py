from pathlib import Path

import pytest
from PIL import Image

from drive_leo.apps.dashboard.replay.actions import Open, TakeUpload
from drive_leo.apps.dashboard.replay.uploads import MAX_IMAGES
from drive_leo.errors import DriveLeoError
from drive_leo.media.video import save_clip
from drive_leo.storage.files import file_digest
from tests.apps.dashboard.footage import COLOURS, colours_at, make_video, nearest_colour, picture, send_upload

NAME = "a name of some length"


@pytest.fixture
def upload(workspace):
    return lambda *files: workspace.uploads.get(send_upload(workspace, *files))


def colours_of(frames):
    return [nearest_colour(Image.open(frame.path).getpixel((5, 5))) for frame in frames]


def test_a_video_gives_the_clip_that_ends_at_the_playhead(tmp_path, upload):
    taken = upload(make_video(tmp_path / "my drive.avi"))
    assert colours_of(taken.clip(5.5).frames) == [1, 2, 3, 4, 5]
    assert colours_of(taken.clip(1.2).frames) == [0, 1]
    assert taken.clip(99).frames[-1].time == pytest.approx(5.9)
    assert colours_at(taken.preview, [0.5, 2.95, 3.05, 5.5]) == [0, 2, 3, 5] and taken.notes == []


def test_an_mpg_plays_and_is_asked_about(tmp_path, upload):
    taken = upload(make_video(tmp_path / "old.mpg", seconds=3, rate=25, codec="mpeg2video"))
    assert colours_of(taken.clip(2.5).frames) == colours_at(taken.preview, [0.5, 1.5, 2.5]) == [0, 1, 2]


def test_the_time_that_is_shown_gives_the_frames_of_ask(tmp_path, upload):
    path = make_video(tmp_path / "a.avi", seconds=7, rate=26)
    frames, theirs = upload(path).clip(6.538).frames, save_clip(path, 6.5, tmp_path / "ask")
    assert [(f.time, file_digest(f.path)) for f in frames] == [(f.time, file_digest(f.path)) for f in theirs]


def test_images_are_in_natural_order(tmp_path, upload):
    taken = upload(
        *(picture(tmp_path / f"frame{name}.png", COLOURS[n]) for n, name in ((2, 10), (0, 1), (1, 2)))
    )
    assert colours_of(taken.clip(taken.start_at).frames) == [0, 1, 2]
    assert colours_of(taken.clip(1.97).frames) == [0, 1]


def test_a_video_that_was_cut_short_says_so_in_the_player(tmp_path, workspace):
    path = Path(make_video(tmp_path / "torn.avi", seconds=20))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    player = Open(subject={"upload": send_upload(workspace, path)}).run(workspace)["player"]
    assert ">torn.avi was cut short" in player and "of the 20.0 s" in player


def test_two_pages_send_one_file_at_once_and_parts_may_come_twice(tmp_path, workspace):
    content = Path(picture(tmp_path / "a.png", COLOURS[1])).read_bytes()
    names, files = [NAME + "1", NAME + "2"], [{"name": "../../a.png", "size": len(content)}]
    assert workspace.uploads.add(names[0], 0, content) is None
    for name in names:
        TakeUpload(name=name, files=files).run(workspace)
    for start, end in ((0, 50), (0, 60), (70, 80), (50, None)):
        for name in names:
            workspace.uploads.add(name, start, content[start:end])
    for name in names:
        (frame,) = workspace.uploads.get(send_upload(workspace, tmp_path / "a.png", name=name)).scene.frames
        assert Path(frame.path).read_bytes() == content
        assert Path(frame.path).resolve().is_relative_to(workspace.media.folder)
        workspace.uploads.discard(name)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"a.mp4": 0}, "^a.mp4 is empty"),
        ({"a.qt": 1}, r"^a.qt is a video in a format that is not read \(.qt\); convert"),
        ({"a.mp4": 1, "b.png": 1}, "by itself"),
        ({"a.mp4": 1001 * 10**6}, "too large"),
        ({f"{number}.png": 1 for number in range(MAX_IMAGES + 1)}, "too large"),
    ],
)
def test_what_cannot_be_taken_is_refused_before_it_is_sent(workspace, sizes, message):
    with pytest.raises(DriveLeoError, match=message):
        TakeUpload(name=NAME, files=[{"name": name, "size": size} for name, size in sizes.items()]).run(
            workspace
        )


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.mp4", lambda path: path.write_text("no video"), "is not a readable video"),
        ("notes.txt", lambda path: path.write_text("no picture"), "is not a readable image"),
        ("long.avi", lambda path: make_video(path, seconds=605, rate=1), "lasts over 10 minutes"),
        ("thread.png", lambda path: Image.new("1", (1_000_000, 1)).save(path), "1,000,000"),
        ("vast.png", lambda path: Image.new("1", (9500, 9500)).save(path), "pixels"),
        ("thread.avi", lambda path: make_video(path, seconds=1, size=(4000, 2)), "4,000"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(tmp_path, workspace, upload, name, make, message):
    make(tmp_path / name)
    with pytest.raises(DriveLeoError, match=f"^{name} .*{message}") as refusal:
        upload(tmp_path / name)
    assert str(workspace.media.folder) not in str(refusal.value)
    assert list(workspace.media.folder.iterdir()) == []
