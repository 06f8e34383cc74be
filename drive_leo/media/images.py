"""Reading any still image as upright 8-bit RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.scenes import FRONT_CAMERA
from drive_leo.storage.files import StrPath

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200
"""Of the longer side to the shorter. Resizing takes memory for each row and column, however short."""
# Pillow knows dozens more, and hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "HEIF")
_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True, eq=False)
class Picture:
    """A frame that is in memory: an upright RGB image. `path` only names it in messages."""

    image: Image.Image
    time: float = 0.0
    camera: str = FRONT_CAMERA
    path: str = "a picture in memory"


def _open_heif(*arguments: Any) -> ImageFile.ImageFile:
    """The library is loaded only for those who have such pictures."""
    from pi_heif import HeifImageFile

    image: ImageFile.ImageFile = HeifImageFile(*arguments)
    return image


Image.register_open("HEIF", _open_heif, lambda start: start[4:8] == b"ftyp")


def check_shape(size: tuple[int, int], name: StrPath) -> None:
    """Refuse, before it is decoded, a picture or a video's frame that no camera takes."""
    width, height = size
    if width * height > MAX_PIXELS:
        raise DriveLeoError(f"{name} has over {MAX_PIXELS:,} pixels; scale it down.")
    if min(size) < 1 or max(size) > MAX_ASPECT * min(size):
        raise DriveLeoError(
            f"{name} is {width:,} × {height:,} px; give one with no side over {MAX_ASPECT} times the other."
        )


@contextmanager
def _opened(path: StrPath, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as image:
            check_shape(image.size, path)
            yield image
    except FileNotFoundError:
        raise DriveLeoError(f"The image {path} does not exist; check the path.") from None
    except Image.DecompressionBombError:
        raise DriveLeoError(f"{path} has over {MAX_PIXELS:,} pixels; scale it down.") from None
    except UnidentifiedImageError:
        kinds = "JPEG, PNG, WebP, HEIC, BMP, TIFF or GIF"
        raise DriveLeoError(f"{path} is not a readable image (it is no {kinds}); replace it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise DriveLeoError(f"{path} is not a readable image ({first_line(error)}); replace it.") from None


def image_size(path: StrPath, content: bytes | None = None) -> tuple[int, int]:
    """The upright width and height, from the header alone. `content` is as for `read_image`."""
    with _opened(path, content) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_image(path: StrPath, content: bytes | None = None) -> Image.Image:
    """With `content`, those bytes are decoded, no file is opened, and `path` only names them in messages."""
    with _opened(path, content) as image:
        deep = image.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in image.tile)
        deep = deep and image.format in ("PNG", "TIFF")
        # The picture is ours alone, and a copy of a large one is hundreds of megabytes.
        ImageOps.exif_transpose(image, in_place=True)
        upright = _rgb(image)
        # Pillow keeps only the high bytes of 16-bit colour, which a sensor of fewer bits hardly reaches.
        if deep and np.max(upright.getextrema()) < 64:
            import cv2

            stored = np.fromfile(path, np.uint8) if content is None else np.frombuffer(content, np.uint8)
            if (values := cv2.imdecode(stored, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)) is not None:
                return _eight_bits(values[..., ::-1])
        return upright


def _eight_bits(values: NDArray[Any]) -> Image.Image:
    """Cameras store 10, 12 or 14 bits in 16 and don't say so. The depth is the least that fits."""
    if values.dtype.kind != "u":
        values = np.nan_to_num(values).clip(0, 65535)
    if values.dtype.kind == "f" and values.max() <= 1:
        values = values * 255
    depth = next(bits for bits in _SENSOR_DEPTHS if values.max() < 2**bits)
    eight = np.empty(values.shape, np.uint8)
    np.right_shift(values.astype(np.uint16, copy=False), depth - 8, out=eight, casting="unsafe")
    return Image.fromarray(eight)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns the picture white.
        image = _eight_bits(np.asarray(image))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright_rgb(image: Image.Image) -> Image.Image:
    """A copy."""
    return _rgb(ImageOps.exif_transpose(image))


def check_image(path: StrPath) -> None:
    """Decode all of an image, as cheaply as its format allows."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def fitted_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    """The size with the same shape whose longer side is at most `max_side`. It never grows."""
    scale = min(1.0, max_side / max(size)) if max_side else 1.0
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
