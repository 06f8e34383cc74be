"""The frames that a sample shows: its files found, and each given its camera and its time."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import image_size
from drive_leo.scenes import Frame, Recording
from drive_leo.storage.files import StrPath, write_bytes

from ..common.named_media import PictureClock, cameras_of, find_media, is_one_video, is_picture, video_frames
from ..common.paths import Root
from .labels import Labelled, described_cameras
from .media import Media

# ms-swift also takes bare base64, which is known by how a JPEG or a PNG begins.
_INLINE = re.compile(r"data:image/([a-z]+);base64,|(?=/9j/4)|(?=iVBORw0KGgo)")


@dataclass(frozen=True)
class Shown:
    """`frames` are in the sample's order. They are `guessed` where nothing told their times."""

    frames: tuple[Frame, ...]
    recording: Recording | None = None
    guessed: bool = False


class Finder:
    """`cameras` are the user's, for each moment's pictures in their order."""

    def __init__(self, source: StrPath, root: StrPath | None, out: Path, cameras: Sequence[str]) -> None:
        self.folder, self._out, self._cameras = os.path.realpath(Path(source).parent), out, list(cameras)
        self.root = Root(root or self.folder)
        self._drivelm_root = self.root if root else Root(os.path.dirname(self.folder))
        # Samples of one scene tend to follow one another.
        self._paths = lru_cache(maxsize=256)(self._find)
        self._cameras_of = lru_cache(maxsize=256)(cameras_of)
        self._frames = lru_cache(maxsize=256)(PictureClock().frames)
        self._cut = lru_cache(maxsize=256)(video_frames)

    def _unpacked(self, name: str, start: re.Match[str]) -> str:
        """A picture that the file itself holds is saved."""
        try:
            content = base64.b64decode(name[start.end() :])
        except ValueError:
            raise DriveLeoError("a picture's base64 text is damaged; write it again.") from None
        image_size("a picture in base64", content)
        suffix = start[1] or ("jpeg" if name.startswith("/") else "png")
        path = self._out / "frames" / f"{hashlib.sha256(content).hexdigest()[:20]}.{suffix}"
        write_bytes(path, content)
        return str(path)

    def _find(self, names: tuple[str, ...], drivelm: bool) -> tuple[str, ...]:
        root = self._drivelm_root if drivelm else self.root
        bases = list(dict.fromkeys([self.folder, root.folder, os.path.join(self.folder, "images")]))
        paths: list[str] = []
        for name in names:
            if start := _INLINE.match(name):
                paths.append(self._unpacked(name, start))
            else:
                paths += [root.require_nuscenes(bases, name)] if drivelm else find_media(root, bases, name)
        return tuple(paths)

    def _chosen(self, count: int) -> list[str] | None:
        if self._cameras and count % len(self._cameras):
            raise DriveLeoError(
                f"--cameras names {len(self._cameras)}, but it has {count} pictures; give each moment all."
            )
        return self._cameras * (count // len(self._cameras)) if self._cameras else None

    def shown(self, media: Media, labels: Labelled, text: str, drivelm: bool) -> Shown:
        """`labels` were read from `text`, which holds the placeholders."""
        paths = self._paths(media.names, drivelm)
        # What a sample calls its video is one, whatever its suffix, unless it is a picture.
        if is_one_video(paths) or (media.clip and len(paths) == 1 and not is_picture(paths[0])):
            frames, recording = self._cut(paths[0], self._out / "frames", stretch=media.stretch)
            camera = (*(media.cameras or labels.cameras or ()), frames[0].camera)[0]
            return Shown(tuple(replace(frame, camera=camera) for frame in frames), recording)
        if not paths:
            return Shown(())
        named = [one for one in (media.cameras, labels.cameras) if one and len(one) in (1, len(paths))]
        cameras = self._chosen(len(paths)) or (named[0] if named else self._cameras_of(paths))
        if cameras and len(cameras) == 1:
            cameras = list(cameras) * len(paths)
        if not cameras and len(paths) > 1 and not media.clip:
            cameras = described_cameras(text, len(paths))
        if labels.cameras and len(set(labels.cameras)) > 1 and not cameras:
            raise DriveLeoError(
                f"its text names the cameras of {len(labels.cameras)} pictures, but it has {len(paths)}; "
                "give each its tag."
            )
        made, timed = self._frames(paths, tuple(cameras or ()), media.step)
        seconds = media.seconds or labels.seconds
        if seconds and len(seconds) == len(paths):
            # Cameras fire a little apart, so a moment is at the time of its first picture.
            exact = len(set(seconds)) < len(seconds) or len({frame.camera for frame in made}) == 1
            first = {frame.time: time for frame, time in reversed(list(zip(made, seconds, strict=True)))}
            times = seconds if exact or not media.seconds else [first[frame.time] for frame in made]
            made = [replace(f, time=round(t - min(times), 3)) for f, t in zip(made, times, strict=True)]
            timed = True
        return Shown(tuple(made), guessed=not timed)
