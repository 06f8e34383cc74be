"""The moments of a search. Their scenes stay on disk, and memory holds two numbers for each."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from drive_leo.scenes import Scene, format_scene, parse_scene, scene_folder
from drive_leo.storage.files import replacing


class Moments:
    """Writes clips to a scene file, and reads them back by their place in it.

    `times` says when each clip ends, and `recordings` which places are each recording's.
    """

    def __init__(self, path: Path, clips: Iterable[Scene]) -> None:
        self._path, self._folder, self._offsets = path, scene_folder(path), array("q")
        self.times = array("d")
        self.recordings: dict[str, range] = {}
        with replacing(path) as partial, partial.open("wb") as file:
            for name, scenes in groupby(clips, lambda clip: clip.id.rpartition("@")[0]):
                first = len(self)
                for scene in scenes:
                    self._offsets.append(file.tell())
                    self.times.append(max(frame.time for frame in scene.frames))
                    file.write(format_scene(scene, self._folder).encode() + b"\n")
                self.recordings[name] = range(first, len(self))

    def __len__(self) -> int:
        return len(self.times)

    def read(self, places: Iterable[int]) -> Iterator[Scene]:
        with self._path.open("rb") as file:
            for place in places:
                file.seek(self._offsets[place])
                yield parse_scene(file.readline(), self._folder, f"{self._path}, line {place + 1}")
