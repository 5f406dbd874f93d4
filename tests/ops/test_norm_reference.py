"""The reference against the formulas in use, and the errors for bad arguments."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hitfast import ops

double = partial(torch.randn, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _reference():
    torch.manual_seed(0)
    with ops.reference_only():
        yield


@pytest.mark.parametrize("shape", [(2, 3, 7), (2, 3, 4, 5), (2, 3, 2, 3, 4)])
def test_instance_norm_is_torchs(shape):
    x, weight, bias = double(shape), double(3), double(3)
    assert_close(ops.instance_norm(x, weight, bias, eps=0.1), F.instance_norm(x, weight=weight, bias=bias, eps=0.1))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_adain_activates_then_adds_then_pads(mode):
    x, residual, gamma, beta = double(2, 3, 4, 5), double(2, 3, 4, 5), double(6, 3), double(6, 3)
    styled = F.instance_norm(x).repeat_interleave(3, 0) * (1 + gamma[..., None, None]) + beta[..., None, None]
    expected = F.leaky_relu(styled, 0.3) + residual.repeat_interleave(3, 0)
    options = {"activation": "leaky_relu", "negative_slope": 0.3, "scale_offset": 1, "styles_per_sample": 3}
    found = ops.adain(x, gamma, beta, residual=residual, pad=2, padding_mode=mode, **options)
    assert_close(found, F.pad(expected, (2, 2, 2, 2), mode.replace("zeros", "constant")))


def test_sample_norm_divides_by_the_unbiased_deviation_plus_eps():
    x, weight, bias = double(2, 3, 4, 5), double(3), double(3)
    flat = x.flatten(1)
    standard = ((flat - flat.mean(1, keepdim=True)) / (flat.std(1, keepdim=True) + 0.1)).view_as(x)
    assert_close(ops.sample_norm(x, weight, bias, eps=0.1), standard * weight[:, None, None] + bias[:, None, None])
    assert_close(ops.sample_norm(x, weight, bias, correction=0, eps_outside=False), F.group_norm(x, 1, weight, bias))


@pytest.mark.parametrize("norm", [ops.adain, ops.sample_norm])
def test_first_and_second_derivatives_match_finite_differences(norm):
    inputs = [double(shape, requires_grad=True) for shape in [(2, 2, 3, 3), (2, 2), (2, 2), (2, 2, 3, 3)]]

    def call(x, gamma, beta, residual):
        return norm(x, gamma, beta, residual=residual, activation="leaky_relu", pad=1)

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_the_output_may_be_overwritten():
    x = double(2, 3, 4, 4, requires_grad=True)
    (expected,) = torch.autograd.grad((F.instance_norm(x).relu() * 2).sum(), x)
    assert_close(torch.autograd.grad(ops.instance_norm(x, activation="relu").mul_(2).sum(), x)[0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 3)}, "1 to 3 spatial axes"),
        ({"x": torch.ones(2, 3, 4, 4, dtype=torch.uint8)}, "takes a float"),
        ({"gamma": torch.ones(2, 4)}, r"\[2, 3\] or \[3\], not \[2, 4\]"),
        ({"activation": "gelu"}, "choose None, 'relu' or 'leaky_relu'"),
        ({"residual": torch.ones(2, 3, 5, 4)}, r"residual of shape \[2, 3, 4, 4\]"),
        ({"residual": torch.ones(3, 3, 4, 4)}, r"residual of shape \[2, 3, 4, 4\]"),
        ({"pad": 1, "padding_mode": "mirror"}, "zeros, reflect, replicate, circular"),
        ({"pad": 4}, "at most 3"),
        ({"pad": -1}, "by 0 or more"),
        ({"x": torch.ones(2, 3, 4), "pad": 1}, r"pads only \[N, C, H, W\]"),
        ({"styles_per_sample": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.adain(**{"x": torch.ones(2, 3, 4, 4), "gamma": None, "beta": None, **arguments})
