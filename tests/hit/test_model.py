from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import hitfast
from hitfast import InputError
from hitfast.data.images import to_pixels
from hitfast.training import storage
from tests import tiny


@pytest.fixture(scope="module", params=[tiny.FAST, tiny.PAPER], ids=["fast", "paper"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, tiny.trainer(folder, request.param).fit(steps=2, progress=False)


@pytest.fixture
def model(run):
    return hitfast.load(run[0], device="cpu")


def test_the_loaded_model_is_the_one_that_fit_returned(run, model):
    expected = run[1].translate(tiny.picture(), to="dog", n=2, seed=0)
    assert model.translate(tiny.picture(), to="dog", n=2, seed=0) == expected
    assert hitfast.load(run[0] / "model.safetensors").tree == run[1].tree


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (7, 5), (33, 130), (301, 200), (2000, 1)])
def test_results_have_the_size_of_the_input(model, size, native):
    results = model.translate(tiny.picture(size=size), to="root", n=2, native=native)
    assert [(result.size, result.mode) for result in results] == [(size, "RGB")] * 2


def test_a_seed_repeats_and_leaves_the_global_state_alone(model):
    state = torch.get_rng_state()
    first, again, other = (model.translate(tiny.picture(), to="cat", n=2, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert first == again != other
    assert first[0] != first[1]
    assert model.translate(tiny.picture(), to="cat") != model.translate(tiny.picture(), to="cat")


def test_every_kind_of_input_gives_one_result(model, tmp_path):
    image = tiny.picture(size=(50, 40))
    image.save(tmp_path / "a.png")
    tensor = to_pixels(image).permute(2, 0, 1)
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), np.array(image), tensor, tensor / 255, tensor / 127.5 - 1]
    expected = model.translate(image, to="bird", seed=0)
    assert all(model.translate(form, to="bird", seed=0) == expected for form in forms)


def test_a_reference_gives_its_style(model):
    size = (model.config.size,) * 2
    image, reference = tiny.picture(0, size), tiny.picture(1, size)
    (result,) = model.translate(image, like=reference)
    batch = (to_pixels(image) / 127.5 - 1).permute(2, 0, 1)[None]
    expected = model(batch, model.style_of(reference))[0].permute(1, 2, 0) * 127.5 + 127.5
    assert (to_pixels(result) - expected).abs().max() <= 0.51
    assert model.translate(image, like=tiny.picture(2)) != [result]


def test_inner_nodes_draw_from_what_was_trained(model):
    with torch.no_grad():
        model.gaussians.logvar[1:] = -30
    nearest = torch.cdist(model.sample_style("dog", 100, seed=0), model.gaussians.mean).argmin(1)
    drawn = {model.tree.name(node) for node in nearest.tolist()}
    assert drawn == ({"beagle", "basset", "samoyed"} if model.config.recipe == "fast" else {"dog"})


def test_the_module_is_differentiable_and_treats_samples_apart(model):
    images = (torch.rand(3, 3, 37, 50) * 2 - 1).requires_grad_()
    styles = model.sample_style("dog", 3).requires_grad_()
    result = model(images, styles)
    assert result.shape == images.shape
    assert result.abs().max() <= 1
    assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(result.sum(), (images, styles)))
    torch.testing.assert_close(model(images[1:2], styles[1:2]), result[1:2], atol=1e-4, rtol=0)
    assert model(images[:0], styles[:0]).shape == (0, 3, 37, 50)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.zeros(3, 32, 32), torch.zeros(1, 8)), r"\[N, 3, H, W\].*\[3, 32, 32\]"),
        (lambda m: m(torch.zeros(1, 3, 8, 8).byte(), torch.zeros(1, 8)), "floats"),
        (lambda m: m(torch.zeros(2, 3, 8, 8), "cat"), "as from sample_style, not str"),
        (lambda m: m(tiny.picture(), m.sample_style("cat")), "takes a tensor, not Image"),
        (lambda m: list(m.render(tiny.picture(), m.sample_style("cat")[0])), "as from sample_style"),
        (lambda m: m(torch.zeros(2, 3, 8, 8), m.sample_style("cat", 3)), r"styles of shape \[2, \d+\], not \[3"),
        (lambda m: m.translate(tiny.picture()), "either"),
        (lambda m: m.translate(tiny.picture(), to="cat", like=tiny.picture()), "either"),
        (lambda m: m.translate(tiny.picture(), like=tiny.picture(), n=2), "one result"),
        (lambda m: m.translate(tiny.picture(), to="cat", n=0), "at least 1"),
        (lambda m: m.translate(tiny.picture(), to="cat", seed=-1), "seed must"),
        (lambda m: m.translate(torch.zeros(2, 3, 8, 8), to="cat"), r"not \(2, 3, 8, 8\)"),
        (lambda m: m.translate(Image.new("RGB", (4097, 4096)), to="cat", native=True), "limit of 16.8 megapixels"),
    ],
)
def test_bad_arguments(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_files_that_are_no_model(run, tmp_path, monkeypatch):
    whole = (run[0] / "model.safetensors").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-100])
    save_file({"w": torch.zeros(1)}, tmp_path / "foreign")
    with monkeypatch.context() as future:
        future.setattr(storage, "FORMAT_VERSION", 99)
        run[1].save(tmp_path / "newer")
    for path, message in [
        (tmp_path / "cut", "damaged"),
        (tmp_path / "foreign", "not a hitfast model"),
        (run[0] / "checkpoint.safetensors", "not a hitfast model"),
        (tmp_path / "newer", "version 99.*upgrade"),
        (tmp_path / "absent", "does not exist"),
        (Path(tmp_path), "has no model.safetensors"),
    ]:
        with pytest.raises(InputError, match=message):
            hitfast.load(path)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_models_of_format_1_still_translate_as_they_did(recipe):
    """The fixtures must never be written again: they stand for the files that users have."""
    folder = Path(__file__).parents[1] / "fixtures/format-1"
    model = hitfast.load(folder / f"{recipe}.safetensors", device="cpu")
    style = model.gaussians.mean[None, model.tree.find("dog/samoyed")]
    (result,) = model.render(folder / "source.png", style)
    assert np.abs(np.array(result, int) - np.array(Image.open(folder / f"{recipe}.png"), int)).max() <= 1
