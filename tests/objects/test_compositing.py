import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from hitfast.data.instances import union
from hitfast.errors import InputError
from hitfast.objects.cycle import CycleModel
from hitfast.objects.evaluation import background_change
from hitfast.objects.inpainting import spread_inwards
from tests import tiny
from tests.objects import small

SIZE = 301, 173
BOXES = [(0, 0, 40, 30), (20, 10, 90, 80), (280, 100, 301, 173), (150, 90, 151, 91), (100, 170, 260, 171)]
NOISE = np.random.default_rng(0).integers(0, 256, (*SIZE[::-1], 3), dtype=np.uint8)


@pytest.mark.parametrize("method", ["split", "pyramid"])
def test_pixels_outside_the_old_and_new_masks_are_the_photographs_own(method):
    torch.manual_seed(0)
    model = CycleModel(CycleModel.configure(small.FAST | {"method": method}, "cpu"), ["cat", "dog"], [0.4, 0.75])
    masks = [small.rectangle(SIZE, *box) for box in BOXES]
    result = model.render(model.read(NOISE, masks), 0, 1)
    differs, old = (np.asarray(result.picture) != NOISE).any(2), np.any(masks, 0)
    assert not differs[~result.changed()].any()
    assert differs[old].mean() > 0.99
    assert differs[~old].any()
    assert result.changed().mean() < 0.7
    assert not (np.asarray(result.background) != NOISE)[~old].any()
    np.testing.assert_array_equal(model.translate(NOISE, np.stack(masks), to="dog")[0], result.picture)
    assert background_change(result)[0] == 0
    assert background_change(result._replace(picture=Image.fromarray(NOISE ^ 2)))[0] == 2


@pytest.mark.parametrize("masks", [[], [np.zeros(SIZE[::-1], bool)], np.zeros((0, *SIZE[::-1]), bool)])
def test_with_no_instance_the_input_comes_back(masks):
    np.testing.assert_array_equal(small.Copying().translate(NOISE, masks, to="dog")[0], NOISE)


@pytest.mark.parametrize("box", [(100, 50, 160, 120), (0, 0, 50, 31), (230, 120, 301, 173), (0, 0, *SIZE)])
@pytest.mark.parametrize("fill", [0.75, 0.37])
def test_a_cutout_goes_back_to_its_place_and_size(box, fill):
    model, picture, mask = small.Copying([fill, 0.75]), tiny.picture(size=SIZE), small.rectangle(SIZE, *box)
    result = model.render(model.read(picture, mask), 0, 1)
    new = union(result.instances, result.source.frame)
    assert (new & mask).sum() / (new | mask).sum() > 0.95
    assert np.abs(np.asarray(result.picture, float) - np.asarray(picture))[mask].mean() < 4


def test_many_instances_are_translated_in_passes(monkeypatch):
    masks = [small.rectangle(SIZE, 30 * i, 10 * i, 30 * i + 40, 10 * i + 40) for i in range(5)]
    (at_once,) = small.Copying().translate(NOISE, masks, to="dog")
    monkeypatch.setattr("hitfast.objects.model._PIXELS_A_PASS", 2 * 64**2)
    (in_passes,) = small.Copying().translate(NOISE, masks, to="dog")
    np.testing.assert_allclose(np.asarray(in_passes, int), at_once, atol=1)


def test_the_inpainting_does_not_see_any_instance():
    masks = [small.rectangle(SIZE, 100, 50, 160, 120), small.rectangle(SIZE, 165, 60, 190, 90)]
    model, painted = small.Copying(), np.where(np.any(masks, 0)[..., None], 255, NOISE)
    first, second = (model.render(model.read(image, masks), 0, 1).background for image in (NOISE, painted))
    np.testing.assert_array_equal(first, second)


def test_holes_take_the_colours_around_them():
    colours, unknown = torch.linspace(-1, 1, 24).expand(1, 3, 24, 24), torch.zeros(1, 1, 24, 24)
    unknown[..., 8:14, 8:14] = 1
    filled = spread_inwards(colours + 9 * unknown, unknown)
    assert (filled - colours).abs().max() < 0.15
    assert not spread_inwards(colours, torch.ones_like(unknown)).any()


def test_the_colour_profile_is_kept():
    picture = Image.fromarray(NOISE)
    picture.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert small.Copying().translate(picture, [], to="dog")[0].info == picture.info


def test_a_wrong_class_is_named():
    with pytest.raises(InputError, match="no class 'cow'; choose from cat, dog"):
        small.Copying().translate(NOISE, [], to="cow")
    with pytest.raises(InputError, match="already"):
        small.Copying().translate(NOISE, [], to="dog", source="Dog")
