"""The only pictures and videos that the server gives out: previews, made when first asked for."""

import hmac
import io
import secrets
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from drive_leo.media import preview
from drive_leo.scenes import Frame, Scene

SMALL, MEDIUM, LARGE = 240, 640, 2048
MAX_LINKS = 20_000
MAX_VIDEO_BYTES = 2**30


@dataclass
class _Link:
    make: Callable[[], bytes | Path]
    making: threading.Lock = field(default_factory=threading.Lock)


class Media:
    """A link names no path and cannot be guessed, and what it gives was decoded and encoded again here."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="drive-leo-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self._secret = secrets.token_bytes(32)
        self._lock = threading.Lock()
        self._links: OrderedDict[str, _Link] = OrderedDict()
        self._videos: OrderedDict[Path, int] = OrderedDict()

    def picture(self, frame: Frame, side: int) -> str:
        return self.image((frame.path, side), partial(preview.thumbnail, frame.path, side))

    def image(self, subject: object, make: Callable[[], Image.Image]) -> str:
        """`subject` tells this picture from every other."""
        return self._link(self._name(subject, ".jpg"), lambda: _jpeg(make()))

    def video(self, scene: Scene) -> str:
        name = self._name((scene.frames, scene.recording), ".mp4")
        return self._link(name, partial(self._scene_video, scene, self.folder / name))

    def written(self, video: Path) -> str:
        """A link to a preview that its owner wrote, and will delete."""
        return self._link(self._name(video, ".mp4"), lambda: video)

    def fetch(self, name: str) -> bytes | Path | None:
        """A picture's bytes or a video's file; None if no page was given this link."""
        if (link := self._links.get(name)) is None:
            return None
        with link.making:
            return link.make()

    def close(self) -> None:
        self._temporary.cleanup()

    def _name(self, subject: object, suffix: str) -> str:
        return hmac.digest(self._secret, ascii(subject).encode(), "sha256").hex()[:32] + suffix

    def _link(self, name: str, make: Callable[[], bytes | Path]) -> str:
        with self._lock:
            self._links.setdefault(name, _Link(make))
            self._links.move_to_end(name)
            if len(self._links) > MAX_LINKS:
                self._links.popitem(last=False)
        return f"media/{name}"

    def _scene_video(self, scene: Scene, path: Path) -> Path:
        if not path.exists():
            preview.write_scene_video(scene, path)
        with self._lock:
            self._videos[path] = path.stat().st_size
            self._videos.move_to_end(path)
            while len(self._videos) > 1 and sum(self._videos.values()) > MAX_VIDEO_BYTES:
                self._videos.popitem(last=False)[0].unlink(missing_ok=True)
        return path


def _jpeg(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return encoded.getvalue()
