"""Decoding video with PyAV. Times are seconds from the first frame, and frames come upright."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
from PIL import Image

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.files import StrPath, replacing
from drive_leo.media.images import MAX_PIXELS, fitted_size
from drive_leo.scenes import Frame

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts")
CLIP_FRAMES = 5
CLIP_RATE = 1.0
JPEG_QUALITY = 92

# FFmpeg would also open playlists, which name other files and hosts, and would draw a text file.
_ONLY_VIDEO_FILES = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "file"}
TIME_TOLERANCE = 0.0011  # Matroska rounds times to a millisecond, and so do the names of saved frames.
_SEEK_BEYOND = 5.0  # Decoding on to a nearer time costs less than going back to a key frame.

Decoder = Callable[[StrPath, Sequence[float], int | None], Generator[Image.Image, None, None]]


@dataclass(frozen=True)
class VideoInfo:
    """`last` is when the last frame appears and `duration` when it ends. The size is the upright one.

    `origin` is the first frame's timestamp, or None where frames must be counted because their
    timestamps are wrong. `trimmed` means that the file holds hidden frames before its first.
    """

    duration: float
    last: float
    width: int
    height: int
    rate: float
    container: str
    codec: str
    pixel_aspect: float
    trimmed: bool
    origin: int | None


def is_video(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[Any, Any]]:
    if not os.path.isfile(path):
        raise DriveLeoError(f"The video {path} does not exist; check the path.")
    remedy = "give a whole MP4, MOV, MKV, WebM, AVI or MPEG-TS file"
    try:
        location = os.path.abspath(path)
        with av.open(location, container_options=_ONLY_VIDEO_FILES, metadata_errors="replace") as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DriveLeoError(f"{path} holds no video that can be decoded; {remedy}.")
            if stream.width * stream.height > MAX_PIXELS:
                raise DriveLeoError(f"{path} has over {MAX_PIXELS:,} pixels a frame; scale it down.")
            stream.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        reason = error.strerror or first_line(error)
        raise DriveLeoError(f"{path} is not a readable video ({reason}); {remedy}.") from None


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    """Frames from the next key frame on. Those before it would lack their references."""
    started, key_time = False, None
    for packet in container.demux(stream):
        if not started and packet.is_keyframe:
            started, key_time = True, None if container.format.name == "avi" else packet.pts
        if started:
            yield from (frame for frame in packet.decode() if key_time is None or frame.pts >= key_time)


def _picture(frame: Any, pixel_aspect: float, max_side: int | None) -> Image.Image:
    size = (round(frame.width * pixel_aspect), frame.height)
    width, height = fitted_size(size, max_side)
    # With more threads than one, the conversion deadlocks in a forked process.
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height, interpolation="AREA", threads=1)
    image = Image.fromarray(pixels)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _final_packet(path: str, near_end: bool) -> tuple[int, int, int]:
    """The last frame's timestamp and length, and how many were seen. Headers misstate these."""
    with _opened(path) as (container, stream):
        if near_end and container.duration:
            container.seek((container.start_time or 0) + container.duration)
        last, count, step = (0, 0), 0, 1 / stream.time_base
        for packet in container.demux(stream):
            if not packet.size or packet.is_discard:
                continue
            if packet.pts is not None:
                if (
                    count
                    and container.format.name == "mpegts"
                    and not -2 < (packet.pts - last[0]) / step < 60
                ):
                    raise DriveLeoError(
                        f"{path} has a jump in its timestamps, as joined recordings do; "
                        "rewrite it with `ffmpeg -i FILE -c copy NEW.mp4`."
                    )
                last = max(last, (packet.pts, packet.duration or 0))
            count += 1
        return *last, count


@lru_cache(maxsize=256)
def _probe(path: str, version: tuple[int, int]) -> VideoInfo:
    with _opened(path) as (container, stream):
        trimmed = any(packet.is_discard for _, packet in zip(range(8), container.demux(stream), strict=False))
    with _opened(path) as (container, stream):
        first = next(_decode(container, stream), None)
        if first is None:
            raise DriveLeoError(f"{path} holds no frame that can be decoded; replace it.")
        aspect = float(stream.sample_aspect_ratio or 1)
        width, height = _picture(first, aspect, None).size
        name, codec = container.format.name.split(",")[0], stream.codec_context.codec.canonical_name
        # AVI stores no display times, so those of reordered frames come out scrambled.
        counted = first.pts is None or (name == "avi" and stream.codec_context.has_b_frames)
        rate = float(
            (stream.guessed_rate if name == "avi" else stream.average_rate) or stream.guessed_rate or 25
        )
        tick = stream.time_base
    pts, length, count = _final_packet(path, near_end=not counted and name != "mpegts")
    if not count:  # The file was cut short, and its header promises more than it has.
        pts, length, count = _final_packet(path, near_end=False)
    last = (count - 1) / rate if counted else max(0.0, float((pts - first.pts) * tick))
    duration = last + (1 / rate if counted or not length else float(length * tick))
    origin = None if counted else first.pts
    duration, last = round(duration, 6), round(last, 6)
    return VideoInfo(duration, last, width, height, rate, name, codec, aspect, trimmed, origin)


def _version(path: StrPath) -> tuple[int, int]:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.isfile(path) else (0, 0)


def probe(path: StrPath) -> VideoInfo:
    return _probe(os.fspath(path), _version(path))


def _timed_frames(path: StrPath, start: float) -> Generator[tuple[float, Any], None, None]:
    """Each frame with its time, beginning at or before `start`."""
    info = probe(path)
    margin = 0.0
    while True:
        with _opened(path) as (container, stream):
            seeking = info.origin is not None and start - margin > 0
            if seeking:
                container.seek((info.origin or 0) + int((start - margin) / stream.time_base), stream=stream)
            landed = False
            for index, frame in enumerate(_decode(container, stream)):
                counted = index / info.rate
                time = counted if info.origin is None else float((frame.pts - info.origin) * stream.time_base)
                if seeking and not landed and time > start + TIME_TOLERANCE:
                    break
                landed = True
                yield time, frame
            if landed or not seeking:
                return
        # A seek can overshoot, in MPEG-TS above all: go further back until one lands early enough.
        margin = 2 * margin + 1


def iter_frames(
    path: StrPath, start: float = 0.0, end: float | None = None, *, max_side: int | None = None
) -> Generator[tuple[float, Image.Image], None, None]:
    """Every frame, with its time, from the one on screen at `start` to the one on screen at `end`."""
    aspect = probe(path).pixel_aspect
    with closing(_timed_frames(path, start)) as frames:
        held: tuple[float, Any] | None = None
        for entry in frames:
            if held and entry[0] > start + TIME_TOLERANCE:
                yield held[0], _picture(held[1], aspect, max_side)
            if end is not None and entry[0] > end + TIME_TOLERANCE:
                return
            held = entry
        if held:
            yield held[0], _picture(held[1], aspect, max_side)


def check_time(path: StrPath, time: float) -> None:
    duration = probe(path).duration
    if not 0 <= time <= duration + TIME_TOLERANCE:
        raise DriveLeoError(
            f"{path} lasts {duration:g} s and has no frame at {time:g} s; give a time within it."
        )


def iter_frames_at(
    path: StrPath, times: Sequence[float], max_side: int | None = None
) -> Generator[Image.Image, None, None]:
    """The frame on screen at each of the times, which must rise."""
    info = probe(path)
    for time in times:
        check_time(path, time)
    done = 0
    while done < len(times):
        with closing(_timed_frames(path, times[done])) as frames:
            shown, following = next(frames), next(frames, None)
            for time in times[done:]:
                while following and following[0] <= time + TIME_TOLERANCE:
                    shown, following = following, next(frames, None)
                if following is None and shown[0] < min(time, info.last) - 0.5:
                    raise DriveLeoError(f"{path} can't be decoded past {shown[0]:g} s; replace or trim it.")
                yield _picture(shown[1], info.pixel_aspect, max_side)
                done += 1
                if info.origin is not None and done < len(times) and times[done] - time > _SEEK_BEYOND:
                    break


def frames_at(path: StrPath, times: Iterable[float], *, max_side: int | None = None) -> list[Image.Image]:
    """The frame on screen at each of the times, in the order given."""
    times = list(times)
    rising = sorted(set(times))
    images = dict(zip(rising, iter_frames_at(path, rising, max_side), strict=True))
    return [images[time] for time in times]


def clip_times(end: float, frames: int = CLIP_FRAMES, rate: float = CLIP_RATE) -> list[float]:
    """The times of the clip that ends at `end`. Near the recording's start it has fewer frames."""
    times = (end - back / rate for back in reversed(range(frames)))
    return [round(max(time, 0.0), 3) for time in times if time > -0.5 / rate]


def frame_folder(path: StrPath, folder: StrPath, max_side: int | None = None) -> Path:
    """Where `save_frames` writes. The name changes with the video, so old frames are never reused."""
    identity = repr((os.path.realpath(path), _version(path), max_side))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return Path(os.path.abspath(folder), f"{Path(path).stem[:60]}-{digest}")


def frame_name(time: float) -> str:
    return f"{round(time * 1000):09d}.jpg"


def save_frames(
    path: StrPath,
    times: Iterable[float],
    folder: StrPath,
    *,
    max_side: int | None = None,
    decoder: Decoder = iter_frames_at,
) -> Generator[Frame, None, None]:
    """Write the frames at these times as JPEG, but for those already there, and yield them in time order."""
    target = frame_folder(path, folder, max_side)
    frames = [Frame(os.path.join(target, frame_name(time)), time) for time in sorted(set(times))]
    missing = {frame.time for frame in frames if not os.path.exists(frame.path)}
    with closing(decoder(path, sorted(missing), max_side)) as images:
        for frame in frames:
            if frame.time in missing:
                image = next(images)
                with replacing(frame.path) as partial:
                    image.save(partial, quality=JPEG_QUALITY)
            yield frame


def save_clip(
    path: StrPath,
    end: float | None,
    folder: StrPath,
    *,
    frames: int = CLIP_FRAMES,
    rate: float = CLIP_RATE,
    max_side: int | None = None,
) -> tuple[Frame, ...]:
    """Save the clip that ends at `end`, or else on the last frame, as images under `folder`."""
    end = probe(path).last if end is None else end
    check_time(path, end)
    return tuple(save_frames(path, clip_times(end, frames, rate), folder, max_side=max_side))
