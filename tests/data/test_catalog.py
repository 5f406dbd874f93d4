import os
import shutil

import pytest
import torch

from hitfast import InputError
from hitfast.data import checking
from hitfast.data.catalog import read_catalog
from hitfast.data.decoder import read_squares
from hitfast.data.files import RUN_MARKER, Findings
from tests import tiny
from tests.real_data import real_data


def categories(catalog, examples):
    return sorted({catalog.tree.path(leaf) for _, leaf in examples})


def names(examples):
    return {os.path.basename(source) for source, _ in examples}  # noqa: PTH119


def test_clutter_is_no_category(tmp_path, caplog):
    data = tiny.write_tree(tmp_path / "data", ["cat", "big dog/柴犬", ".cache", "__MACOSX/cat", "runs/a/samples"])
    (data / "runs/a" / RUN_MARKER).touch()
    (data / "empty").mkdir()
    for name in ("cat/notes.txt", "cat/._0.png"):
        (data / name).touch()
    (data / "cat/0.png").rename(data / "cat/0.PNG")
    tiny.picture().save(data / "teaser.jpg")
    for link, target in {"cat/loop": data, "cat/up": tmp_path, "linked": "cat", "knot": "knot", "gone": "no"}.items():
        (data / link).symlink_to(target)
    catalog = read_catalog(data)
    assert catalog.tree.leaf_paths == ["big dog/柴犬", "cat", "linked"]
    assert len(catalog.train) == 6
    for problem in ("empty holds no images", "loop is a link", "knot is a broken link", "have no category"):
        assert problem in caplog.text
    assert "runs" not in caplog.text.replace(str(tmp_path), "")


def test_folders_that_all_link_to_each_other_are_refused(tmp_path):
    tiny.write_tree(tmp_path, list("abcdefg"), each=0)
    folders = list(tmp_path.iterdir())
    for folder in folders:
        for other in folders:
            (folder / other.name).symlink_to(other)
    with pytest.raises(InputError, match="links lead to"):
        read_catalog(tmp_path)


@pytest.mark.parametrize(
    ("folders", "train", "held_out"),
    [
        ("train/a train/b test/a", "a b", "a"),
        ("Train/a Train/b", "a b", ""),
        ("train/a train/b val/b val/unknown extra", "a b", "b"),
        ("train/a train/b test", "a b", ""),
        ("afhq/train/a afhq/train/b afhq/val/a", "a b", "a"),
        ("trainA trainB testB trainA_seg", "A B", "B"),
        ("train_a train_b val_a", "A B", "A"),
        ("a/train a/test b/x/train", "a b/x", "a"),
        ("train/a/images train/a/masks train/b test/a/images", "a b", "a"),
        ("training/a training/b testing/a eval/b", "a b", "a b"),
        ("train bus", "bus train", ""),
        ("trains cars", "cars trains", ""),
        ("rail/train rail/tram road/bus", "rail/train rail/tram road/bus", ""),
        ("cat/white dog/white", "cat/white dog/white", ""),
    ],
)
def test_layouts(tmp_path, folders, train, held_out):
    catalog = read_catalog(tiny.write_tree(tmp_path, folders.split(), each=1))
    assert (catalog.tree.leaf_paths, categories(catalog, catalog.held_out)) == (train.split(), held_out.split())


def test_folders_that_a_run_knows_as_categories_stay_so(tmp_path):
    leaves = ["testA", "trainA", "trainB"]
    assert read_catalog(tiny.write_tree(tmp_path, leaves), leaves=leaves).tree.leaf_paths == leaves


def test_images_beside_subfolders_are_a_leaf_unless_they_are_strays(tmp_path, caplog):
    tiny.write_tree(tmp_path, ["train/cat", "test/cat"], each=8)
    tiny.write_tree(tmp_path, ["train/dog", "train/dog/pug", "train/cat/manx"])
    catalog = read_catalog(tmp_path)
    assert catalog.tree.leaf_paths == ["cat/manx", "cat/other", "dog/pug"]
    assert (len(catalog.train), categories(catalog, catalog.held_out)) == (12, ["cat/other"])
    assert "trained as 'cat/other'" in caplog.text
    assert "in no subcategory of 'dog'" in caplog.text


def test_the_made_split_survives_moving_adding_and_refiling(tmp_path):
    data = tiny.write_tree(tmp_path / "a", ["cat"], each=100)
    tiny.write_tree(data, ["dog"], each=8)
    before = read_catalog(data)
    assert 5 <= len(before.held_out) <= 15
    assert categories(before, before.held_out) == ["cat"]
    assert {source for source, _ in before.train}.isdisjoint(source for source, _ in before.held_out)
    assert not read_catalog(data, 0).held_out

    data = data.rename(tmp_path / "b")
    assert read_catalog(data).digest() == before.digest()
    (data / "cat").rename(data / "feline")
    for i in range(30):
        shutil.copy(data / "dog/0.png", data / f"feline/{i}-new.png")
    assert {name for name in names(read_catalog(data).held_out) if "new" not in name} == names(before.held_out)


def test_several_places_make_one_tree_and_each_has_a_split(tmp_path):
    old = tiny.write_tree(tmp_path / "old", ["train/cat", "train/dog/pug", "test/cat"], each=20)
    catalog = read_catalog([old, tiny.write_tree(tmp_path / "new", ["dog/husky"], each=40)])
    assert catalog.tree.leaf_paths == ["cat", "dog/husky", "dog/pug"]
    assert categories(catalog, catalog.held_out) == ["cat", "dog/husky"]


def test_depth_cuts_the_tree_and_keeps_the_images(tmp_path):
    catalog = read_catalog(tiny.write_tree(tmp_path), depth=1)
    assert (catalog.tree.leaf_paths, len(catalog.train)) == (["bird", "cat", "dog"], 12)


def test_unreadable_files_are_named_and_skipped(tmp_path):
    tiny.write_tree(tmp_path, ["a", "b"])
    for suffix in ("jpg", "png", "webp", "gif", "tiff", "bmp"):
        tiny.picture(size=(200, 200)).save(file := tmp_path / f"a/cut.{suffix}")
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    (tmp_path / "c").mkdir()
    (tmp_path / "c/empty.jpg").touch()
    (tmp_path / "a/text.jpg").write_text("<html>")
    (tmp_path / "a/link.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "a/pipe.jpg")
    tiny.picture().save(motion := tmp_path / "b/motion.jpg")
    motion.write_bytes(motion.read_bytes() + b"a video follows")
    catalog = read_catalog(tmp_path, findings=(findings := Findings()))
    assert (len(catalog.train), names(catalog.train)) == (5, {"0.png", "1.png", "motion.jpg"})
    assert sum("cut." in problem for problem in findings.problems) == 6
    for cause in ("empty.jpg: it is empty", "text.jpg: it is not", "link.jpg", "pipe.jpg", "no image of 'c'"):
        assert any(cause in problem for problem in findings.problems)


def test_a_file_is_checked_once_until_it_changes(tmp_path, monkeypatch):
    data, checked, check = tiny.write_tree(tmp_path / "data", ["a", "b"]), [], checking._check
    tiny.picture().save(data / "a/2.jpg")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checking, "_FEWEST_REMEMBERED", 1)
    monkeypatch.setattr(checking, "_check", lambda path: checked.append(path) or check(path))
    assert read_catalog(data) == read_catalog(data)
    assert len(checked) == 5
    (data / "a/0.png").write_text("broken")
    assert len(read_catalog(data).train) == 4
    assert len(checked) == 6
    (memo,) = (tmp_path / "hitfast/checked").iterdir()
    memo.write_bytes(memo.read_bytes()[:20])
    assert len(read_catalog(data).train) == 4


def test_a_tree_over_the_limit_is_refused_before_any_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "_recall", None)
    (tmp_path / "0.jpg").touch()
    for labels, message in [(range(10_000), "10,001 nodes; the limit"), (["a", "b/" * 101], "101 levels; the limit")]:
        (tmp_path / "list.txt").write_text("\n".join(f"0.jpg {label}" for label in labels))
        with pytest.raises(InputError, match=message):
            read_catalog(tmp_path / "list.txt")


def test_a_dataset_has_one_value_range():
    catalog = read_catalog([(torch.full((3, 8, 8), value), path) for value, path in [(-1.0, ("a", "x")), (0.6, "b")]])
    assert catalog.tree.leaf_paths == ["a/x", "b"]
    assert read_squares(catalog.train, 32)[0][:, 0, 0, 0].tolist() == [0, 204]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("no/such/folder", "does not exist"),
        ([(tiny.picture(), 3)], r"item 0 .* \(image, category path\)"),
        ([(torch.zeros(5), "a")], "item 0 .* shape"),
        (42, "path or a dataset"),
        ([], "at least two categories"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(InputError, match=message):
        read_catalog(data, size=32)


def test_real_photographs():
    catalog = read_catalog(real_data("pets-heads"))
    assert (len(catalog.train), len(catalog.held_out)) == (1772, 442)
    assert list(map(len, catalog.tree.levels)) == [2, 37]
