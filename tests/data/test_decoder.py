import sys

import pytest
import torch
from PIL import ExifTags, Image
from torch import from_dlpack

from hitfast import InputError
from hitfast.data import decoder
from hitfast.data.catalog import read_catalog
from hitfast.data.checking import ImageFile
from hitfast.data.images import square
from tests import tiny
from tests.real_data import real_data

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def dali_device(request):
    pytest.importorskip("nvidia.dali")
    return torch.device(request.param)


@pytest.fixture
def by_pillow(monkeypatch):
    """The files that DALI did not decode."""
    seen, usual = [], decoder._square_or_error
    monkeypatch.setattr(decoder, "_square_or_error", lambda file, size: seen.append(str(file)) or usual(file, size))
    return seen


def assert_as_pillow(examples, device, size):
    pixels, leaves = decoder.read_squares(examples, size, device, "dali")
    assert (pixels.device.type, leaves.tolist()) == (device.type, [leaf for _, leaf in examples])
    gaps = (pixels.cpu().float() - torch.stack([square(file, size) for file, _ in examples])).abs()
    assert gaps.mean((1, 2, 3)).max() < 2


def test_dali_follows_the_decoding_rule(tmp_path, dali_device, by_pillow):
    tiny.write_tree(tmp_path, ["jpeg", "other"], each=0)
    for i in range(70):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = i % 10
        image = tiny.picture(i, (30 + 2 * i, 120 - i)).convert("L" if i % 7 == 0 else "RGB")
        image.save(tmp_path / f"jpeg/{i}.jpg", exif=exif, progressive=i % 3 == 0, subsampling=i % 3)
    for mode, kind in [("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF")]:
        tiny.picture().convert(mode).save(tmp_path / f"other/{kind}.jpg", kind)
    tiny.picture().save(tmp_path / "other/rgb.jpg", keep_rgb=True)
    assert_as_pillow(read_catalog(tmp_path, 0).train, dali_device, 48)
    assert sorted(by_pillow) == sorted(map(str, (tmp_path / "other").iterdir()))


def test_dali_on_unusual_real_files(dali_device, by_pillow):
    assert_as_pillow(read_catalog(real_data("odd-images"), 0).train, dali_device, 128)
    assert len(by_pillow) < 40


def test_dali_outlives_files_that_go_bad(tmp_path, dali_device, by_pillow):
    tiny.write_tree(tmp_path, ["a", "b"], each=0)
    files = [tmp_path / name for name in ("a/cut.jpg", "a/gone.jpg", "a/good.jpg", "b/garbled.jpg")]
    for file in files:
        tiny.picture(size=(200, 200)).save(file)
    sources = [source for source, _ in read_catalog(tmp_path).train]
    content = files[0].read_bytes()
    files[0].write_bytes(content[:1500])
    files[1].unlink()
    files[3].write_bytes(content[:3] + bytes(len(content) - 5) + content[-2:])
    reader = decoder.Decoder(32, dali_device, "dali")
    for _ in range(4):  # so that a thread meets its pipeline again
        pixels, failures = reader.submit(sources).result()
        assert sorted(failures) == [0, 1, 3]
        assert (pixels[2].cpu().float() - square(files[2], 32)).abs().mean() < 2
    by_pillow.clear()
    tiny.picture().save(new := tmp_path / "new.jpg")
    assert not reader.submit([ImageFile(str(new), new.stat().st_size, 40, 40)]).result().failures
    assert not by_pillow


def fail(*_, **__):
    raise RuntimeError("no nvJPEG")


@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [("nvidia.dali.Pipeline.run", fail, "no nvJPEG"), ("torch.from_dlpack", lambda x: from_dlpack(x).flip(3), "card")],
)
def test_pillow_takes_over_from_a_dali_that_cannot_decode(tmp_path, monkeypatch, caplog, target, fault, cause):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr(target, fault)
    tiny.picture().save(file := tmp_path / "a.jpg")
    reader = decoder.Decoder(32, CPU, "dali")
    reader._insists = False  # as by default on a GPU
    pixels, failures = reader.submit([ImageFile(str(file), file.stat().st_size, 40, 40)]).result()
    assert (failures, reader.name) == ({}, "Pillow")
    assert torch.equal(pixels[0], square(file, 32))
    assert cause in caplog.text


def test_an_unreadable_file_is_left_out_with_its_label(tmp_path, caplog):
    examples = read_catalog(tiny.write_tree(tmp_path, ["a", "b"])).train
    (tmp_path / "a/1.png").unlink()
    pixels, leaves = decoder.read_squares(examples, 32)
    assert leaves.tolist() == [1, 2, 2]
    assert torch.equal(pixels[1], square(tmp_path / "b/0.png", 32))
    assert "1.png" in caplog.text


def test_a_dali_that_does_not_load_is_an_error_only_if_it_was_asked_for(monkeypatch, caplog):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setitem(sys.modules, "hitfast.data.dali", None)
    assert decoder.Decoder(32, torch.device("cuda:0")).name == "Pillow"
    assert "DALI does not work here" in caplog.text
    with pytest.raises(InputError, match="DALI does not work here"):
        decoder.Decoder(32, CPU, "dali")
