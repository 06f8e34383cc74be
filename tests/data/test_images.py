import numpy as np
import pytest
from PIL import ExifTags, Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import check_image, image_size, read_image
from tests.data.makers import number_of, numbered, write_image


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


@pytest.mark.parametrize("reader", [read_image, check_image])
def test_bad_images_are_refused(tmp_path, reader):
    cut = write_image(tmp_path / "cut.jpg", 5)
    cut.write_bytes(cut.read_bytes()[:-60])
    (tmp_path / "text.jpg").write_text("not a picture")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    faults = {"cut.jpg": "not a readable", "text.jpg": "not a readable", "huge.png": "over 80,000,000 pixels"}
    for name, message in (faults | {"gone.jpg": "does not exist"}).items():
        with pytest.raises(DriveLeoError, match=f"{name}.*{message}"):
            reader(tmp_path / name)
