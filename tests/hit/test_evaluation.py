"""Translators with known faults stand in for trained models, so that each score has a right answer."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hitfast import HIT, InputError, load
from hitfast.data.images import from_pixels, square
from hitfast.data.tree import CategoryTree
from hitfast.hit.config import HITConfig
from hitfast.hit.evaluation import Evaluator
from hitfast.metrics.photographs import choose, of_each_leaf
from tests import tiny, tiny_networks
from tests.conftest import ON_GPU

COLOURS = {"cat/black": (-1, -1, -1), "cat/red": (1, -1, -1), "dog/blue": (-1, -1, 1), "dog/green": (-1, 1, -1)}
TINTS = 0.55 * torch.tensor(list(COLOURS.values()))
TREE = CategoryTree(COLOURS)


def pattern(seed):
    grey = np.asarray(tiny.picture(seed, (32, 32)).convert("L"), dtype=np.float32)
    return torch.from_numpy(grey - grey.mean()) / 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each photograph is a grey pattern of its own under its leaf's colour."""
    folder = tmp_path_factory.mktemp("evaluation")
    for i, leaf in enumerate(COLOURS):
        for k in range(26):
            file = folder / "data" / ("train" if k < 20 else "test") / leaf / f"{k}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            image = (pattern(100 * i + k)[..., None] + TINTS[i]).clamp(-1, 1)
            Image.fromarray((image * 127.5 + 127.5).byte().numpy()).save(file)
    tiny_networks.write_dino(folder / "dino")
    tiny_networks.write_vgg(folder / "vgg.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder


class Painter(HIT):
    """Its styles are colours, which `paint` applies."""

    def __init__(self, paint, tree=TREE):
        super().__init__(HITConfig(size=32, width=8, style_dim=3), tree)
        self.paint = paint
        if tree == TREE:
            self.gaussians.mean.data[tree.leaves] = TINTS
        self.gaussians.logvar.data.fill_(2 * math.log(0.01))

    def styles_of(self, images):
        return images.mean((2, 3))

    def forward(self, images, styles):
        return self.paint(images, styles[..., None, None]).clamp(-1, 1)


def recolour(images, colours):
    return images - images.mean((2, 3), keepdim=True) + colours


def evaluator(folder, model=None, data="data", **options):
    defaults = {"samples": 96, "skip": ["fid", "diversity"], "dino": folder / "dino", "vgg": folder / "vgg.safetensors"}
    return Evaluator(model or Painter(recolour), folder / data, **defaults | options)


@pytest.fixture(scope="module")
def score(folder):
    evaluate = evaluator(folder)
    return lambda paint: evaluate(Painter(paint))


def test_a_perfect_translator_scores_as_real_photographs_do(score):
    report = score(recolour)
    assert report["accuracy/leaves"] == report["accuracy/level_1"] == report["like/accuracy"] == 1
    assert min(report["source_match"], report["like/source_match"]) > 0.9
    assert report["fd_dinov2"] < 2 * report.held_out["fd_dinov2"]
    assert report.warnings == {}
    assert report.accuracy_by_leaf == dict.fromkeys(COLOURS, 1)
    assert report.counts == {
        "translations": 96,
        "held_out_sources": 24,
        "reference_images": 80,
        "held_out_images": 20,
        "training_images": 80,
        "like_translations": 40,
    }
    assert "96 translations, 24 held out sources" in str(report)


def test_returning_the_input_ignores_the_target(score):
    report = score(lambda images, _: images)
    assert report["source_match"] == 1
    assert list(report.warnings) == ["ignores_target"]


def test_good_pictures_of_something_else_ignore_the_source(score):
    report = score(lambda images, colours: recolour(images.roll(1, 0), colours))
    assert report["accuracy/leaves"] == 1
    assert list(report.warnings) == ["ignores_source"]


def test_one_picture_for_each_leaf_is_collapse(score):
    assert "collapse" in score(lambda _, colours: pattern(999) + colours).warnings


def test_copies_of_training_images_are_exposed(score, folder):
    training = from_pixels(torch.stack([square(file, 32) for file in sorted((folder / "data/train").rglob("*.png"))]))

    def copy(images, colours):
        return training[20 * torch.cdist(colours.flatten(1), TINTS).argmin(1) + torch.arange(len(images))]

    report = score(copy)
    assert report["memorisation/distance"] < 1e-5 < report.held_out["memorisation/distance"]
    assert "memorisation" in report.warnings


def test_the_right_species_in_the_wrong_breed(score):
    report = score(
        lambda x, colours: recolour(x, TINTS[torch.cdist(colours.flatten(1), TINTS).argmin(1) ^ 1, :, None, None])
    )
    assert (report["accuracy/level_1"], report["accuracy/leaves"]) == (1, 0)


def test_diversity_falls_from_root_to_leaves_and_skipping_moves_no_other_score(folder, score):
    report = evaluator(folder, skip=["fid", "like"])(Painter(recolour))
    assert report["diversity/root"] > 10 * report["diversity/leaves"] > 0
    assert report["diversity/level_1"] > 10 * report["diversity/leaves"]
    assert report["fd_dinov2"] == score(recolour)["fd_dinov2"]
    assert "like/accuracy" not in report.scores


def test_without_held_out_images_the_report_says_so(folder):
    report = evaluator(folder, data="data/test")(Painter(recolour))
    assert report.held_out == {}
    assert report.counts["training_sources"] == 24


def test_images_of_several_categories_are_one_source_and_right_under_each(folder, tmp_path):
    lines = ["path,category,split"]
    for file in sorted((folder / "data").rglob("*.png")):
        split, species, colour = file.parts[-4:-1]
        lines.append(f"{file},species/{species}|colour/{colour},{split}")
    (tmp_path / "both.csv").write_text("\n".join(lines))
    leaves = ["species/cat", "species/dog", *(f"colour/{leaf[4:]}" for leaf in COLOURS)]
    model = Painter(lambda images, _: images, CategoryTree(leaves))
    report = evaluator(folder, model, tmp_path / "both.csv", samples=200)(model)
    assert (report.counts["held_out_sources"], report.counts["training_images"]) == (24, 80)
    assert report["source_match"] == 1
    assert report.held_out["accuracy/leaves"] > 0.9


def test_other_data_is_held_out_against_the_runs_own(folder, tmp_path, caplog):
    own = shutil.copytree(folder / "data/train", tmp_path / "own")
    tiny.trainer(tmp_path / "run", data=own, held_out=0).fit(steps=1, progress=False)
    model = load(tmp_path / "run", "cpu")

    def counts(data):
        return evaluator(folder, model, data, skip=["fid", "diversity", "like"])(model).counts

    for data in ("data/test", "data"):  # the second has copies of the training images too
        assert (counts(data)["held_out_sources"], counts(data)["training_images"]) == (24, 80)
    moved = own.rename(tmp_path / "moved")
    assert "training_images" not in counts("data/test")
    assert "Memorisation is not scored" in caplog.text
    assert counts(moved)["training_images"] == 80


def test_a_leaf_that_joins_folders_is_compared_with_all_of_them(folder):
    training = choose(folder / "data", CategoryTree(["cat", "dog"]), 0, 32, None).training
    assert {Path(source).parent.name for source, _ in of_each_leaf(training, 10)} == {"black", "red", "blue", "green"}


def test_categories_are_matched_by_path(folder, caplog):
    coarse = Painter(recolour, CategoryTree(["cat", "dog/blue", "fox"]))
    assert list(evaluator(folder, coarse)(coarse).accuracy_by_leaf) == ["cat", "dog/blue"]
    assert "the model lacks them: dog/green" in caplog.text
    assert "the data lacks them: fox" in caplog.text
    with pytest.raises(InputError, match=r"at least two of the model's categories \(cat, fox\)"):
        evaluator(folder, Painter(recolour, CategoryTree(["cat", "fox"])))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"skip": "lpips"}, "cannot skip 'lpips'"), ({"samples": 0}, "samples"), ({"seed": -1}, "seed")],
)
def test_bad_options(folder, options, message):
    with pytest.raises(InputError, match=message):
        evaluator(folder, **options)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_a_real_model_scores_the_same_each_time_and_on_each_device(folder, device):
    model = HIT(HITConfig(size=32, width=8, precision="fp32"), TREE)
    expected = evaluator(folder, model, samples=16)(model)
    model.to(device)
    with torch.inference_mode():
        report = evaluator(folder, model, samples=16)(model)
    assert report["fd_dinov2"] == pytest.approx(expected["fd_dinov2"], rel=0 if device == "cpu" else 0.05)
