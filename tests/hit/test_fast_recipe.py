import dataclasses
import hashlib

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save, save_file

from hitfast import InputError, ops
from hitfast.data.images import from_pixels, to_pixels
from hitfast.data.tree import CategoryTree
from hitfast.gan import losses
from hitfast.gan.backbone import load_backbone
from hitfast.gan.layers import leaky
from hitfast.hit.config import configure
from hitfast.hit.discriminators import ProjectionDiscriminator
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics
from hitfast.nn import NestedGaussians
from tests import tiny


def test_fitted_gaussians_nest_and_keep_apart():
    torch.manual_seed(0)
    tree = CategoryTree(tiny.RAGGED)
    gaussians, nested = NestedGaussians(len(tree), 16), Hierarchy(tree).nested
    gaussians.fit(nested, 400, alpha=50, margin=200)
    kl = ops.pairwise_kl(*gaussians.moments())
    assert kl[nested].max() < 55
    assert kl[tree.leaves][:, tree.leaves].fill_diagonal_(torch.inf).min() > 240


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [32, 48, 64, 96, 128, 256, 512])
def test_networks_fit_each_size(size, device_type):
    config, tree = configure({"size": size, "width": 8, "discriminator_width": 2}, device_type), CategoryTree("ab")
    model, hierarchy = HIT(config, tree), Hierarchy(tree)
    images = torch.rand(1, 3, size, size)
    assert model(images, model.sample_style("a")).shape == images.shape
    (verdict,) = Critics(config, hierarchy, None).pixels(images, hierarchy.paths[:1])
    assert (verdict.realness.shape, verdict.logits.shape) == ((1,), (1, 2))


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [64, 256])
def test_each_devices_defaults_train_two_flat_folders(tmp_path, size, device_type):
    tiny.write_backbone(tmp_path / "net")
    narrow = {"width": 8, "discriminator_width": 4, "feature_width": 8, "batch_size": 2, "gaussian_fit_steps": 5}
    settings = dataclasses.asdict(configure({"size": size, **narrow}, device_type))
    data = tiny.write_tree(tmp_path / "data", ["horse", "zebra"])
    trainer = tiny.trainer(tmp_path / "run", settings, data, backbone=tmp_path / "net")
    before = {name: weight.clone() for name, weight in trainer.state.named_parameters() if "gaussians" not in name}
    assert all(loss.isfinite() for loss in trainer.step().values())
    assert not [name for name, weight in before.items() if torch.equal(weight, trainer.state.get_parameter(name))]


def test_structure_losses_pair_each_source_with_its_own_translations():
    sources = from_pixels(torch.stack([to_pixels(tiny.picture(seed, (64, 64))) for seed in range(2)]))
    inverted = -sources.repeat_interleave(3, 0)
    for loss, shrink in (losses.edge_loss, 1), (losses.layout_loss, 8):
        a, b = F.avg_pool2d(sources, shrink), F.avg_pool2d(inverted, shrink)
        assert loss(a, b) == pytest.approx(0, abs=1e-5)
        assert loss(a, b.flip(0)) > 0.5


def test_the_layout_loss_correlates_the_matrices_of_cosines():
    def cosines(features):
        places = F.normalize(features.flatten(2) - features.mean((2, 3))[..., None], dim=1)
        return (places.mT @ places * (1 - torch.eye(30))).flatten()

    sources, translations = torch.randn(2, 7, 5, 6).double(), torch.randn(6, 7, 5, 6).double().requires_grad_()
    pairs = [torch.stack([cosines(sources[[i // 3]]), cosines(translations[[i]])]) for i in range(6)]
    expected = 1 - torch.stack([pair.corrcoef()[0, 1] for pair in pairs]).mean()
    found = losses.layout_loss(sources, translations)
    torch.testing.assert_close(*([loss, torch.autograd.grad(loss, translations)] for loss in (found, expected)))


def test_a_flat_image_has_no_layout():
    flat = torch.ones(1, 4, 4, 4, requires_grad=True)
    loss = losses.layout_loss(torch.randn(1, 4, 4, 4), flat)
    assert loss == 1
    assert torch.autograd.grad(loss, flat)[0].isfinite().all()


def test_the_projection_discriminator_adds_each_bias_where_its_layer_would():
    critic, images = ProjectionDiscriminator(4, 40, 2, 2).double(), torch.randn(2, 3, 40, 40).double()
    for parameter in critic.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x = critic.stem(images)
    for mix, down, skip in zip(critic.mixes, critic.downs, critic.skips, strict=True):
        x = skip(x) + down(leaky(mix(leaky(x))))
    expected = critic.classifier(leaky(critic.summary(leaky(x).permute(0, 2, 3, 1).flatten(1))))
    torch.testing.assert_close(critic(images, images.new_ones(2, 2))[0].logits, expected)


def test_backbone_equals_the_timm_network(tmp_path):
    resnet = tiny.write_backbone(tmp_path / "net")
    images = torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(resnet.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = resnet.forward_intermediates((images - mean) / std, 4, intermediates_only=True)
    for source in (tmp_path / "net", tmp_path / "net/model.safetensors"):
        backbone = load_backbone(str(source))
        torch.testing.assert_close(backbone(images * 2 - 1, 64), expected, rtol=1e-4, atol=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.stages.modules())


@pytest.mark.parametrize("architecture", ["resnet18", "resnet50"])
def test_a_classic_backbone_equals_timms_and_has_the_digest_that_runs_stored(tmp_path, architecture):
    resnet = tiny.write_backbone(tmp_path / "net", architecture)
    images, weights = torch.rand(1, 3, 32, 32), {k: v for k, v in resnet.state_dict().items() if k[:3] != "fc."}
    mean, std = (torch.tensor(resnet.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    backbone = load_backbone(str(tmp_path / "net"))
    expected = resnet.forward_intermediates((images - mean) / std, 4, intermediates_only=True)
    for ours, theirs in zip(backbone(images * 2 - 1, 32), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.max().item())
    assert backbone.digest == hashlib.sha256(save(weights)).hexdigest()
    (tmp_path / "net/config.json").write_text('{"architecture": "resnet101"}')
    with pytest.raises(InputError, match="not resnet101's weights"):
        load_backbone(str(tmp_path / "net"))


def test_a_step_with_a_backbone_has_every_loss_and_moves_every_weight(tmp_path):
    tiny.write_backbone(tmp_path / "net")
    trainer = tiny.trainer(tmp_path / "run", backbone=tmp_path / "net")
    before = {name: weight.clone() for name, weight in trainer.state.named_parameters()}
    names = {name.removeprefix("generator/") for name in trainer.step()}
    assert names == {
        *("adversarial", "feature", "class", "image", "style", "anchor", "diversity", "layout", "edge"),
        *(f"discriminator/{name}" for name in ("adversarial", "feature", "class", "r1")),
        "structure/correlation",
    }
    still = {name for name, weight in trainer.state.named_parameters() if torch.equal(weight, before[name])}
    assert still == {name for name in before if "gaussians" in name}


def test_a_backbone_that_cannot_be_had_names_the_ways_out(tmp_path, monkeypatch):
    def unreachable(*_):
        raise ConnectionError("no route\nand more lines")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    (tmp_path / "junk.safetensors").write_text("junk")
    for source in ("timm/not-in-the-cache", tmp_path / "missing", tmp_path / "junk.safetensors"):
        with pytest.raises(InputError, match=r"^cannot load the backbone .*--backbone PATH.*--backbone none$"):
            tiny.trainer(tmp_path / "run", backbone=source)
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_takes_its_own_backbone_from_anywhere_and_no_other(tmp_path):
    resnet = tiny.write_backbone(tmp_path / "net")
    tiny.trainer(tmp_path / "run", backbone=tmp_path / "net").fit(steps=1, progress=False)
    moved = (tmp_path / "net").rename(tmp_path / "moved")
    assert tiny.trainer(tmp_path / "run", backbone=moved, resume=True).steps == 1
    save_file({name: 2 * value for name, value in resnet.state_dict().items()}, moved / "model.safetensors")
    with pytest.raises(InputError, match="keeps its backbone"):
        tiny.trainer(tmp_path / "run", backbone=moved, resume=True)
