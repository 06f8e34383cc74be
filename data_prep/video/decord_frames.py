"""Decoding with decord, for the kinds of video that it reads rightly."""

import importlib.util
import os
from collections.abc import Generator, Sequence

import numpy as np
from PIL import Image

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.media.images import fitted_size
from drive_leo.media.video import TIME_TOLERANCE, probe
from drive_leo.storage.files import StrPath


def require_decord() -> None:
    if importlib.util.find_spec("decord") is None:
        raise DriveLeoError("decord is not installed; run `pip install 'drive-leo[decord]'`, or use PyAV.")


def refuse_misread(path: StrPath) -> None:
    info = probe(path)
    kinds = {
        "MPEG-TS": info.container == "mpegts",
        "H.264, or reordered frames, in AVI": info.container == "avi"
        and (info.codec == "h264" or info.origin is None),
        "a file trimmed without re-encoding": info.trimmed,
        "AV1": info.codec == "av1",
        "in a rare container": info.container not in ("mov", "matroska", "avi"),
        "a file with several video streams": info.streams > 1,
        "HDR": info.hdr,
        "cut short": info.cut_short,
    }
    for kind, found in kinds.items():
        if found:
            raise DriveLeoError(f"{path} is {kind}, which decord misreads; use --decoder pyav.")


def decord_frames_at(
    path: StrPath, times: Sequence[float], max_side: int | None
) -> Generator[Image.Image, None, None]:
    import decord

    info = probe(path)
    size = fitted_size((info.width, info.height), max_side)
    try:
        reader = decord.VideoReader(os.path.abspath(path), num_threads=1)
        starts = reader.get_frame_timestamp(range(len(reader)))[:, 0].astype(np.float64)
        if abs(starts[-1] - starts[0] - info.last) > 0.5 or (np.diff(starts) > max(1, 4 / info.rate)).any():
            raise DriveLeoError(f"{path} has a gap in its frames, which decord misreads; use --decoder pyav.")
        for index in np.searchsorted(starts - starts[0], np.add(times, TIME_TOLERANCE), side="right") - 1:
            yield Image.fromarray(reader[int(index)].asnumpy()).resize(size, Image.Resampling.BOX)
    except (decord.DECORDError, RuntimeError) as error:
        raise DriveLeoError(f"decord can't read {path} ({first_line(error)}); use --decoder pyav.") from None
