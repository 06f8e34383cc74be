"""Saving a frame so that it is whole or absent, since a later run reuses it."""

import io
import os
from typing import Any

from PIL import Image

from drive_leo.storage.files import StrPath, write_bytes

QUALITY = 92
_END_MARKER = b"\xff\xd9"


def save_jpeg(image: Image.Image, path: StrPath, **options: Any) -> None:
    """Encoded in memory, since Pillow overlooks a write that stopped short."""
    image.save(encoded := io.BytesIO(), "JPEG", quality=QUALITY, **options)
    write_bytes(path, encoded.getvalue())


def is_saved(path: StrPath) -> bool:
    """Whether it is there to its end. A machine that lost its power may have left the start alone."""
    try:
        with open(path, "rb") as file:
            file.seek(-len(_END_MARKER), os.SEEK_END)
            return file.read() == _END_MARKER
    except OSError:
        return False
