"""Every kind of video gives the frames that are on screen at the times asked for."""

import bisect
from fractions import Fraction

import pytest

from drive_leo.data_prep.video.decord_frames import decord_frames_at, refuse_misread
from drive_leo.errors import DriveLeoError
from drive_leo.media.video import iter_frames, probe, save_clip
from tests.data_prep.makers import frames_at, number_of, numbers, trim_video, write_video

UNEVEN = [tick for tick in range(200) if tick < 40 or tick % 7 in (0, 3)]
NTSC = Fraction(30000, 1001)
HEVC = {"codec": "libx265", "preset": "ultrafast", "x265-params": "log-level=none:pools=none"}
KINDS = {
    "h264.mp4": {},
    "open-gop.mp4": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "ntsc.mkv": {"rate": NTSC, "count": 600},
    "hevc.mov": HEVC,
    "vp9.webm": {"codec": "libvpx-vp9", "deadline": "realtime"},
    "av1.mp4": {"codec": "libsvtav1", "preset": "11", "svtav1-params": "lp=1"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "dropped-frames.avi": {"codec": "mjpeg", "ticks": UNEVEN},
    "h264.avi": {"x264-params": "b-adapt=0"},
    "h264-in-order.avi": {"bf": "0"},
    "late-start.ts": {"ticks": range(9000, 9200), "x264-params": "b-adapt=0"},
    "uneven.mp4": {"ticks": UNEVEN},
    "uneven.mkv": {"ticks": UNEVEN},
    "turned-90.mov": {"rotation": 90},
    "turned-180.mp4": {"rotation": 180},
    "turned-270.mp4": {"rotation": -90},
    "trimmed.mp4": {},
    "phone.3gp": {},
    "xvid.avi": {"codec": "mpeg4", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "rate": 25, "count": 500, "bf": "2"},
    "windows.wmv": {"codec": "wmv2"},
    "flash.flv": {},
    "bare.h264": {},
    "bare.h265": HEVC,
}
MISREAD_BY_DECORD = {"av1.mp4", "h264.avi", "h264-in-order.avi", "late-start.ts", "trimmed.mp4", "xvid.avi"}
MISREAD_BY_DECORD |= {"mpeg2.mpg", "windows.wmv", "flash.flv", "bare.h264", "bare.h265"}
TIMES = [0, 0.05, 0.1, 1, 2.45, 2.5, 4.05, 10.3, 17.4, 17.5]


@pytest.fixture(scope="module", params=KINDS)
def video(request, tmp_path_factory):
    """A file, when each of its frames appears, and the number on its first."""
    name, options = request.param, KINDS[request.param]
    path = write_video(tmp_path_factory.mktemp("video") / name, **options)
    ticks, first = options.get("ticks", range(options.get("count", 200))), 0
    if name == "trimmed.mp4":
        path, ticks, first = trim_video(path.rename(path.with_stem("whole")), path, 1.3), ticks[13:], 13
    return path, [float((tick - ticks[0]) / options.get("rate", 10)) for tick in ticks], first


def on_screen(video, times):
    _, starts, first = video
    return [first + bisect.bisect_right(starts, time + 0.0011) - 1 for time in times]


def test_frames_at_times(video):
    path, starts, _ = video
    info = probe(path)
    assert (info.width, info.height, info.last) == (160, 64, pytest.approx(starts[-1], abs=0.001))
    times = [info.last, *TIMES]
    assert list(map(number_of, frames_at(path, times))) == on_screen(video, times)
    assert [number_of(frames_at(path, [time])[0]) for time in times] == on_screen(video, times)


def test_a_stretch(video):
    path, starts, first = video
    low, high = on_screen(video, [7.45, 9])
    stretch = list(iter_frames(path, 7.45, 9, max_side=80))
    assert [number_of(image) for _, image in stretch] == list(range(low, high + 1))
    assert [time for time, _ in stretch] == pytest.approx(starts[low - first : high - first + 1], abs=0.001)
    assert stretch[0][1].size == (80, 32)


def test_decord_is_right_or_refuses(video):
    pytest.importorskip("decord")
    path = video[0]
    if path.name in MISREAD_BY_DECORD:
        with pytest.raises(DriveLeoError, match="decord misreads"):
            refuse_misread(path)
    else:
        refuse_misread(path)
        assert list(map(number_of, decord_frames_at(path, TIMES, None))) == on_screen(video, TIMES)


def test_a_saved_clip_ends_where_asked_and_follows_its_video(tmp_path):
    class Clip:
        def __init__(self, end):
            self.frames = save_clip(tmp_path / "a.mp4", end, tmp_path)

    write_video(tmp_path / "a.mp4", 80)
    assert [numbers(Clip(end)) for end in (6.5, 1.2, None)] == [
        [25, 35, 45, 55, 65],
        [2, 12],
        [39, 49, 59, 69, 79],
    ]
    for end in (-1, 8.5, float("nan")):
        with pytest.raises(DriveLeoError, match="lasts 8 s"):
            Clip(end)
    write_video(tmp_path / "a.mp4", 80, numbers=range(100, 180))
    assert numbers(Clip(1.2)) == [102, 112]


def test_what_is_not_a_video_is_refused(tmp_path):
    whole = write_video(tmp_path / "whole.ts", 60).read_bytes()
    no_rate = HEVC | {"x265-params": HEVC["x265-params"] + ":vui-timing-info=0"}
    files = {
        "empty.mp4": (b"", "not a readable video"),
        "notes.txt": (b"FFmpeg would draw this text.\n" * 400, "not a readable video"),
        "list.mp4": (b"ffconcat version 1.0\nfile whole.ts\n", "not a readable video"),
        "no-index.mp4": (write_video(tmp_path / "a.mp4").read_bytes()[:2000], "not a readable video"),
        "no-rate.h265": (write_video(tmp_path / "a.h265", 5, **no_rate).read_bytes(), "state its frame rate"),
        "joined.ts": (whole * 2, "jump in its timestamps"),
    }
    for name, (content, message) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DriveLeoError, match=f"{name}.*{message}"):
            probe(tmp_path / name)
