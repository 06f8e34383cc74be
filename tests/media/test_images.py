import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import check_image, image_size, read_image
from tests.data_prep.makers import FIXTURES, number_of, numbered, write_image


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "CMYK", "16-bit", "turned"])
def test_any_kind_of_image_comes_upright_in_rgb(tmp_path, mode):
    image, exif = Image.fromarray(numbered(357)), Image.Exif()
    path = tmp_path / ("rue é 1.jpg" if mode in ("CMYK", "turned") else "rue é 1.png")
    if mode == "16-bit":
        image = Image.fromarray(numbered(357)[..., 0].astype(np.uint16) * 257)
    elif mode == "turned":
        image, exif[ExifTags.Base.Orientation] = image.rotate(90, expand=True), 6
    else:
        image = image.convert(mode)
    image.save(path, exif=exif)
    read = read_image(path)
    assert (read.mode, read.size, image_size(path), number_of(read)) == ("RGB", (160, 64), (160, 64), 357)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["grey.tif", "grey.png", "grey.pgm", "colour.png", "colour.tif"])
def test_a_sensors_bits_fill_the_range(tmp_path, name, bits):
    shown = numbered(357)[..., 0] if "grey" in name else numbered(357) // np.array([1, 2, 4], np.uint8)
    stored = shown.astype(np.uint16) << bits - 8
    cv2.imwrite(str(tmp_path / name), stored if "grey" in name else stored[..., ::-1])
    assert np.array_equal(read_image(tmp_path / name), Image.fromarray(shown).convert("RGB"))


def test_light_from_zero_to_one_is_visible(tmp_path):
    Image.fromarray(numbered(357)[..., 0].astype(np.float32) / 255).save(tmp_path / "a.tif")
    assert number_of(read_image(tmp_path / "a.tif")) == 357


def test_heic_comes_upright():
    path = FIXTURES / "turned-357.heic"
    check_image(path)
    assert (image_size(path), number_of(read_image(path))) == ((160, 64), 357)


def test_bytes_are_decoded_and_no_file_is_opened(tmp_path):
    named, content = write_image(tmp_path / "a.png", 1), write_image(tmp_path / "b.png", 2).read_bytes()
    assert (number_of(read_image(named, content)), image_size("sent", content)) == (2, (160, 64))
    with pytest.raises(DriveLeoError, match="not a readable"):
        read_image(named, b"")


def read_bytes(path):
    return read_image(path.name, path.read_bytes()) if path.exists() else read_image(path)


@pytest.mark.parametrize("reader", [read_image, check_image, read_bytes])
def test_bad_images_are_refused(tmp_path, reader):
    cut = write_image(tmp_path / "cut.jpg", 5)
    cut.write_bytes(cut.read_bytes()[:-60])
    (tmp_path / "text.jpg").write_text("not a picture")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "cut.heic").write_bytes((FIXTURES / "turned-357.heic").read_bytes()[:-60])
    Image.new("1", (100_000, 1)).save(tmp_path / "line.png")
    faults = {
        "line.png": "100,000 × 1 px",
        "cut.heic": "not a readable",
        "cut.jpg": "not a readable",
        "text.jpg": "not a readable",
        "huge.png": "over 80,000,000 pixels",
    }
    for name, message in (faults | {"gone.jpg": "does not exist"}).items():
        with pytest.raises(DriveLeoError, match=f"{name}.*{message}"):
            reader(tmp_path / name)
