"""The modules of hitfast.nn, against the same layers in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hitfast.nn as hnn
from hitfast import ops
from tests.nn.hosts import STYLE, SampleNorm, StyledNorm, assert_same
from tests.ops.norm_cases import ALL_KERNELS


class Plain(nn.Module):
    """A function of another module's parameters."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(*inputs)


@ALL_KERNELS
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_instance_norm_takes_torchs_arguments_and_state(kernel_device, axes, batch):
    theirs, ours = (
        getattr(space, f"InstanceNorm{axes}d")(4, 1e-3, 0.1, True, device=kernel_device) for space in (nn, hnn)
    )
    nn.init.normal_(theirs.weight), nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert assert_same(theirs, ours, [torch.randn(*batch, 4, *(5, 3, 4)[:axes]).to(kernel_device)]) == ["instance_norm"]


def test_running_statistics_take_torchs_path():
    theirs, ours = (space.InstanceNorm2d(3, track_running_stats=True) for space in (nn, hnn))
    x = torch.randn(2, 3, 4, 5)
    for training in (True, False):
        assert torch.equal(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with ops.strict(), pytest.raises(ops.FallbackError, match="running statistics"):
        ours(x)


@pytest.mark.parametrize("per_sample", [False, True])
def test_the_other_conventions(per_sample):
    theirs = SampleNorm(3, per_sample=per_sample, offset=1, eps=0.1)
    formula = {"correction": 1, "eps_outside": True, "scale_offset": 1, "per_sample": per_sample, "activation": "relu"}
    ours = hnn.InstanceNorm2d(3, 0.1, affine=True, **formula)
    assert not ours.weight.any()
    ours.load_state_dict({"weight": theirs.scale, "bias": theirs.shift})
    x = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(ours(x), theirs(x).relu())


def test_adain_loads_a_styled_norm_of_stargan():
    theirs, ours = StyledNorm(4), hnn.AdaIN(4, STYLE, scale_offset=1)
    ours.load_state_dict(theirs.state_dict())
    assert assert_same(theirs, ours, [torch.randn(2, 4, 3, 5), torch.randn(2, STYLE)]) == ["adain"]


def test_adain_starts_near_a_scale_of_one_and_takes_a_ready_style():
    assert hnn.AdaIN(4, 400).modulation(torch.zeros(1, 400))[0].sub(1).abs().max() < 0.06
    x, skip, style = torch.randn(2, 4, 7), torch.randn(2, 4, 7), torch.randn(2, 8)
    expected = (F.instance_norm(x) * style[:, :4, None] + style[:, 4:, None]).relu() + skip
    torch.testing.assert_close(hnn.AdaIN(4, activation="relu")(x, style, skip), expected)


def reflected_conv(x, conv):
    return F.conv2d(F.pad(x, (conv.weight.shape[-1] // 2,) * 4, "reflect"), conv.weight, groups=conv.groups)


@pytest.mark.parametrize("style_dim", [None, STYLE])
def test_adain_res_block(style_dim):
    def plain(x, style):
        numbers = torch.cat([block.norm1.fc(style), block.norm2.fc(style)], 1) if style_dim else style
        gamma1, beta1, gamma2, beta2 = numbers[..., None, None].chunk(4, 1)
        hidden = (F.instance_norm(reflected_conv(x, block.conv1)) * (1 + gamma1) + beta1).relu()
        return x + F.instance_norm(reflected_conv(hidden, block.conv2)) * (1 + gamma2) + beta2

    block = hnn.AdaINResBlock(4, style_dim, scale_offset=1)
    assert_same(Plain(block, plain), block, [torch.randn(2, 4, 6, 7), torch.randn(2, style_dim or 16)])


def test_bottlenext_block():
    def plain(x):
        hidden = F.instance_norm(reflected_conv(F.instance_norm(block.reduce(x)).relu(), block.grouped)).relu()
        return x + F.instance_norm(block.expand(hidden))

    block = hnn.BottlenextBlock(64)
    assert block.grouped.weight.shape == (32, 2, 3, 3)
    assert_same(Plain(block, plain), block, [torch.randn(2, 64, 6, 7)])


@pytest.mark.parametrize(("side", "mode"), [(3, "zeros"), (5, "reflect")])
def test_upsample_conv_loads_a_conv2d(side, mode):
    conv, ours = (
        nn.Conv2d(3, 4, side, 1, side // 2, padding_mode=mode),
        hnn.UpsampleConv2d(3, 4, side, padding_mode=mode),
    )
    ours.load_state_dict(conv.state_dict())
    assert_same(nn.Sequential(nn.Upsample(scale_factor=2), conv), ours, [torch.randn(2, 3, 5, 6)])


def test_nested_gaussians_learn_a_tree_and_keep_their_stored_keys():
    torch.manual_seed(0)
    gaussians, nested = hnn.NestedGaussians(3, 8), torch.tensor([[0, 0, 0], [1, 0, 0], [1, 0, 0]]).bool()
    assert list(gaussians.state_dict()) == ["mean", "logvar"]
    before = gaussians.divergence(nested)
    gaussians.fit(nested, 60)
    assert gaussians.divergence(nested) < before * 0.7
    noise = torch.randn(1, 8)
    assert torch.equal(gaussians.styles(torch.tensor([0]), noise), noise)


def test_entropy_loss_is_lowest_for_sure_and_varied_samples():
    loss, below = hnn.HierarchicalEntropyLoss([2]), torch.ones(1, 2, dtype=torch.bool)
    torch.testing.assert_close(loss(50 * torch.eye(2)[None], below), -torch.tensor(2.0).log())
    torch.testing.assert_close(loss(torch.zeros(1, 2, 2), below), torch.tensor(0.0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hnn.InstanceNorm2d(3, activation="gelu"), "unknown activation"),
        (lambda: hnn.InstanceNorm2d(3, track_running_stats=True, correction=1), "combined with correction=1"),
        (lambda: hnn.AdaIN(3)(torch.zeros(1, 3, 4), torch.zeros(1, 3)), r"style \[N, 6\]"),
        (lambda: hnn.AdaINResBlock(3)(torch.zeros(1, 3, 4, 4), torch.zeros(1, 6)), r"style \[N, 12\]"),
        (lambda: hnn.AdaINResBlock(3, padding_mode="mirror"), "unknown padding_mode"),
        (lambda: hnn.BottlenextBlock(24), "16 groups"),
        (lambda: hnn.UpsampleConv2d(3, 3, 4), "odd"),
        (lambda: hnn.UpsampleConv2d(2, 4)(torch.zeros(1, 4, 3, 3)), "takes 2 channels"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
