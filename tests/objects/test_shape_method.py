"""The shape transformer, the painters and the inpainters together, on three classes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hitfast
from hitfast import ObjectTrainer, ops
from hitfast.data.instances import union
from hitfast.errors import InputError
from hitfast.objects.shape.colour import dense_drawing
from hitfast.objects.shape.outlines import Outline
from tests import tiny
from tests.objects import toy_outlines
from tests.objects.toy_outlines import iou, shape_mask
from tests.training.test_graphs import pretend_cuda_graphs

TINY = {"method": "shape", "size": 32, "batch_size": 1, "scales": 1, "backbone": "none", "r1_every": 2}
TINY |= {"width": 4, "halvings": 1, "blocks": 1, "local_blocks": 1, "discriminator_width": 4, "inpainter_width": 4}
TINY |= {"outline_width": 16, "outline_layers": 1, "outline_batch_size": 6, "outline_updates": 2, "feature_width": 8}
DIRECTION = {"to": "triangle", "source": "ellipse"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy_outlines.write_set(tmp_path_factory.mktemp("shapes"), 6)


def trainer(data, out, **settings):
    return ObjectTrainer(data, out, **{"device": "cpu", **TINY, **settings})


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    quick = {"outline_updates": 5, "outline_lr": 6e-3, "outline_warm_up": 20, "lr": 1e-2, "ema_rate": 0.3}
    trained = trainer(data, tmp_path_factory.mktemp("run"), augment=False, matching_weight=10, **quick)
    trained.fit(steps=60, progress=False)
    return trained.run.model.parent


@pytest.fixture(scope="module")
def model(run):
    return hitfast.load(run, "cpu")


@pytest.fixture
def scene():
    """A photograph, with one ellipse inside it and one across its border."""
    ellipse = shape_mask("ellipse", 1.5, 1.2)
    masks = np.pad(ellipse, ((10, 24), (5, 109))), np.pad(ellipse[:70, :60], ((60, 0), (150, 0)))
    return tiny.picture(size=(210, 130)), list(masks)


def test_the_new_outline_is_pasted_in_the_targets_colour_and_nothing_else_changes(model, scene):
    photo, masks = scene
    result = model.render(model.read(photo, masks), *model.direction(**DIRECTION))
    pixels, changed = np.asarray(result.picture), result.changed()
    np.testing.assert_array_equal(pixels[~changed], np.asarray(photo)[~changed])
    assert changed.mean() < 0.4
    for outline, pasted, old in zip(model.outlines(photo, masks, **DIRECTION), result.instances, masks, strict=True):
        mask, before = union([pasted], result.source.frame), Outline.trace(old)
        assert iou(outline.mask(photo.size), mask) > 0.93
        assert iou(mask, old) < 0.85
        assert (*outline.centre, outline.radius) == pytest.approx((*before.centre, before.radius), abs=1e-3)
        colour = np.median(pixels[mask], 0)
        assert min(toy_outlines.COLOURS, key=lambda k: np.linalg.norm(colour - toy_outlines.COLOURS[k])) == "triangle"


def test_the_stages_lead_from_the_photograph_to_its_translation(model, scene):
    stages = model.stages(*scene, **DIRECTION)
    assert list(stages) == ["source", "outlines", "new outlines", "coloured", "background", "result"]
    assert {picture.size for picture in stages.values()} == {scene[0].size}
    assert len({picture.tobytes() for picture in stages.values()}) == 6
    assert stages["result"].tobytes() == model.translate(*scene, **DIRECTION)[0].tobytes()


def test_with_no_instance_the_photograph_comes_back(model, scene):
    assert model.outlines(scene[0], [], **DIRECTION) == []
    assert model.stages(scene[0], [], **DIRECTION)["result"].tobytes() == scene[0].tobytes()


@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[60, 3:200], np.s_[:, :], np.s_[::40, ::70]])
def test_specks_hairs_and_whole_frames_are_translated(model, scene, where):
    photo, mask = scene[0], np.zeros((130, 210), bool)
    mask[where] = True
    result = model.render(model.read(photo, mask), *model.direction(**DIRECTION))
    kept = ~result.changed()
    np.testing.assert_array_equal(np.asarray(result.picture)[kept], np.asarray(photo)[kept])
    assert np.isfinite(model.outlines(photo, mask, **DIRECTION)[0].pixels).all()


def test_as_a_module_it_draws_the_outline_that_translating_does(model, scene):
    read, (source, target) = model.read(scene[0], scene[1][0]), model.direction(**DIRECTION)
    windows, crops = model.crops(read, read.instances, source)
    cutouts = torch.cat([crops.cutouts(), torch.zeros_like(crops.cutouts())])
    drawn, nothing = model(cutouts, source, target)
    assert (drawn - model.redrawn(read.instances, windows, crops, source, target)[0])[3].abs().mean() < 0.02
    assert not nothing.any()


def test_the_drawing_tells_how_deep_inside_a_pixel_lies():
    masks = torch.zeros(1, 1, 64, 64)
    masks[..., 8:56, 8:56] = 1
    filled, near, far, grain = dense_drawing(masks, torch.ones(1, 1, 4, 4))[0, :, 32, [0, 8, 13, 32]]
    assert (filled.tolist(), grain.tolist()) == ([-1, 1, 1, 1], [0, 1, 1, 1])
    assert near[0] < near[1] < near[2] == pytest.approx(1)
    assert far[0] < far[1] < far[2] < far[3] == pytest.approx(1)


def test_painters_train_on_the_filled_outline(data, tmp_path):
    examples = trainer(data, tmp_path, size=64, points=8, held_out=0).batches.examples
    for crop, points in zip(examples.pixels.numpy(), (p for own in examples.extras for p in own), strict=True):
        mask = crop[..., 3] >= 128
        rows, columns = (np.flatnonzero(mask.any(axis))[[0, -1]] + [0, 1] for axis in (1, 0))
        traced = Outline(points, (columns.mean(), rows.mean()), max(*np.diff(rows), *np.diff(columns)) / 2)
        assert iou(mask, traced.mask((64, 64))) > 0.88


@pytest.mark.parametrize("settings", [{"lr_halving_steps": 3}, {"recipe": "paper"}])
def test_replayed_steps_equal_eager_ones(data, tmp_path, monkeypatch, settings):
    eager, replayed = (trainer(data, tmp_path / name, classes=["box", "ellipse"], **settings) for name in "ab")
    expected = [eager.step() for _ in range(7)]
    pretend_cuda_graphs(monkeypatch, replayed)
    actual = [replayed.step() for _ in range(7)]
    assert len(replayed._runner._graphs) == (2 if eager.config.r1_gamma else 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


def test_accumulating_batches_adds_no_outline_updates(data, tmp_path):
    trained = trainer(data, tmp_path, accumulate=3)
    trained.step()
    assert trained.state["outline_adam"].get_buffer("ids/step") == TINY["outline_updates"]


def test_a_resumed_run_equals_an_unbroken_one(data, tmp_path):
    unbroken = trainer(data, tmp_path / "a").fit(steps=4, progress=False)
    trainer(data, tmp_path / "b").fit(steps=2, progress=False)
    resumed = ObjectTrainer(out=tmp_path / "b", resume=True, device="cpu").fit(steps=4, progress=False)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_format_1_model_translates_as_it_did():
    folder = Path(__file__).parents[1] / "fixtures" / "format-1"
    stored, mask = hitfast.load(folder / "shape.safetensors", "cpu"), shape_mask("ellipse", 1.5, 1.2)
    (picture,) = stored.translate(tiny.picture(size=(96, 96)), mask, to="triangle")
    assert np.abs(np.asarray(picture, float) - np.asarray(Image.open(folder / "shape.png"))).mean() < 0.2


@pytest.mark.parametrize(
    ("settings", "message"), [({"points": 3}, "from 8 to 256"), ({"halvings": 4}, "at least 64 for 4 halvings")]
)
def test_settings_that_cannot_work_are_refused(data, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        trainer(data, tmp_path, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_on_a_gpu_the_step_is_a_graph_with_no_sync(data, tmp_path, scene, recipe):
    kernel_sized = {"size": 64, "width": 16, "halvings": 2, "outline_width": 64}
    trained = trainer(data, tmp_path, device="cuda", recipe=recipe, **kernel_sized)
    for _ in range(6):
        trained.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with ops.record_paths() as taken:
            steps = [trained.step() for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not taken
    for name in "outline/back_translation", "painter/matching":
        assert len({losses[name].item() for losses in steps if losses[name].isfinite()}) == 4
    on_gpu, on_cpu = trained.fit(steps=12, progress=False), hitfast.load(tmp_path, "cpu")
    points, expected = (model.outlines(*scene, **DIRECTION)[0].points for model in (on_gpu, on_cpu))
    np.testing.assert_allclose(points, expected, atol=1e-3)
    assert on_gpu.translate(*scene, **DIRECTION)[0].size == scene[0].size
