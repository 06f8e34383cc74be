"""Previews that a browser can show: thumbnails, the surround view, and H.264 video of a scene."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import groupby

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.media.images import read_image
from drive_leo.scenes import FRONT_CAMERA, Frame, Recording, Scene
from drive_leo.storage.files import StrPath, replacing

VIDEO_SIDE = 1280
_SURROUND = ("front left", FRONT_CAMERA, "front right", "back left", "back", "back right")
_CELL_SIDE = 640
_GAP = 4
_TICK = Fraction(1, 1000)
_SHORTEST_FRAME = 1 / 31
_LAST_FRAME_SECONDS = 0.5
_BT601 = 6  # FFmpeg's number for the matrix that it converts RGB with

TimedPicture = tuple[float, Image.Image]


def thumbnail(path: StrPath, side: int) -> Image.Image:
    image = read_image(path)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    return image


def camera_name(frame: Frame) -> str:
    """`CAM_FRONT_LEFT` and `front_left` are both "front left"."""
    return frame.camera.lower().replace("_", " ").replace("-", " ").removeprefix("cam ")


def moments(frames: Iterable[Frame]) -> list[list[Frame]]:
    """The frames that share each time, in time order."""
    ordered = sorted(frames, key=lambda frame: frame.time)
    return [list(group) for _, group in groupby(ordered, key=lambda frame: frame.time)]


def cover_frame(frames: Sequence[Frame]) -> Frame:
    """The one picture that stands for a scene: the front camera at its last moment."""
    last = moments(frames)[-1]
    return next((frame for frame in last if camera_name(frame) == FRONT_CAMERA), last[0])


def around_the_car(moment: Iterable[Frame]) -> list[Frame]:
    """A moment's frames in the order of the surround view."""
    order = {name: place for place, name in enumerate(_SURROUND)}
    return sorted(moment, key=lambda frame: order.get(camera_name(frame), len(order)))


def _slots(moment: Sequence[Frame]) -> list[tuple[str, int]]:
    """Each frame's camera, and how many before it in this moment have the same one."""
    names = [camera_name(frame) for frame in moment]
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def _layout(frames: Sequence[Frame]) -> tuple[list[tuple[str, int]], int]:
    """The cameras in reading order, as they sit on the car where their names tell, and how many a row."""
    slots = list(dict.fromkeys(slot for moment in moments(frames) for slot in _slots(moment)))
    on_car = [(name, 0) for name in _SURROUND]
    if set(slots) <= set(on_car):
        return (on_car, 3) if len(slots) > 3 else (sorted(slots, key=on_car.index), len(slots))
    return slots, math.ceil(math.sqrt(len(slots)))


def _frame_pictures(frames: Sequence[Frame]) -> Iterator[TimedPicture]:
    slots, columns = _layout(frames)
    if len(slots) == 1:
        yield from ((frame.time, thumbnail(frame.path, VIDEO_SIDE)) for (frame,) in moments(frames))
        return
    width, height = thumbnail(cover_frame(frames).path, _CELL_SIDE).size
    rows = math.ceil(len(slots) / columns)
    # One canvas for all moments, so that a camera keeps its last picture until it has a new one.
    canvas = Image.new("RGB", (columns * (width + _GAP) - _GAP, rows * (height + _GAP) - _GAP))
    font = ImageFont.load_default(max(10, width // 20))
    for moment in moments(frames):
        for slot, frame in zip(_slots(moment), moment, strict=True):
            cell = ImageOps.pad(thumbnail(frame.path, _CELL_SIDE), (width, height))
            draw = ImageDraw.Draw(cell, "RGBA")
            _, _, right, bottom = draw.textbbox((10, 4), slot[0], font)
            draw.rectangle((0, 0, right + 10, bottom + 10), fill=(0, 0, 0, 150))
            draw.text((10, 4), slot[0], font=font, fill="white")
            row, column = divmod(slots.index(slot), columns)
            canvas.paste(cell, (column * (width + _GAP), row * (height + _GAP)))
        yield moment[0].time, canvas.copy()


def playable_recording(scene: Scene) -> Recording | None:
    """The scene's stretch of video, unless the file is gone or would hide the other cameras."""
    recording = scene.recording
    one_camera = len({frame.camera for frame in scene.frames}) <= 1
    return recording if recording and one_camera and os.path.isfile(recording.path) else None


def start_time(scene: Scene) -> float:
    """The time, on its frames' clock, at which the scene's video begins."""
    first = min((frame.time for frame in scene.frames), default=0.0)
    recording = playable_recording(scene)
    return recording.start if recording and recording.start <= first <= recording.end else first


def write_scene_video(scene: Scene, path: StrPath) -> None:
    if recording := playable_recording(scene):
        pictures = video.iter_frames(recording.path, recording.start, recording.end, max_side=VIDEO_SIDE)
        write_video(pictures, path, start=recording.start)
    elif scene.frames:
        write_video(_frame_pictures(scene.frames), path, start=start_time(scene), hold=_LAST_FRAME_SECONDS)
    else:
        raise DriveLeoError(f"The scene {scene.id!r} has no frames to play.")


def _spaced(pictures: Iterable[TimedPicture], start: float, hold: float) -> Iterator[TimedPicture]:
    """Times from zero, at about 30 frames a second at most, and ending on the last picture."""
    shown, image = -math.inf, None
    for time, image in pictures:
        if (time := max(0.0, time - start)) - shown >= _SHORTEST_FRAME:
            shown = time
            yield time, image
    if image is None:
        raise DriveLeoError("The recording has no frames in this stretch; prepare the scenes again.")
    # A player takes a frame's length from the next one's time, so the last needs one after it.
    yield shown + _SHORTEST_FRAME, image
    if hold:
        yield shown + hold, image


def write_video(pictures: Iterable[TimedPicture], path: StrPath, start: float = 0, hold: float = 0) -> None:
    """H.264 in MP4, each picture from its own time on. The last stays for `hold` seconds."""
    with replacing(path) as partial, av.open(str(partial), "w", options={"movflags": "faststart"}) as file:
        # Frequent key frames, and none out of order, let the playhead be dragged.
        stream = file.add_stream("libx264", 30, {"preset": "ultrafast", "crf": "23", "g": "25", "bf": "0"})
        stream.pix_fmt = "yuv420p"
        stream.time_base = stream.codec_context.time_base = _TICK
        size = None
        for time, image in _spaced(pictures, start, hold):
            if size is None:
                # H.264 keeps colour at half size, so both sides must be even.
                size = (max(2, image.width // 2 * 2), max(2, image.height // 2 * 2))
                stream.width, stream.height = size
                # Browsers would guess these from the picture's size, and shift its colours.
                stream.codec_context.colorspace = _BT601
            fitted = image if image.size == size else ImageOps.pad(image, size)
            frame = av.VideoFrame.from_ndarray(np.asarray(fitted), format="rgb24")
            frame.pts, frame.time_base = round(time / _TICK), _TICK
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
