"""Videos as cameras and memory cards really leave them: no frame may have another time than it claims."""

import random

import av
import numpy as np
import pytest
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.video import Damage, frames_or_damage, iter_frames, probe, save_clip
from tests.data_prep.makers import frames_at, number_of, numbered, numbers, write_video

KINDS = {
    "h264.mkv": {},
    "h264.mp4": {},
    "h264.avi": {},
    "h264.ts": {},
    "h264.flv": {},
    "bare.h264": {},
    "xvid.avi": {"codec": "mpeg4", "bf": "2"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "mjpeg.mkv": {"codec": "mjpeg"},
    "mpeg2.mpg": {"codec": "mpeg2video", "rate": 25},
}


@pytest.fixture(scope="module", params=KINDS)
def whole(request, tmp_path_factory):
    """Twenty seconds of noisy frames, so that the pictures are most of the file."""
    options = {"rate": 10} | KINDS[request.param]
    path = tmp_path_factory.mktemp("whole") / request.param
    return write_video(path, 20 * options["rate"], noisy=True, **options), options["rate"]


def overwritten(whole, folder, filler, size=1.0):
    content = bytearray(whole.read_bytes())
    start, end = len(content) * 4 // 10, len(content) * 6 // 10
    content[start:end] = bytes(end - start) if filler == "zeros" else random.Random(0).randbytes(end - start)
    (folder / whole.name).write_bytes(content[: int(len(content) * size)])
    return folder / whole.name


def sound_times(path, rate, times):
    """The times that give a frame, each of which must be the right one."""
    found = dict(zip(times, frames_or_damage(path, times), strict=True))
    sound = {time: number_of(image) for time, image in found.items() if not isinstance(image, Damage)}
    assert sound == {time: round(time * rate) for time in sound}
    return list(sound)


@pytest.mark.parametrize("filler", ["zeros", "noise"])
def test_a_damaged_stretch_is_named_and_no_frame_has_a_wrong_time(whole, tmp_path, filler, capsys):
    path, rate = overwritten(whole[0], tmp_path, filler), whole[1]
    times = [number / rate for number in range(round(probe(path).last * rate) + 1)]
    sound = sound_times(path, rate, times)
    assert set(times[: 5 * rate]) <= set(sound) and 10 not in sound
    # A bare stream has nothing that tells the time after the damage.
    assert (18 in sound) == (path.suffix != ".h264")
    for time in (9, 11, 13, 15):
        sound_times(path, rate, [time])
    with pytest.raises(
        DriveLeoError, match=rf"{path.name} is damaged from [5-8][.\d]* s to (1[1-6]|its end)"
    ):
        save_clip(path, 10, path.parent, frames=1)
    assert [round(time * rate) for time, _ in iter_frames(path)] == [round(time * rate) for time in sound]
    assert "is damaged from" in capsys.readouterr().err


@pytest.mark.parametrize("codec", ["libx264", "mjpeg"])
def test_an_avi_without_its_index_is_not_timed_past_damage(tmp_path, codec):
    whole = write_video(tmp_path / "whole/a.avi", codec=codec, noisy=True)
    path = overwritten(whole, tmp_path, "zeros", size=0.9)
    assert sound_times(path, 10, [3, 12]) == [3]


def test_a_recording_that_was_cut_short_says_so_and_ends_on_a_sound_frame(whole, tmp_path, capsys):
    path, rate = tmp_path / whole[0].name, whole[1]
    if path.suffix == ".mp4":
        write_video(path, noisy=True, muxing={"movflags": "faststart"})
    content = (path if path.exists() else whole[0]).read_bytes()
    path.write_bytes(content[: len(content) // 2])

    class Clip:
        frames = save_clip(path, None, tmp_path)

    assert 8 < Clip.frames[-1].time < 12
    assert numbers(Clip) == [round(frame.time * rate) for frame in Clip.frames]
    has_header = path.suffix not in (".ts", ".mpg", ".h264")
    assert ("s of the 20." in capsys.readouterr().err) == has_header


def test_a_torn_last_frame_is_noticed_wherever_the_cut_falls(tmp_path):
    content = write_video(tmp_path / "whole.ts", 60, noisy=True).read_bytes()
    for size in range(len(content) // 2, len(content) // 2 + 6000, 150):
        (path := tmp_path / f"{size}.ts").write_bytes(content[:size])
        assert 2 < save_clip(path, None, tmp_path, frames=1)[0].time < 4


def test_a_whole_file_gives_no_notice(whole, capsys):
    assert len(list(iter_frames(whole[0], 15))) == 5 * whole[1]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_pause_that_the_file_means_is_kept_and_named(tmp_path, name, capsys):
    path = write_video(tmp_path / name, ticks=[*range(20), *range(80, 100)], bf="0")
    assert list(map(number_of, frames_at(path, [5, 6, 8]))) == [19, 19, 20]
    assert capsys.readouterr().err == f"{path} holds one picture from 1.9 s to 8 s.\n"


def test_a_stream_that_begins_late_is_ignored(tmp_path):
    """Dashcams write GPS fixes under an id that the file's tables don't announce."""
    content = write_video(tmp_path / "plain.ts", 120, noisy=True).read_bytes()
    fix = b"\x00\x00\x01\xbf\x00\xb2".ljust(184, b"G")
    late = b"".join(bytes([0x47, 0x43, 0x00, 0x10 | count]) + fix for count in range(3))
    place = len(content) // 188 * 9 // 10 * 188
    (path := tmp_path / "cam.ts").write_bytes(content[:place] + late + content[place:])
    assert list(map(number_of, frames_at(path, [1, 11.9]))) == [10, 119]


def test_hdr_comes_in_ordinary_colours(tmp_path):
    """The file is coded here by the standards' own formulas: BT.2020's primaries, and the PQ curve."""
    shown = numbered(0)
    shown[:32, :80], shown[:32, 80:] = (170, 50, 40), (40, 120, 60)
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = ((shown / 255) ** 2.2 @ to_2020.T * 203 / 10_000) ** 0.1593
    coded = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.8438
    frame = av.VideoFrame.from_ndarray((coded * 65535).astype(np.uint16), format="rgb48le")
    with av.open(str(path := tmp_path / "hdr.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=160, height=64, pix_fmt="yuv444p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    with av.open(str(path)) as container:
        washed_out = next(container.decode(video=0)).to_image()

    def error(image: Image.Image):
        return np.abs(np.asarray(image, int) - shown)[:32].mean()

    assert error(frames_at(path, [0])[0]) < 10 < 25 < error(washed_out)
