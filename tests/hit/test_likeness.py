import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import hitfast
from hitfast.data.images import from_pixels, square
from hitfast.data.tree import CategoryTree
from hitfast.hit.config import configure
from hitfast.hit.likeness import closest_style
from hitfast.hit.model import HIT
from hitfast.hit.styles import likeliest_leaves
from tests import tiny
from tests.conftest import ON_GPU

COLOURS = {"cat/red": (220, 40, 40), "cat/white": (230, 230, 230), "dog/blue": (40, 40, 220)}


def photograph(leaf, seed):
    return Image.blend(Image.new("RGB", (40, 40), COLOURS[leaf]), tiny.picture(seed), 0.2)


def paint(styles):
    """The first three numbers are the colour, and the fourth changes nothing."""
    return styles[:, :3, None, None].expand(-1, -1, 8, 8)


def test_the_style_takes_the_references_colour_and_stays_at_the_mean_otherwise():
    mean, deviation, wanted = torch.tensor([0.1, 0, 0, 5]), torch.full((4,), 0.5), torch.tensor([0.4, -0.3, 0.2, 5])
    torch.testing.assert_close(closest_style(paint, paint(wanted[None]), mean, deviation), wanted, atol=0.03, rtol=0)


def test_a_colour_that_the_leaf_lacks_is_approached_only_as_far_as_its_samples_go():
    style = closest_style(paint, torch.ones(1, 3, 8, 8), torch.zeros(4), torch.full((4,), 0.1))
    assert (style[:3] > 0.05).all()
    assert (style / 0.1).norm() <= 1.6 + 1e-5


def test_without_a_backbone_a_reference_gets_the_leaf_that_draws_it_best(monkeypatch):
    monkeypatch.setattr("hitfast.hit.model._PIXELS_A_PASS", 2 * 8 * 8)
    model = HIT(configure(tiny.FAST, "cpu"), CategoryTree(COLOURS))
    model.generator.decoder.forward = lambda content, styles: paint(styles)
    colours = torch.tensor(list(COLOURS.values())) / 127.5 - 1
    with torch.no_grad():
        model.gaussians.mean[model.tree.leaves, :3] = colours
        model.gaussians.logvar.fill_(-4)
    styles = model.styles_of(paint(0.9 * colours.flip(0)))
    assert likeliest_leaves(model, styles) == list(COLOURS)[::-1]
    torch.testing.assert_close(styles[:, :3], 0.9 * colours.flip(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_a_reference_gets_a_style_of_its_leaf_from_the_model_file_alone(tmp_path, device):
    tiny.write_backbone(tmp_path / "backbone")
    data = [(photograph(leaf, seed), leaf) for leaf in COLOURS for seed in range(6)]
    options = {"backbone": tmp_path / "backbone", "gaussian_fit_steps": 200, "device": device}
    trained = tiny.trainer(tmp_path / "run", data=data, **options).fit(steps=1, progress=False)
    resumed = tiny.trainer(tmp_path / "run", data=data[1:], resume=True, **options).model()
    assert torch.equal(resumed.recogniser.tensors["weight"], trained.recogniser.tensors["weight"])
    (tmp_path / "backbone/model.safetensors").unlink()
    model = hitfast.load(tmp_path / "run", device)
    references = from_pixels(torch.stack([square(photograph(leaf, 99), 32) for leaf in COLOURS]))
    styles = model.styles_of(references)
    assert likeliest_leaves(model, styles) == list(COLOURS)
    for same in (trained, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(same.styles_of(references), styles)
    torch.testing.assert_close(model.style_of(np.asarray(photograph("dog/blue", 99))), styles[2:])


def test_images_lost_before_the_first_save_cost_only_the_recogniser_until_the_run_is_resumed(tmp_path, caplog):
    tiny.write_backbone(tmp_path / "backbone")
    data = tiny.write_tree(tmp_path / "data", ["a", "b"])
    trainer = tiny.trainer(tmp_path / "run", data=data, backbone=tmp_path / "backbone")
    away = (data / "b").rename(tmp_path / "away")
    trainer.fit(steps=1, progress=False)
    assert hitfast.load(tmp_path / "run").recogniser is None
    assert "until the run is resumed" in caplog.text
    away.rename(data / "b")
    assert tiny.trainer(tmp_path / "run", data=data, backbone=tmp_path / "backbone", resume=True).model().recogniser
