"""A video file's packets and frames through PyAV, each with its true time or else marked as lost.

FFmpeg steps over damage without a word. It then leaves one picture on screen for the whole stretch or,
where it counts frames to time them, gives every later frame too early a time.
"""

import bisect
import math
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import av
from av.stream import Disposition

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.media.images import check_shape
from drive_leo.storage.files import StrPath

RAW_STREAMS = ("h264", "hevc")
BROADCAST_STREAMS = ("mpegts", "mpeg")
# FFmpeg would also open playlists, which name other files and hosts, and would draw a text file.
_ONLY_VIDEO_FILES = {
    "format_whitelist": ",".join(("mov,matroska,avi,asf,flv", *BROADCAST_STREAMS, *RAW_STREAMS)),
    "protocol_whitelist": "file",
    "resync_size": str(2**31 - 1),  # MPEG-TS would give up 64 kB into a damaged stretch.
}
_COVER_PICTURE = Disposition.attached_pic | Disposition.timed_thumbnails
_HEADER_BYTES = 128  # The most that Matroska or FLV puts between two packets.
_REORDERED, _REORDER_SECONDS = 2, 0.5


class Loss(Enum):
    """What came just before a packet."""

    NONE = auto()
    BYTES = auto()
    BYTES_AND_TIME = auto()


def format_name(container: Any) -> str:
    return str(container.format.name).split(",")[0]


def camera_streams(container: Any) -> list[Any]:
    return [stream for stream in container.streams.video if not stream.disposition & _COVER_PICTURE]


@contextmanager
def opened(path: StrPath, number: int = 0) -> Iterator[tuple[Any, Any]]:
    """The file, and the video stream with that place in it."""
    if not os.path.isfile(path):
        raise DriveLeoError(f"The video {path} does not exist; check the path.")
    remedy = "give a whole MP4, MOV, MKV, WebM, AVI, MPEG, WMV, FLV, H.264 or H.265 file"
    try:
        location = os.path.abspath(path)
        with av.open(location, container_options=_ONLY_VIDEO_FILES, metadata_errors="replace") as container:
            streams = camera_streams(container)
            if number >= len(streams) or (stream := streams[number]).codec_context is None:
                raise DriveLeoError(f"{path} holds no video that can be decoded; {remedy}.")
            if stream.width or stream.height:  # A stream that begins in damage states no size.
                check_shape((stream.width, stream.height), path)
            # With more threads, whether a torn frame is marked as corrupt is a race.
            stream.thread_count = 1
            yield container, stream
    except av.FFmpegError as error:
        reason = error.strerror or first_line(error)
        raise DriveLeoError(f"{path} is not a readable video ({reason}); {remedy}.") from None


def has_avi_index(stream: Any) -> bool:
    """FFmpeg also lists the few packets that it has read, which a true index far outruns."""
    entries = stream.index_entries
    return bool(stream.frames and len(entries) and entries[-1].timestamp >= 0.9 * stream.frames)


def _whole_chunks(path: str, start: int, end: int) -> bool:
    """Whether the bytes between two packets of an AVI are its own padding, sound and indexes."""
    with open(path, "rb") as file:
        while (start := start + start % 2) < end:
            file.seek(start)
            header = file.read(8)
            if not re.fullmatch(rb"JUNK|LIST|RIFF|idx1|ix\d\d|\d\d[a-z]{2}", header[:4]):
                return False
            start += 12 if header[:4] in (b"LIST", b"RIFF") else 8 + int.from_bytes(header[4:], "little")
    return start == end


def _avi_packets(container: Any, stream: Any) -> Iterator[tuple[Any, Loss]]:
    """AVI stores no times. Only its index tells which frame it is that follows a damaged stretch."""
    entries = stream.index_entries if has_avi_index(stream) else []
    shift, end = 0, None
    for packet in _demuxed(container, stream):
        start, loss = packet.pos - 8, Loss.NONE
        place = bisect.bisect_left(entries, start, key=lambda entry: entry.pos)
        if place < len(entries) and entries[place].pos == start:
            before, shift = shift, entries[place].timestamp - packet.dts
            loss = Loss.NONE if shift == before else Loss.BYTES
        elif end is not None and not _whole_chunks(container.name, end, start):
            loss = Loss.BYTES_AND_TIME
        end = packet.pos + packet.size
        packet.pts = packet.dts = packet.dts + shift
        yield packet, loss


def _demuxed(container: Any, *streams: Any) -> Iterator[Any]:
    for packet in container.demux(*streams):
        if packet.size:
            yield packet
        elif packet.dts is None:
            # PyAV ends with an empty packet a stream, and fails on one that began late, as GPS data does.
            return


def packets(container: Any, stream: Any) -> Iterator[tuple[Any, Loss]]:
    name = format_name(container)
    if name == "avi":
        yield from _avi_packets(container, stream)
    elif name in ("matroska", "flv"):
        start, end, loss = None, None, Loss.NONE
        for packet in _demuxed(container):
            if packet.pos is not None:
                loss = Loss.BYTES if end is not None and packet.pos - end > _HEADER_BYTES else loss
                # The packets of a laced block, as sound often is, all give the block's place.
                start, end = packet.pos, (end if end and packet.pos == start else packet.pos) + packet.size
            if packet.stream is stream:
                yield packet, loss
                loss = Loss.NONE
    else:
        yield from ((packet, Loss.NONE) for packet in _demuxed(container, stream))


class Decoding:
    """One pass over a stream, from its next key frame on.

    `origin` is the first frame's timestamp, or None where frames must be counted from the file's start.
    """

    def __init__(self, container: Any, stream: Any, origin: int | None, rate: float) -> None:
        self._container, self._stream, self._origin, self._step = container, stream, origin, 1 / rate
        self._format, self._tick = format_name(container), float(stream.time_base)
        self._unshown: deque[int] = deque()
        self._first_number: int | None = None
        self._lost_before = -1.0
        self._miscounted = False

    def _note_loss(self, packet: Any) -> None:
        if self._origin is None:
            self._miscounted, self._lost_before = True, math.inf
        elif (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self._lost_before = (stamp - self._origin) * self._tick + _REORDER_SECONDS

    def pictures(self) -> Iterator[Any]:
        """What the decoder gives, sound or not. Frames before the first key frame lack their references."""
        key, packet = None, None
        for count, (packet, loss) in enumerate(packets(self._container, self._stream)):
            if loss is Loss.BYTES_AND_TIME:
                return
            if key is None and not packet.is_keyframe:
                continue
            if self._origin is None:
                packet.pts = count if packet.dts is None or self._format in RAW_STREAMS else packet.dts
                self._unshown.append(packet.pts)
            key = key or packet
            if loss is Loss.BYTES or (packet.is_corrupt and self._origin is not None):
                self._note_loss(packet)
            # A broadcast stream's flag is also raised where two whole pieces were joined.
            if not packet.is_corrupt or self._format in BROADCAST_STREAMS:
                yield from self._decoded(packet, packet, key)
        rest = [] if key is None else self._decoded(None, packet, key)
        yield from rest[:-_REORDERED]
        if self._origin is None and self._format == "avi" and not has_avi_index(self._stream):
            self._note_loss(packet)  # It was cut, perhaps before frames that are shown ahead of these.
        yield from rest[-_REORDERED:]

    def _decoded(self, sent: Any, latest: Any, key: Any) -> list[Any]:
        try:
            frames = self._stream.decode(sent)
        except av.FFmpegError:
            self._note_loss(latest)
            return []
        return [frame for frame in frames if frame.pts is None or key.pts is None or frame.pts >= key.pts]

    def _time(self, frame: Any, expected: float) -> float:
        if self._format in RAW_STREAMS or frame.pts is None:
            return expected
        if self._origin is not None:
            return float((frame.pts - self._origin) * self._stream.time_base)
        # Frames come out in the order shown, and a key frame's own number corrects the count.
        number = self._unshown.popleft() if self._unshown else frame.pts
        while frame.key_frame and number < frame.pts and self._unshown:
            number = self._unshown.popleft()
        self._first_number = number if self._first_number is None else self._first_number
        return float((number - self._first_number) * self._stream.time_base)

    def _is_lost(self, expected: float, time: float) -> bool:
        """A pause between frames may be meant, unless bytes went missing or the format has a steady rate."""
        if self._format in (*BROADCAST_STREAMS, "asf") and time - expected > max(1, 3 * self._step):
            return True
        return expected < self._lost_before and time - expected > self._step / 2

    def timed(self, last: float) -> Iterator[tuple[float, Any]]:
        """Each frame with its time. None in a frame's place opens a damaged stretch, up to the next frame.

        `last` is when the file's last frame should appear.
        """
        expected, damaged = None, False
        for frame in self.pictures():
            time = self._time(frame, expected or 0.0)
            expected = time if expected is None else expected
            if frame.is_corrupt or self._miscounted or self._is_lost(expected, time):
                if not damaged:
                    yield min(expected, time), None
                if self._format in RAW_STREAMS:
                    return  # Nothing tells how many frames went missing.
                damaged, self._miscounted = True, False
            damaged = damaged and (frame.is_corrupt or not frame.key_frame)
            if not damaged:
                yield time, frame
            expected = time + self._step
        if expected is not None and not damaged:
            slack = -self._step / 2 if expected < self._lost_before else _REORDER_SECONDS
            if expected < last - slack:
                yield expected, None
