import struct

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from hitfast import InputError
from hitfast.data.files import image_files
from hitfast.data.images import decode, square
from tests.real_data import real_data
from tests.tiny import picture


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("at_least", [None, 32])
def test_a_sideways_photograph_is_turned(tmp_path, suffix, at_least):
    upright, exif = picture(size=(300, 600)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{suffix}", exif=exif)
    image, full_size, _ = decode(tmp_path / f"a.{suffix}", at_least=at_least)
    assert full_size == (300, 600)
    assert decode(image).full_size == image.size  # and only once
    assert image.width == (75 if at_least and suffix == "jpg" else 300)
    assert distance(image, upright.resize(image.size)) < 4


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert np.array(decode(tmp_path / f"a.{suffix}").image)[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


def test_transparency_is_laid_over_white():
    palette = Image.new("P", (1, 1))
    palette.info["transparency"] = 0
    assert decode(palette).image.getpixel((0, 0)) == (255, 255, 255)
    assert decode(Image.new("RGBA", (1, 1), (255, 0, 0, 128))).image.getpixel((0, 0)) == (255, 127, 127)


def test_square_keeps_the_centre_undistorted():
    wide = Image.new("RGB", (300, 100), "red")
    wide.paste("blue", (90, 0, 210, 100))
    assert (square(wide, 32) == torch.tensor([0, 0, 255])).all()


def test_a_bright_signed_tensor_takes_its_range():
    bright = torch.full((3, 2, 2), 0.6)
    assert decode(bright).image.getpixel((0, 0)) == (153,) * 3
    assert decode(bright, value_range=(-1, 1)).image.getpixel((0, 0)) == (204,) * 3
    for values in (bright * 255, bright * torch.nan):
        with pytest.raises(InputError, match="values run from"):
            decode(values)


def test_unreadable_files_are_named(tmp_path):
    picture(size=(200, 200)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1000])
    (tmp_path / "empty.png").touch()
    for name, cause in [("cut.jpg", "truncated"), ("empty.png", "is empty"), ("gone.png", "No such file")]:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            decode(tmp_path / name)


def test_unusual_real_files():
    folder = real_data("odd-images")
    images = {path: decode(path).image for path in image_files(folder)}
    assert len(images) == 50
    assert {image.mode for image in images.values()} == {"RGB"}
    turned = [path for path in images if path.parent.name == "exif-orientation"]
    assert [distance(images[path], ImageOps.exif_transpose(Image.open(path))) for path in turned] == [0] * 8
    deep = [np.mean(image) for path, image in images.items() if path.name.endswith("0g16.png")]
    assert 60 < min(deep) <= max(deep) < 220


def test_a_malformed_tag_does_not_hide_the_orientation(tmp_path):
    # Orientation 6, and a horizontal resolution given as text.
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 4, b"abc")
    picture(size=(30, 20)).save(
        tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    )
    assert decode(tmp_path / "a.jpg").image.size == (20, 30)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # pytest drops our own filter
def test_the_pixel_limit_is_above_a_200_megapixel_photograph_and_leaves_pillows_own(tmp_path):
    usual = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    image, full_size, _ = decode(tmp_path / "a.jpg", at_least=128)
    assert (image.size, image.getpixel((5, 5)), full_size) == ((2040, 1530), (90, 90, 90), (16320, 12240))
    for side in (16_000, 60_000):
        (tmp_path / "b.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))
        with pytest.raises(InputError, match=r"b\.pgm.* over the limit of 250 megapixels"):
            decode(tmp_path / "b.pgm")
    assert usual == Image.MAX_IMAGE_PIXELS


def test_a_large_file_of_any_format_is_reduced_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("hitfast.data.images._LARGE_PIXELS", 1000)
    picture(size=(600, 400)).save(tmp_path / "a.png")
    image, full_size, _ = decode(tmp_path / "a.png", at_least=25)
    assert (image.size, full_size) == ((150, 100), (600, 400))
    assert decode(tmp_path / "a.png").image.size == (600, 400)


def test_heic_is_read_upright_or_its_plug_in_is_named(tmp_path, monkeypatch):
    (tmp_path / "other.heic").write_bytes(bytes(100))
    monkeypatch.setattr("hitfast.data.images._READS_HEIC", False)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        decode(tmp_path / "other.heic")
    pytest.importorskip("pillow_heif")
    upright, exif = picture(size=(64, 128)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.heic", exif=exif.tobytes(), quality=95)
    image, full_size, _ = decode(tmp_path / "a.heic", at_least=32)
    assert full_size == (64, 128)
    assert distance(image, upright) < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_at_a_fraction_does_not_shift_the_picture(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (16, 24), dtype=np.uint8)
    Image.fromarray(noise).resize((385, 257)).save(file := tmp_path / "a.jpg", exif=exif)  # 8 divides neither side
    whole = decode(file).image
    assert (square(file, 16).float() - square(whole, 16)).abs().max() <= 10
    assert np.abs(np.array(decode(file, at_least=16).resized((20, 20)), int) - whole.resize((20, 20))).max() <= 10
