"""Reading any still image as upright 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.files import StrPath
from drive_leo.scenes import FRONT_CAMERA

MAX_PIXELS = 80_000_000
# Pillow knows dozens more, and hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True, eq=False)
class Picture:
    """A frame that is in memory: an upright RGB image. `path` only names it in messages."""

    image: Image.Image
    time: float = 0.0
    camera: str = FRONT_CAMERA
    path: str = "a picture in memory"


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    too_large = f"{path} has over {MAX_PIXELS:,} pixels; scale it down."
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DriveLeoError(too_large)
            yield image
    except FileNotFoundError:
        raise DriveLeoError(f"The image {path} does not exist; check the path.") from None
    except Image.DecompressionBombError:
        raise DriveLeoError(too_large) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise DriveLeoError(f"{path} is not a readable image ({first_line(error)}); replace it.") from None


def image_size(path: StrPath) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_image(path: StrPath) -> Image.Image:
    with _opened(path) as image:
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values, which turns the picture white.
        upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    return upright.convert("RGB")


def check_image(path: StrPath) -> None:
    """Decode all of an image, as cheaply as its format allows."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def fitted_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    """The size with the same shape whose longer side is at most `max_side`. It never grows."""
    scale = min(1.0, max_side / max(size)) if max_side else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
