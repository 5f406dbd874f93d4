import json
import shutil

import numpy as np
import pytest
from PIL import Image

import hitfast
from tests import tiny, tiny_networks
from tests.cli.test_commands import hitfast_command  # noqa: F401
from tests.objects import small
from tests.real_data import real_data


@pytest.fixture
def command(hitfast_command):  # noqa: F811
    return hitfast_command


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    small.trainer(folder / "run").fit(steps=1, progress=False)
    (folder / "small.json").write_text(json.dumps(small.FAST))
    return folder


def test_train_then_resume(command, project, tmp_path):
    common = "train-objects", "--out", tmp_path / "run", "--device", "cpu"
    options = "--classes", "triangle", "circle", "--method", "pyramid", "--config", project / "small.json"
    code, _, messages = command(*common, project / "shapes", *options, "--steps", 1)
    assert (code, "3 triangle, 3 circle" in messages) == (0, True)
    assert "Saved at step 2" in command(*common, "--resume", "--steps", 2)[2]
    model = hitfast.load(tmp_path / "run")
    assert (model.classes, model.config.branches) == (["triangle", "circle"], 2)


@pytest.mark.parametrize("masks", ["file", "folder", "beside", "beside, from above"])
def test_translate_finds_masks_and_saves_what_the_model_gives(command, project, tmp_path, masks):
    data = project / "shapes/test/circle"
    image, mask = data / "images/0001.png", data / "masks/0001.png"
    arguments = {
        "file": [image, "--mask", mask],
        "folder": [image.parent, "--mask", mask.parent],
        "beside": [image],
        "beside, from above": [data],
    }[masks]
    code, output, _ = command("translate", project / "run", *arguments, "--to", "triangle", "--out", tmp_path)
    assert (code, len(output.split())) == (0, 1 if arguments[0] == image else 2)
    (expected,) = hitfast.load(project / "run").translate(image, [mask], to="triangle")
    np.testing.assert_array_equal(Image.open(next(tmp_path.rglob("0001_triangle.png"))), expected)


def test_translate_with_coco_annotations(command, project, tmp_path):
    names = "object", "empty", "unlisted"
    for name in names:
        tiny.picture().save(tmp_path / f"{name}.png")
    images = [{"id": i, "file_name": f"x/{name}.png", "width": 40, "height": 40} for i, name in enumerate(names[:2])]
    shapes = [{"image_id": i, "category_id": i, "segmentation": [[5, 5, 30, 5, 30, 30]]} for i in range(2)]
    categories = [{"id": 0, "name": "circle"}, {"id": 1, "name": "cow"}]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": shapes, "categories": categories}))
    arguments = tmp_path, "--mask", tmp_path / "a.json", "--to", "triangle", "--out", tmp_path / "out"
    code, _, messages = command("translate", project / "run", *arguments)
    assert (code, "found no mask for" in messages, "unlisted" in messages) == (1, True, True)
    same = [
        Image.open(tmp_path / f"out/{name}_triangle.png").tobytes() == tiny.picture().tobytes() for name in names[:2]
    ]
    assert same == [False, True]


@pytest.mark.parametrize(
    ("options", "message"), [([], "found no masks"), (["-n", 2], "-n does not apply"), (["--mask", "no.png"], "exist")]
)
def test_translate_refuses_before_it_writes(command, project, tmp_path, options, message):
    tiny.picture().save(tmp_path / "a.png")
    arguments = project / "run", tmp_path / "a.png", "--to", "circle", "--out", tmp_path / "out", *options
    code, _, messages = command("translate", *arguments)
    assert (code, message in messages, (tmp_path / "out").exists()) == (1, True, False)


def test_a_result_never_replaces_a_mask(command, project, tmp_path):
    data = project / "shapes/test/circle"
    mask = shutil.copy(data / "masks/0000.png", tmp_path / "0000_triangle.png")
    arguments = data / "images/0000.png", "--mask", mask, "--to", "triangle", "--out", tmp_path, "--overwrite"
    assert "is a mask" in command("translate", project / "run", *arguments)[2]
    assert mask.read_bytes() == (data / "masks/0000.png").read_bytes()


def test_inspect_names_faults_and_draws_overlays(command, tmp_path):
    data = small.shapes(tmp_path / "data")
    (data / "train/circle/masks/0000.png").unlink()
    Image.new("L", (5, 5), 255).save(data / "train/triangle/masks/0001.png")
    code, output, _ = command("inspect", data, "--overlays", tmp_path / "sheet.png")
    assert (code, "No mask" in output, "is 5x5, and its image 32x32" in output) == (0, True, True)
    assert Image.open(tmp_path / "sheet.png").width > 4 * 192
    report = json.loads(command("inspect", data, "--json")[1])
    assert report["classes"][0] == {"name": "circle", "train": 2, "held_out": 2, "instances": 4, "clean": 4}
    assert "2 categories" in command("inspect", data, "--no-masks")[1]


def test_inspect_reads_the_real_coco_sample(command):
    output = command("inspect", real_data("coco-sample"), "--classes", "sheep", "giraffe", "--json")[1]
    assert [one["instances"] for one in json.loads(output)["classes"]] == [41, 9]


def test_evaluate_uses_the_runs_own_data(command, project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dino = tiny_networks.write_dino(tmp_path / "dino")
    output = command("evaluate", project / "run", "--dino", dino, "--skip", "detector", "--json")[1]
    assert json.loads(output)["scores"]["circle to triangle"]["objects"] == 2


def test_toy_data(command, tmp_path):
    assert command("toy-data", tmp_path / "toy", "--kind", "shapes", "--size", 32)[0] == 0
    counts = [len(list(tmp_path.glob(f"toy/{split}/circle/masks/*.png"))) for split in ("train", "test")]
    assert counts == [525, 225]
    assert "in use" in command("toy-data", tmp_path / "toy")[2]
    assert command("toy-data", tmp_path / "tree", "--size", 32)[0] == 0
    assert len(list(tmp_path.glob("tree/*/*"))) == 6
