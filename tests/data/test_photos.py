import pytest
import torch

from hitfast import InputError
from hitfast.data.files import RUN_MARKER, list_folder
from hitfast.data.photos import Sampler, load_photos
from tests import tiny
from tests.real_data import real_data

CPU = torch.device("cpu")


def categories(labelled):
    return sorted({"/".join(category) for _, category in labelled})


def test_clutter_is_no_category(tmp_path):
    tiny.write_tree(tmp_path, ["cat", "big dog/柴犬", ".cache", "__MACOSX/cat", "runs/a/samples"])
    (tmp_path / "runs/a" / RUN_MARKER).touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat/notes.txt").touch()
    (tmp_path / "cat/._0.png").touch()
    (tmp_path / "cat/0.png").rename(tmp_path / "cat/0.PNG")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "cat/above").symlink_to(tmp_path.parent)
    (tmp_path / "linked").symlink_to(tmp_path / "cat")
    listing = list_folder(tmp_path)
    assert categories(listing.train) == ["big dog/柴犬", "cat", "linked"]
    assert len(listing.train) == 6


@pytest.mark.parametrize(
    ("folders", "train", "held_out"),
    [
        (["train/a", "train/b", "test/a"], ["a", "b"], ["a"]),
        (["Train/a", "Train/b"], ["a", "b"], []),
        (["train/a", "train/b", "val/b", "extra"], ["a", "b"], ["b"]),
        (["train", "bus"], ["bus", "train"], []),
    ],
)
def test_splits(tmp_path, folders, train, held_out):
    listing = list_folder(tiny.write_tree(tmp_path, folders))
    assert (categories(listing.train), categories(listing.held_out)) == (train, held_out)


def test_an_unreadable_file_is_named_and_skipped(tmp_path, caplog):
    tiny.write_tree(tmp_path, ["a", "b"])
    clean = load_photos(tmp_path, 32, CPU)
    (tmp_path / "a/00.jpg").write_text("not an image")
    photos = load_photos(tmp_path, 32, CPU)
    assert "00.jpg" in caplog.text
    assert torch.equal(photos.pixels, clean.pixels)
    assert photos.leaves.tolist() == [1, 1, 2, 2]


def test_a_dataset_has_one_value_range():
    data = [(torch.full((3, 8, 8), value), path) for value, path in [(-1.0, ("a", "x")), (0.6, "b")]]
    photos = load_photos(data, 32, CPU)
    assert photos.pixels[:, 0, 0, 0].tolist() == [0, 204]
    assert photos.tree.leaf_paths == ["a/x", "b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("no/such/folder", "does not exist"),
        ([(tiny.picture(), 3)], r"item 0 .* \(image, category path\)"),
        ([(torch.zeros(5), "a")], "item 0 .* shape"),
        (42, "folder or a dataset"),
        ([(tiny.picture(), "a")] * 10**6, "limit is half of memory"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(InputError, match=message):
        load_photos(data, 1024, CPU)


@pytest.mark.parametrize(("balanced", "share"), [(True, 0.5), (False, 0.1)])
def test_batches_are_labelled_mirrored_and_balanced(balanced, share):
    left_lit = torch.tensor([[255, 0], [255, 0]], dtype=torch.uint8)
    photos = load_photos([(left_lit, "rare")] + [(left_lit * 0, "usual")] * 9, 2, CPU)
    images, leaves = Sampler(photos, balanced, CPU).draw(4000, torch.Generator().manual_seed(0))
    rare = leaves == photos.tree.find("rare")
    assert torch.equal(rare, images.amax((1, 2, 3)) == 1)
    assert rare.float().mean() == pytest.approx(share, abs=0.03)
    assert images[rare, 0, 0, 0].mean() == pytest.approx(0, abs=0.15)


def test_real_photographs():
    photos = load_photos(real_data("pets-heads"), 32, CPU)
    assert photos.pixels.shape == (1772, 32, 32, 3)
    assert list(map(len, photos.tree.levels)) == [2, 37]
