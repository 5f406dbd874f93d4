import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hitfast
from hitfast import InputError, ObjectTrainer, ops
from hitfast.data.instances import Instance
from hitfast.data.scenes import Scene
from hitfast.data.toy import draw_object
from hitfast.objects.batches import is_clean
from tests import tiny
from tests.objects import small, toy_scores
from tests.training.test_graphs import pretend_cuda_graphs

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture(params=["split fast", "pyramid fast", "split paper", "pyramid paper"])
def recipe(request, tmp_path):
    method, name = request.param.split()
    if name == "paper":
        return small.PAPER | {"method": method}
    tiny.write_backbone(tmp_path / "net")
    return small.FAST | {"method": method, "backbone": tmp_path / "net", "keep_pose": "always"}


@pytest.mark.parametrize("recipe", ["pyramid fast", "split paper"], indirect=True)
def test_replayed_steps_equal_eager_ones(tmp_path, monkeypatch, recipe):
    eager, replayed = (small.trainer(tmp_path / name, recipe) for name in "ab")
    steps = 7 if eager.config.r1_gamma else 4
    expected = [eager.step() for _ in range(steps)]
    pretend_cuda_graphs(monkeypatch, replayed)
    actual = [replayed.step() for _ in range(steps)]
    assert len(replayed._runner._graphs) == (2 if eager.config.r1_gamma else 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_on_a_gpu_the_step_is_a_graph_of_our_kernels_with_no_sync(tmp_path, recipe):
    trainer = small.trainer(tmp_path / "run", recipe, device="cuda", width=16)
    with ops.record_paths() as taken:
        for _ in range(6):
            trainer.step()
    assert {step.path for step in taken} <= {"cuda", "triton"}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with ops.record_paths() as taken:
            losses = torch.stack([trainer.step()["generator/cycle"] for _ in range(4)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not taken
    assert len(losses[losses.isfinite()].unique()) == 4
    picture, mask = draw_object("circle", 50, np.random.default_rng(0))
    (result,) = trainer.fit(steps=12, progress=False).translate(picture, mask, to="triangle")
    assert result.size == picture.size
    assert result.tobytes() != picture.tobytes()


def test_a_step_in_bfloat16_follows_the_one_in_float32(tmp_path):
    exact, half = (small.trainer(tmp_path / p, method="pyramid", precision=p).step() for p in ("fp32", "bf16"))
    torch.testing.assert_close(half, exact, rtol=0.05, atol=0.01)


def test_a_resumed_run_equals_an_unbroken_one_and_its_model_loads(tmp_path):
    whole = small.trainer(tmp_path / "whole", method="pyramid", accumulate=2)
    model = whole.fit(steps=3, progress=False)
    small.trainer(tmp_path / "parts", method="pyramid", accumulate=2).fit(steps=1, progress=False)
    resumed = ObjectTrainer(out=tmp_path / "parts", resume=True, device="cpu")
    resumed.fit(steps=3, progress=False)
    torch.testing.assert_close(resumed.state.state_dict(), whole.state.state_dict(), rtol=0, atol=0)
    assert whole.state["average"].updates == 3
    example = *draw_object("circle", 50, np.random.default_rng(0)), "triangle"
    assert hitfast.load(tmp_path / "parts", "cpu").translate(*example) == model.translate(*example)
    with pytest.raises(InputError, match="keeps its classes"):
        ObjectTrainer(out=tmp_path / "parts", resume=True, device="cpu", classes=["triangle", "circle"])


@pytest.mark.parametrize("name", ["pyramid-fast", "split-paper"])
def test_a_model_of_format_1_still_gives_its_picture(name):
    model = hitfast.load(FORMAT_1 / f"{name}.safetensors", "cpu")
    (picture,) = model.translate(tiny.picture(), small.rectangle((40, 40), 8, 10, 30, 34), to="triangle")
    assert np.abs(np.asarray(picture, int) - Image.open(FORMAT_1 / f"{name}.png")).mean() < 0.5


@pytest.mark.parametrize("name", ["pyramid-fast", "split-paper", "shape"])
def test_runs_of_format_1_resume_whole(tmp_path, name):
    """The fixtures must never be written again: they stand for the files that users have."""
    shutil.unpack_archive(FORMAT_1 / f"{name}-run.zip", run := tmp_path / "run")
    stored = {name: tensor.clone() for name, tensor in load_file(run / "checkpoint.safetensors").items()}
    trainer = ObjectTrainer(small.shapes(tmp_path / "shapes"), run, resume=True, device="cpu")
    found = trainer.state.state_dict() | {"rng.cpu": trainer.rng.get_state()}
    torch.testing.assert_close(found, stored, rtol=0, atol=0)
    assert trainer.steps == 2
    assert all(loss.isfinite() for loss in trainer.step().values())


def test_poses_are_kept_only_between_classes_of_like_shapes(tmp_path):
    for name in "ab":
        shutil.copytree(small.shapes(tmp_path / "shapes") / "train/circle", tmp_path / "alike" / name)
    assert "generator/edge" in small.trainer(tmp_path / "one", data=tmp_path / "alike").step()
    assert "generator/edge" not in small.trainer(tmp_path / "other").step()


def test_a_step_moves_every_network(tmp_path):
    trainer = small.trainer(tmp_path / "run", method="pyramid")
    before = {name: weight.clone() for name, weight in trainer.state.named_parameters() if weight.ndim == 4}
    trainer.step()
    after = dict(trainer.state.named_parameters())
    assert [name for name, weight in before.items() if weight.equal(after[name])] == []


def test_a_crop_is_mirrored_with_its_masks(tmp_path):
    trainer = small.trainer(tmp_path / "run", batch_size=16)
    trainer.batches.load(0)
    loaded = trainer.batches._pixels
    crops = trainer.batches.current(trainer.rng, torch.float32)
    pixels = torch.cat([crops.colours / 2 + 0.5, crops.masks, crops.hidden], 1).mul(255).round().permute(0, 2, 3, 1)
    kept, mirrored = ((pixels == version).flatten(1).all(1) for version in (loaded, loaded.flip(2)))
    assert (kept ^ mirrored).all()
    assert 0 < kept.sum() < len(kept)


def test_the_pyramid_scales_each_class_by_its_median_size(tmp_path):
    for name, sides in {"giraffe": (30, 40, 50, 64), "sheep": (2, 10, 20, 22)}.items():
        for side in sides:
            for kind, image in ("images", tiny.picture(size=(64, 64))), ("masks", None):
                (folder := tmp_path / "data" / name / kind).mkdir(parents=True, exist_ok=True)
                (image or Image.fromarray(small.rectangle((64, 64), 0, 0, side, side))).save(folder / f"{side}.png")
    trainer = small.trainer(tmp_path / "run", data=tmp_path / "data", method="pyramid")
    assert trainer.model().fills == [0.75, 0.375]
    assert trainer.batches.examples.counts == [3, 3]
    widths = (trainer.batches.examples.pixels[..., 3] > 127).any(1).sum(1)
    assert widths.tolist() == [24] * 3 + [12] * 3
    assert small.trainer(tmp_path / "other", data=tmp_path / "data").batches.examples.counts == [4, 4]


def test_cleaning_drops_instances_in_pieces_but_not_for_a_speck():
    scene, body = Scene(tiny.picture(size=(99, 99)), [], []), small.rectangle((99, 99), 0, 0, 40, 40)
    assert is_clean(Instance.of(body | small.rectangle((99, 99), 50, 50, 51, 51)), scene)
    assert not is_clean(Instance.of(body | small.rectangle((99, 99), 50, 50, 60, 60)), scene)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "splits"}, "one of split, pyramid"),
        ({"size": 36}, "multiple of 8"),
        ({"branches": 4}, "at most 3"),
        ({"classes": ["circle"]}, "takes two classes"),
        ({"classes": ["circle", "circle"]}, "must differ"),
        ({"mask_values": "one"}, "whole numbers"),
        ({"mask_values": [7]}, "show no object"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_folder(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        small.trainer(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "other"), [("circle", "triangle"), ("triangle", "circle")])
def test_the_toy_scores_tell_the_classes_apart(name, other):
    for seed in range(20):
        picture, mask = map(np.asarray, draw_object(name, 64, np.random.default_rng(seed)))
        box, mask = Instance.of(mask > 0)
        pixels = picture[box.slices].astype(float)
        flat = np.broadcast_to(pixels[mask].mean(0), pixels.shape)
        assert [toy_scores.has_shape(mask, claim) for claim in (name, other)] == [True, False]
        claims = (pixels, name), (pixels, other), (flat, name)
        assert [toy_scores.has_texture(shown, mask, claim) for shown, claim in claims] == [True, False, False]
