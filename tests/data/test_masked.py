import json

import pytest
from PIL import Image

from hitfast.data.files import Findings
from hitfast.data.masked import has_masks, map_scenes, read_masked
from hitfast.errors import InputError
from tests.real_data import real_data


def write(root, *names, size=(8, 8)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, 255).save(root / name)


def listing(root, classes=(), findings=None):
    photos = read_masked(root, classes, findings or Findings()).photos
    return [(p.category, p.path.name, [getattr(mask, "name", "") for mask in p.masks], p.held_out) for p in photos]


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}/{split}", "archive/{split}/{name}"])
def test_images_beside_masks(tmp_path, pattern):
    for split, name in ("train", "cat"), ("test", "cat"), ("train", "dog"):
        write(tmp_path / pattern.format(split=split, name=name), f"images/{split}.JPG", f"masks/{split}.png")
    assert has_masks(tmp_path)
    assert sorted(listing(tmp_path)) == [
        ("cat", "test.JPG", ["test.png"], True),
        ("cat", "train.JPG", ["train.png"], False),
        ("dog", "train.JPG", ["train.png"], False),
    ]


def test_classes_may_lie_inside_the_paired_folders_and_have_subfolders(tmp_path):
    write(tmp_path / "images", "train/cat/white/1.jpg", "train/dog/white/1.jpg", "val/cat/2.jpg")
    write(tmp_path / "masks", "train/cat/white/1.png", "train/dog/white/1_0.png", "val/cat/2.png", "val/dog/2.png")
    findings = Findings()
    assert listing(tmp_path, findings=findings) == [
        ("cat", "1.jpg", ["1.png"], False),
        ("cat", "2.jpg", ["2.png"], True),
        ("dog", "1.jpg", ["1_0.png"], False),
    ]
    assert "dog/2.png belongs to none" in findings.problems[0]


def test_each_mask_finds_its_own_image(tmp_path):
    write(tmp_path / "cat/images", "a.jpg", "a_1.jpg", "b.jpg", "c.jpg", "0.jpg", "lonely.jpg")
    write(tmp_path / "cat/masks", "a.png", "a_1.png", "a_2.png", "b_mask.png", "c/0.png", "0.jpg.png", "stray.png")
    findings = Findings()
    found = {name: masks for _, name, masks, _ in listing(tmp_path, findings=findings)}
    assert found == {
        "0.jpg": ["0.jpg.png"],
        "a.jpg": ["a.png", "a_2.png"],
        "a_1.jpg": ["a_1.png"],
        "b.jpg": ["b_mask.png"],
        "c.jpg": ["0.png"],
    }
    assert [("lonely" in problem, "stray" in problem) for problem in findings.problems] == [(1, 0), (0, 1)]


def test_instagans_layout_takes_the_names_given(tmp_path):
    root = tmp_path / "A data set"
    write(root, "trainA/1.png", "trainA/1_0.jpg", "trainA_seg/1_0.png", "trainA_seg/1_1.png", "trainA_seg/1_0_0.png")
    write(root, "trainB/2.png", "trainB_seg/2_0.png", "valB/3.png", "valB_seg/3_0.png")
    assert listing(root, ["sheep", "giraffe"]) == [
        ("sheep", "1.png", ["1_0.png", "1_1.png"], False),
        ("sheep", "1_0.jpg", ["1_0_0.png"], False),
        ("giraffe", "2.png", ["2_0.png"], False),
        ("giraffe", "3.png", ["3_0.png"], True),
    ]
    with pytest.raises(InputError, match="no masks of 'cow'; choose from A, B"):
        listing(root, ["A", "cow"])


@pytest.mark.parametrize(
    ("file", "folder"), [("annotations/instances_{}2017.json", "{}2017"), ("{}/_annotations.coco.json", "{}")]
)
def test_cocos_own_layout_and_roboflows(tmp_path, file, folder):
    for split in ("train", "val"):
        write(tmp_path / folder.format(split), f"{split}.jpg")
        shape = {"image_id": 7, "segmentation": [[0, 0, 4, 0, 4, 4]]}
        content = {
            "images": [{"id": 7, "file_name": f"{split}.jpg", "width": 8, "height": 8}],
            "categories": [{"id": 1, "name": "sports ball"}, {"id": 2, "name": "person"}],
            "annotations": [shape | {"category_id": 1, "iscrowd": crowd} for crowd in (0, 0, 1)],
        }
        (tmp_path / file.format(split)).parent.mkdir(exist_ok=True)
        (tmp_path / file.format(split)).write_text(json.dumps(content))
    data = read_masked(tmp_path, ["Sports_Ball"], Findings())
    assert [(photo.path.name, photo.held_out) for photo in data.photos] == [("train.jpg", False), ("val.jpg", True)]
    counts = map_scenes(lambda _, scene: (len(scene.instances), len(scene.crowds)), data.photos, (), Findings())
    assert list(counts) == [(2, 1)] * 2


def test_a_mismatched_mask_is_named_and_the_rest_are_read(tmp_path):
    write(tmp_path / "cat", "images/a.png", "images/b.png", "masks/a.png")
    write(tmp_path / "cat", "masks/b.png", size=(9, 8))
    findings = Findings()
    photos = read_masked(tmp_path, (), findings).photos
    assert list(map_scenes(lambda photo, _: photo.path.name, photos, (), findings)) == ["a.png"]
    assert "b.png is 9x8, and its image 8x8" in findings.problems[0]


def test_a_set_that_is_black_on_white_is_refused_whole(tmp_path):
    write(tmp_path / "cat", *(f"{folder}/{i}.png" for folder in ("images", "masks") for i in range(3)))
    for i, black in enumerate([(2, 2, 6, 6), (2, 2, 6, 8), (0, 1, 8, 8)]):  # the last passes for white on black
        (mask := Image.new("L", (8, 8), 255)).paste(0, black)
        mask.save(tmp_path / f"cat/masks/{i}.png")
    photos = read_masked(tmp_path, (), Findings()).photos
    with pytest.raises(InputError, match=r"masks of 'cat' may be black on white.* --mask-values 0"):
        list(map_scenes(lambda *_: None, photos, (), Findings()))
    areas = map_scenes(lambda _, scene: scene.instances[0].mask.sum(), photos, [0], Findings())
    assert list(areas) == [16, 24, 56]


def test_among_white_objects_a_close_up_is_read_and_a_black_object_is_named(tmp_path):
    write(tmp_path / "cat", *(f"{folder}/{i}.png" for folder in ("images", "masks") for i in range(8)))
    for i, black in enumerate([(2, 2, 6, 8), (0, 0, 8, 2), *[(0, 0, 8, 6)] * 6]):
        (mask := Image.new("L", (8, 8), 255)).paste(0, black)
        mask.save(tmp_path / f"cat/masks/{i}.png")
    findings = Findings()
    photos = read_masked(tmp_path, (), findings, 0).photos
    assert list(map_scenes(lambda _, scene: scene.instances[0].mask.sum(), photos, (), findings)) == [48] + [16] * 6
    assert ["0.png: most of the mask's border" in problem for problem in findings.problems] == [True]


def test_one_close_up_does_not_spoil_a_small_sample_of_a_set(tmp_path):
    write(tmp_path / "cat", *(f"{folder}/{i}.png" for folder in ("images", "masks") for i in range(7)))
    for i, black in enumerate([(0, 0, 8, 6)] * 2 + [(0, 0, 8, 2)] * 5):
        (mask := Image.new("L", (8, 8), 255)).paste(0, black)
        mask.save(tmp_path / f"cat/masks/{i}.png")
    photos = read_masked(tmp_path, (), Findings(), 0).photos
    assert len(list(map_scenes(lambda *_: None, photos[:3], (), Findings(), sampled=True))) == 3
    with pytest.raises(InputError, match="may be black on white"):
        list(map_scenes(lambda *_: None, photos[2:], (), Findings(), sampled=True))


def test_a_plain_tree_has_no_masks(tmp_path):
    write(tmp_path, "cat/a.png", "masks/a.png")
    assert not has_masks(tmp_path)
    with pytest.raises(InputError, match="holds no images with masks"):
        listing(tmp_path)


def test_the_real_coco_sample():
    data = read_masked(real_data("coco-sample/annotations/instances.json"), ["sheep", "giraffe"], Findings())
    assert [sum(len(p.masks) for p in data.photos if p.category == name) for name in data.classes] == [41, 9]
