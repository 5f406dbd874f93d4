"""A patched model computes what it did before, on the ops."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hitfast
from hitfast import ops
from hitfast.nn.patching import steps
from hitfast.ops.selfcheck import relative_error
from tests.conftest import kernels_on
from tests.nn import hosts
from tests.nn.hosts import HOSTS, Resnet, SampleNorm, Skip, Styled, StyledNorm, assert_same, inputs_for, twins
from tests.ops.norm_cases import ALL_KERNELS, backends


@pytest.fixture(params=["small", "as if large"])
def _either_form(request, monkeypatch):
    """Convolutions are rewritten only on maps that are too large for a quick test."""
    monkeypatch.setattr(steps, "_repays_new_weights", lambda *_: request.param != "small")


BOTH_FORMS = pytest.mark.usefixtures("_either_form")


@BOTH_FORMS
@ALL_KERNELS
@pytest.mark.parametrize(("host", "norms"), [(Resnet, 9), (hosts.Assigning, 6), (Styled, 5)])
def test_each_kind_of_generator_runs_every_norm_on_a_kernel(kernel_device, host, norms):
    model, patched = twins(host, kernel_device)
    ran = assert_same(model, patched, inputs_for(model))
    assert sum(op in ("adain", "instance_norm", "sample_norm") for op in ran) == norms


@BOTH_FORMS
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("batch", "size"), [(1, (9, 11)), (3, (8, 10))])
def test_the_rewrites_are_exact_in_float64(host, batch, size):
    model, patched = twins(host, dtype=torch.float64)
    assert assert_same(model, patched, inputs_for(model, batch, size), 1e-6 if host is hosts.Assigning else 1e-11)


@backends("cpu")
@pytest.mark.parametrize("host", HOSTS)
def test_under_autocast_the_error_is_no_larger_than_before(kernel_device, host):
    model, patched = twins(host, kernel_device)
    inputs = inputs_for(model, 4, (32, 32))
    exact = hosts.results(model, inputs)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        before, after = hosts.results(model, inputs), hosts.results(patched, inputs)
    for mine, theirs, truth in zip(after, before, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert relative_error(mine, truth) < 2 * relative_error(theirs, truth)


@BOTH_FORMS
@pytest.mark.parametrize("host", [Resnet, Styled])
def test_a_gradient_penalty(host):
    def penalty_gradients(model):
        x, *rest = inputs
        (slope,) = torch.autograd.grad(model(x.requires_grad_(), *rest).square().sum(), x, create_graph=True)
        found = torch.autograd.grad(slope.view(len(x), -1).square().sum(), list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    model, patched = twins(host)
    inputs = inputs_for(model)
    with kernels_on("host"), ops.strict(False):
        assert relative_error(penalty_gradients(patched), penalty_gradients(model)) < 1e-3


def test_one_image_in_several_styles(kernel_device):
    model, patched = twins(Styled, kernel_device)
    assert_same(model, patched, [inputs_for(model, 1)[0], inputs_for(model, 3)[1]])


def test_autocast_is_told_apart_when_the_input_is_half_precision_already():
    model, patched = twins(lambda: nn.Sequential(nn.InstanceNorm2d(3), nn.ReflectionPad2d(1)))
    x = torch.randn(2, 3, 4, 5).bfloat16()
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            assert patched(x).dtype == model(x).dtype == (torch.float32 if enabled else torch.bfloat16)


def test_a_frozen_weight_gets_no_gradient_computed(kernel_device):
    weights = [torch.randn(4, 4, 3, 3, device=kernel_device, requires_grad=needed) for needed in (False, True)]
    converted = steps.convert_weights(*weights)
    assert [(x.requires_grad, x.stride(1)) for x in converted] == [(False, 1), (True, 1)]


@pytest.mark.parametrize(("per_sample", "unbiased", "outside", "offset"), list(product([0, 1], repeat=4)))
def test_each_convention_of_a_hand_written_norm(per_sample, unbiased, outside, offset):
    formula = {"per_sample": per_sample, "unbiased": bool(unbiased), "outside": outside, "offset": offset}
    model, patched = twins(partial(SampleNorm, 3, eps=3e-4, **formula))
    ran = assert_same(model, patched, [torch.randn(2, 3, 2, 3) / 50])
    assert ran == ["sample_norm" if per_sample else "instance_norm"]


class GivenNorm(nn.Module):
    def forward(self, x, shift, scale):
        std, mean = torch.std_mean(x, (2, 3), keepdim=True)
        return (x - mean) / (std + 1e-8) * scale[:, :, None, None] + shift[:, :, None, None]


@pytest.mark.parametrize(
    ("build", "shapes", "op"),
    [
        (partial(StyledNorm, 4), [(2, 4, 3, 5), (2, 5)], "adain"),
        (partial(StyledNorm, 4), [(2, 4, 3, 5), (1, 5)], "adain"),
        (partial(StyledNorm, 4), [(1, 4, 3, 5), (3, 5)], "adain"),
        (partial(StyledNorm, 4, offset=0, shift_first=True), [(2, 4, 3, 5), (2, 5)], "adain"),
        (partial(StyledNorm, 4, norm=nn.InstanceNorm1d), [(2, 4, 9), (2, 5)], "adain"),
        (partial(StyledNorm, 4, norm=nn.InstanceNorm1d, affine=True), [(2, 4, 9), (2, 5)], "instance_norm"),
        (GivenNorm, [(2, 4, 3, 5), (2, 4), (2, 4)], "adain"),
        (partial(nn.InstanceNorm1d, 4, affine=True), [(2, 4, 9)], "instance_norm"),
        (partial(nn.InstanceNorm3d, 4, eps=0.1), [(2, 4, 2, 3, 4)], "instance_norm"),
    ],
)
def test_each_source_of_the_scale_and_shift(build, shapes, op):
    assert assert_same(*twins(build), [torch.randn(shape) for shape in shapes]) == [op]


def test_dropout_keeps_its_random_numbers_and_vanishes_in_eval():
    model, patched = twins(partial(Resnet, dropout=True))
    for training in (True, False, True):
        assert len(assert_same(model.train(training), patched.train(training), inputs_for(model))) == 9


class Nested(nn.Module):
    """A U-Net level, whose first activation changes the input that the skip connection then reads."""

    def __init__(self, *inner):
        super().__init__()
        down, up = nn.Conv2d(3, 3, 4, 2, 1), nn.ConvTranspose2d(6 if inner else 3, 3, 4, 2, 1)
        self.body = nn.Sequential(nn.LeakyReLU(0.2, True), down, *inner, nn.ReLU(True), up, nn.InstanceNorm2d(3))

    def forward(self, x):
        return torch.cat([x, self.body(x)], 1)


def test_an_activation_in_place_is_seen_by_all_who_hold_its_input():
    model, patched = twins(lambda: Nested(Nested()))
    assert len(assert_same(model, patched, inputs_for(model))) == 2
    x = torch.full((1, 3, 8, 8), -1.0)
    patched(x)
    assert torch.equal(x, torch.full_like(x, -0.2))


class Awkward(nn.Module):
    """Sums that must not be merged blindly: of a broadcast, of a value with itself, and one that is read twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.offset = nn.Conv2d(3, 3, 1), nn.InstanceNorm2d(3), nn.Parameter(torch.randn(3, 1, 1))

    def forward(self, x):
        raw = self.conv(x)
        y = F.pad(self.norm(raw) + self.offset, (1, 1, 1, 1), "reflect")[..., 1:-1, 2:]
        y = self.norm(y)
        y = self.norm(y + y)
        return F.relu(y) + y + self.norm(raw * raw) + raw.mean((2, 3), keepdim=True)


def test_steps_with_several_readers_or_a_broadcast():
    model, patched = twins(Awkward)
    assert len(assert_same(model, patched, inputs_for(model))) == 4


PADS = [nn.ReflectionPad2d, nn.ReplicationPad2d, nn.ZeroPad2d, nn.CircularPad2d]
LAYERS = [
    *(partial(pad, width) for pad in PADS for width in (1, 2)),
    *(partial(nn.Conv2d, 4, 4, side, padding=padding) for side in (1, 3) for padding in (0, side // 2)),
    *(partial(nn.Conv2d, 4, 4, side, padding=side // 2, padding_mode="reflect") for side in (3, 5, 7)),
    partial(nn.Conv2d, 4, 4, 3, padding=2, dilation=2, groups=2),
    partial(nn.Conv2d, 4, 4, (1, 3), padding="same"),
    *[partial(nn.InstanceNorm2d, 4, affine=affine) for affine in (False, True)] * 3,
    *(nn.ReLU, partial(nn.LeakyReLU, 0.1), nn.Tanh, partial(nn.Upsample, scale_factor=2), partial(nn.AvgPool2d, 2)),
    *(partial(lambda pad: Skip(*hosts.stage(4, 4, pad=pad)[:3]), pad) for pad in PADS),
]


@BOTH_FORMS
@pytest.mark.parametrize("gpu_rules", [False, True])
@settings(max_examples=40)
@given(layers=st.lists(st.sampled_from(LAYERS), min_size=2, max_size=6), batch=st.integers(1, 2))
def test_any_sequence_of_layers(gpu_rules, layers, batch):
    if sum(getattr(layer, "func", None) in (nn.AvgPool2d, nn.Upsample) for layer in layers) > 2:
        layers = layers[:2]
    model, patched = twins(
        lambda: nn.Sequential(*(build() for build in layers), nn.InstanceNorm2d(4)), dtype=torch.float64
    )
    with kernels_on("host" if gpu_rules else "cpu"), ops.strict(False):
        assert assert_same(model, patched, [torch.randn(batch, 4, 41, 38, dtype=torch.float64)], 1e-8)


def test_example_inputs_compare_the_whole_model():
    model = Styled()
    report = hitfast.patch(model, inputs_for(model))
    assert 0 < max(report.differences) < 1e-4
    assert "outputs differ by" in str(report)
