"""A video's frames at given times. Times are seconds from the first frame, and frames come upright.

Wherever it is taken, `stream` is a place among the file's video streams, of which most files have one.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media import decoding
from drive_leo.media.images import fitted_size
from drive_leo.media.jpeg import is_saved, save_jpeg
from drive_leo.progress import notify
from drive_leo.scenes import Frame
from drive_leo.storage.digests import content_digest, digest_of
from drive_leo.storage.files import StrPath

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".h264", ".264", ".h265", ".265", ".hevc"),
)
CLIP_FRAMES = 5
CLIP_RATE = 1.0

TIME_TOLERANCE = 0.0011  # Matroska rounds times to a millisecond, and so do the names of saved frames.
_SEEK_BEYOND = 5.0  # Decoding on to a nearer time costs less than going back to a key frame.
_LONG_PAUSE = 2.0
_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
DECODING_VERSION = 2  # Raise it when a file's frames change, so that those saved before are not reused.


class Damage(DriveLeoError):
    """A stretch with no sound frames, up to `end` or else the file's. `before` is the frame before's time."""

    def __init__(self, path: StrPath, start: float, end: float | None, before: float | None) -> None:
        until = "its end" if end is None else f"{round(end, 3):g} s"
        super().__init__(
            f"{path} is damaged from {round(start, 3):g} s to {until}; replace it, or use other times."
        )
        self.end, self.before = end, before


Decoder = Callable[[StrPath, Sequence[float], int | None], Generator[Image.Image | Damage, None, None]]


@dataclass(frozen=True)
class VideoInfo:
    """`last` is when the last frame appears and `duration` when it ends. The size is the upright one.

    `origin` is the first frame's timestamp, or None where frames must be counted because their
    timestamps are wrong. `trimmed` means that the file holds hidden frames before its first.
    `promised` is the duration in its header, if it has one, and `streams` counts its video streams.
    `created` is the Unix time of its first frame, if its header says.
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
    seekable: bool = True
    promised: float | None = None
    streams: int = 1
    hdr: bool = False
    created: float | None = None

    @property
    def cut_short(self) -> bool:
        return self.promised is not None and self.promised - self.duration > max(1, 3 / self.rate)


def is_video(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


@lru_cache(maxsize=8)
def _tone_mapper(*formats: object) -> tuple[VideoReformatter, threading.Lock]:
    """FFmpeg takes seconds to build the table that maps one kind of HDR frame to ordinary colours."""
    return VideoReformatter(), threading.Lock()


def _picture(frame: Any, pixel_aspect: float, max_side: int | None) -> Image.Image:
    size = width, height = fitted_size((round(frame.width * pixel_aspect), frame.height), max_side)
    # With more threads than one, the conversion deadlocks in a forked process.
    rgb: dict[str, Any] = {
        "format": "rgb24",
        "width": width,
        "height": height,
        "interpolation": "AREA",
        "threads": 1,
    }
    if frame.color_trc in _HDR_CURVES:
        mapper, lock = _tone_mapper(frame.format.name, frame.width, frame.height, frame.color_trc, size)
        rgb |= {"dst_color_trc": ColorTrc.IEC61966_2_1, "dst_color_primaries": ColorPrimaries.BT709}
        with lock:
            image = Image.fromarray(mapper.reformat(frame, **rgb).to_ndarray())
    else:
        image = Image.fromarray(frame.to_ndarray(**rgb))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _final_packet(path: str, number: int, near_end: bool) -> tuple[int, int, int]:
    """The last frame's timestamp and length, and how many were seen. Headers misstate these."""
    with decoding.opened(path, number) as (container, stream):
        if near_end and container.duration:
            container.seek((container.start_time or 0) + container.duration)
        broadcast = decoding.format_name(container) in decoding.BROADCAST_STREAMS
        last, count = None, 0
        for packet, _ in decoding.packets(container, stream):
            if packet.is_discard or (packet.is_corrupt and not broadcast):
                continue
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                if last and broadcast and not -2 < (stamp - last[0]) * stream.time_base < 60:
                    raise DriveLeoError(
                        f"{path} has a jump in its timestamps, as joined recordings do; "
                        "rewrite it with `ffmpeg -i FILE -c copy NEW.mp4`."
                    )
                last = max(last or (stamp, 0), (stamp, packet.duration or 0))
            count += 1
        stamp, length = last or (0, 0)
        return stamp, length, count


def _raw_rate(path: str, stream: Any, packets: Sequence[Any]) -> float:
    """Asks a decoder of its own, since the file's falls back on 25 where the stream names no rate."""
    decoder: Any = av.CodecContext.create(stream.codec_context.name, "r")
    decoder.thread_count = 1
    for packet in [packet for packet in packets if packet.is_keyframe][:1]:
        decoder.decode(packet)
    if not decoder.framerate:
        raise DriveLeoError(
            f"{path} is a bare stream that does not state its frame rate; "
            "give it one with `ffmpeg -r RATE -i FILE -c copy NEW.mp4`."
        )
    return float(decoder.framerate)


def _promised(container: Any, stream: Any) -> float | None:
    name = decoding.format_name(container)
    if name in (*decoding.BROADCAST_STREAMS, *decoding.RAW_STREAMS):
        return None
    # FFmpeg scales an AVI's duration down to the bytes that are left.
    if ticks := stream.frames if name == "avi" else stream.duration:
        return float(ticks * stream.time_base)
    return float(container.duration / av.time_base) if container.duration else None


def _created(container: Any, length: float | None) -> float | None:
    try:
        moment = datetime.fromisoformat(container.metadata.get("creation_time", ""))
    except ValueError:
        return None
    # Android stamps a file as it closes it.
    early = (length or 0) * ("com.android.version" in container.metadata)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - early


@lru_cache(maxsize=65_536)
def _probe(path: str, number: int, version: tuple[int, ...]) -> VideoInfo:
    with decoding.opened(path, number) as (container, stream):
        name, promised = decoding.format_name(container), _promised(container, stream)
        created = _created(container, promised)
        raw, indexed = name in decoding.RAW_STREAMS, name != "avi" or decoding.has_avi_index(stream)
        opening = [packet for packet, _ in islice(decoding.packets(container, stream), 300 if raw else 8)]
        usual = (stream.guessed_rate if name == "avi" else stream.average_rate) or stream.guessed_rate or 25
        rate = _raw_rate(path, stream, opening) if raw else float(usual)
    with decoding.opened(path, number) as (container, stream):
        first = next(decoding.Decoding(container, stream, 0, rate).pictures(), None)
        if first is None:
            raise DriveLeoError(f"{path} holds no frame that can be decoded; replace it.")
        aspect, tick = float(stream.sample_aspect_ratio or 1), stream.time_base
        codec, streams = stream.codec_context.codec.canonical_name, len(decoding.camera_streams(container))
        # AVI and WMV store no display times, so those of reordered frames come out scrambled.
        counted = raw or first.pts is None or (name in ("avi", "asf") and stream.codec_context.has_b_frames)
    # An MPEG program stream stamps only some frames, and after a seek FFmpeg misplaces the stamps.
    seekable = indexed and not counted and name != "mpeg"
    pts, length, count = _final_packet(path, number, seekable and name not in decoding.BROADCAST_STREAMS)
    if not count:  # The file was cut short, and its header promises more than it has.
        pts, length, count = _final_packet(path, number, near_end=False)
    start = (opening[0].dts or 0) if first.pts is None else first.pts
    last = (count - 1) / rate if raw else max(0.0, float((pts - start) * tick))
    duration = last + (1 / rate if counted or not length else float(length * tick))
    size = (
        Image.new("1", (round(first.width * aspect), first.height)).rotate(first.rotation, expand=True).size
    )
    trimmed, origin = any(packet.is_discard for packet in opening), None if counted else first.pts
    info = VideoInfo(
        *(round(duration, 6), round(last, 6), *size, rate, name, codec, aspect, trimmed, origin),
        *(seekable, promised, streams, first.color_trc in _HDR_CURVES, created),
    )
    if info.cut_short:
        notify(f"{path} was cut short: {duration:.1f} s of the {promised:.1f} s in its header are there.")
    return info


def _version(path: StrPath) -> tuple[int, ...]:
    """A copy may keep a file's size and the time of its last change, but not the rest."""
    if not os.path.isfile(path):
        return ()
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def probe(path: StrPath, stream: int = 0) -> VideoInfo:
    return _probe(os.fspath(path), stream, _version(path))


def _timed_frames(path: StrPath, start: float, number: int) -> Generator[tuple[float, Any], None, None]:
    """Each frame with its time, beginning at or before `start`. None opens a damaged stretch."""
    info = probe(path, number)
    margin = 0.0
    while True:
        with decoding.opened(path, number) as (container, stream):
            seeking = info.seekable and start - margin > 0
            frames, landed = (
                decoding.Decoding(container, stream, info.origin, info.rate).timed(info.last),
                False,
            )
            try:
                if seeking:
                    container.seek(
                        (info.origin or 0) + int((start - margin) / stream.time_base), stream=stream
                    )
            except av.FFmpegError:
                frames = iter(())
            for time, frame in frames:
                if seeking and not landed and (frame is None or time > start + TIME_TOLERANCE):
                    break
                landed = True
                yield time, frame
            if landed or not seeking:
                return
        # A seek can overshoot, in MPEG-TS above all, or fail on damage: go back until one lands well.
        margin = 2 * margin + 1


def _on_screen(
    path: StrPath, start: float, stream: int
) -> Generator[tuple[float, float | None, Any], None, None]:
    """Each frame or `Damage`, after the times at which it appears and, but for the last, gives way."""
    with closing(_timed_frames(path, start, stream)) as frames:
        before, (time, frame) = None, next(frames, (0.0, None))
        for end, following in chain(frames, [(None, None)]):
            yield time, end, Damage(path, time, end, before) if frame is None else frame
            if end is not None:
                before, time, frame = time, end, following


def iter_frames(
    path: StrPath, start: float = 0.0, end: float | None = None, *, max_side: int | None = None
) -> Generator[tuple[float, Image.Image], None, None]:
    """Every frame, with its time, from the one on screen at `start` to the one on screen at `end`.

    A damaged stretch is passed over with a notice.
    """
    aspect = probe(path).pixel_aspect
    with closing(_on_screen(path, start, 0)) as frames:
        for time, until, frame in frames:
            if end is not None and time > end + TIME_TOLERANCE:
                return
            if until is not None and until <= start + TIME_TOLERANCE:
                continue
            if isinstance(frame, Damage):
                notify(str(frame))
            else:
                yield time, _picture(frame, aspect, max_side)


def check_time(path: StrPath, time: float, stream: int = 0) -> None:
    duration = probe(path, stream).duration
    if not 0 <= time <= duration + TIME_TOLERANCE:
        raise DriveLeoError(
            f"{path} lasts {duration:g} s and has no frame at {time:g} s; give a time within it."
        )


def frames_or_damage(
    path: StrPath, times: Sequence[float], max_side: int | None = None, stream: int = 0
) -> Generator[Image.Image | Damage, None, None]:
    """The frame on screen at each of the times, which must rise, or else the damage that it falls in."""
    info = probe(path, stream)
    for time in times:
        check_time(path, time, stream)
    done, named = 0, None
    while done < len(times):
        with closing(_on_screen(path, times[done], stream)) as frames:
            since, until, shown = next(frames)
            while done < len(times):
                time = times[done]
                while until is not None and until <= time + TIME_TOLERANCE:
                    since, until, shown = next(frames)
                if isinstance(shown, Damage):
                    yield shown
                else:
                    if time - since > _LONG_PAUSE and since != named:
                        named = since
                        notify(f"{path} holds one picture from {since:g} s to {until or info.duration:g} s.")
                    yield _picture(shown, info.pixel_aspect, max_side)
                done += 1
                if info.seekable and done < len(times) and times[done] - time > _SEEK_BEYOND:
                    break


def last_time(path: StrPath) -> float:
    """When the last sound frame appears. A recording that lost its power may end in a torn one."""
    info = probe(path)
    if info.promised is not None and not info.cut_short:
        return info.last
    (final,) = frames_or_damage(path, [info.last])
    before = final.before if isinstance(final, Damage) else None
    return before if before is not None and info.last - before < _LONG_PAUSE else info.last


def clip_times(end: float, frames: int = CLIP_FRAMES, rate: float = CLIP_RATE) -> list[float]:
    """The times of the clip that ends at `end`. Near the recording's start it has fewer frames."""
    times = (end - back / rate for back in reversed(range(frames)))
    return [round(max(time, 0.0), 3) for time in times if time > -0.5 / rate]


def frame_folder(
    path: StrPath, folder: StrPath, max_side: int | None = None, stream: int = 0, *, lasting: bool = True
) -> Path:
    """Where a file's frames are saved. The name changes with the file, so old frames are never reused.

    A `lasting` name follows the file's content, which takes reading it, and so survives a `touch`.
    """
    readable = os.path.isfile(path) and os.access(path, os.R_OK)
    source = content_digest(path) if lasting and readable else _version(path)
    digest = digest_of([os.path.realpath(path), source, max_side, stream, DECODING_VERSION])
    return Path(os.path.abspath(folder), f"{Path(path).stem[:60]}-{digest[:8]}")


def frame_name(time: float) -> str:
    return f"{round(time * 1000):09d}.jpg"


def save_frames_or_damage(
    path: StrPath, times: Iterable[float], target: Path, max_side: int | None, decoder: Decoder
) -> Generator[Frame | Damage, None, None]:
    """Like `save_frames`, but straight into `target`, and going on past damage."""
    frames = [Frame(os.path.join(target, frame_name(time)), time) for time in sorted(set(times))]
    missing = {frame.time for frame in frames if not is_saved(frame.path)}
    with closing(decoder(path, sorted(missing), max_side)) as images:
        for frame in frames:
            image = next(images) if frame.time in missing else None
            if isinstance(image, Image.Image):
                save_jpeg(image, frame.path)
            yield image if isinstance(image, Damage) else frame


def save_frames(
    path: StrPath, times: Iterable[float], folder: StrPath, *, lasting: bool = False
) -> Generator[Frame, None, None]:
    """Write the frames at these times as JPEG, but for those already there, and yield them in time order."""
    target = frame_folder(path, folder, lasting=lasting)
    with closing(save_frames_or_damage(path, times, target, None, frames_or_damage)) as frames:
        for frame in frames:
            if isinstance(frame, Damage):
                raise frame
            yield frame


def save_clip(
    path: StrPath, end: float | None, folder: StrPath, *, frames: int = CLIP_FRAMES, lasting: bool = False
) -> tuple[Frame, ...]:
    """Save the clip that ends at `end`, or else on the last frame, as images under `folder`."""
    end = last_time(path) if end is None else end
    check_time(path, end)
    return tuple(save_frames(path, clip_times(end, frames), folder, lasting=lasting))
