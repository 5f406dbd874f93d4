"""The residual block against its plain formulation."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hitfast import ops
from hitfast.ops.norm_reference import is_channels_last
from tests.ops.norm_cases import ALL_KERNELS, LAYOUTS, draw, results


@pytest.fixture(autouse=True)
def _exact_convolutions():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def plain_block(x, w1, w2, gamma1, beta1, gamma2, beta2, mode="reflect"):
    def layer(h, weight, gamma, beta):
        h = F.pad(h, (weight.shape[-1] // 2,) * 4, mode.replace("zeros", "constant"))
        h = F.instance_norm(F.conv2d(h, weight))
        return h if gamma is None else h * gamma[..., None, None] + beta[..., None, None]

    return x + layer(layer(x, w1, gamma1, beta1).relu(), w2, gamma2, beta2)


def assert_same(block, plain, inputs):
    grad = torch.randn_like(plain(*inputs))
    for found, exact in zip(
        results(block, inputs, grad), results(plain, [x.double() for x in inputs], grad), strict=True
    ):
        assert_close(found.double(), exact, rtol=0, atol=2e-5 * float(exact.abs().max()))


@ALL_KERNELS
@LAYOUTS
@pytest.mark.parametrize("mode", ["reflect", "zeros", "replicate", "circular"])
def test_a_chain_hands_its_padding_along(kernel_device, channels_last, mode):
    x = draw(2, 8, 6, 7, device=kernel_device, channels_last=channels_last)
    inputs = [x, draw(3, 2, 8, 8, 3, 3, device=kernel_device), draw(3, 4, 6, 8, device=kernel_device)]

    def chain(x, weights, styles):
        block = partial(ops.adain_resblock, padding_mode=mode)
        x = block(x, *weights[0], *styles[0], styles_per_sample=3, padded_output=True)
        x = block(x, *weights[1], *styles[1], padded_input=True, padded_output=True)
        return block(x, *weights[2], *styles[2], padded_input=True)

    def plain(x, weights, styles):
        x = x.repeat_interleave(3, 0)
        for pair, four in zip(weights, styles, strict=True):
            x = plain_block(x, *pair, *four, mode)
        return x

    assert_same(chain, plain, inputs)
    assert_close(chain(*inputs), plain(*inputs), rtol=1e-4, atol=1e-4)  # without gradients, the skip is a view
    assert is_channels_last(chain(*inputs)) == channels_last


@ALL_KERNELS
def test_without_styles_and_with_wider_kernels(kernel_device):
    inputs = [draw(*shape, device=kernel_device) for shape in [(2, 4, 8, 9), (6, 4, 5, 5), (4, 6, 5, 5)]]
    unstyled = dict.fromkeys(["gamma1", "beta1", "gamma2", "beta2"])
    assert_same(partial(ops.adain_resblock, **unstyled), partial(plain_block, **unstyled), inputs)


@ALL_KERNELS
def test_autocast_decides_the_dtype(kernel_device):
    x = draw(2, 8, 6, 6, device=kernel_device, channels_last=True)
    rest = [*draw(2, 8, 8, 3, 3, device=kernel_device), *draw(4, 2, 8, device=kernel_device)]
    with torch.autocast(kernel_device.type, torch.bfloat16):
        found = ops.adain_resblock(x, *rest)
    assert_close(found, plain_block(x, *rest).bfloat16(), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("shapes", [((4, 4, 2, 2), (4, 4, 2, 2)), ((4, 3, 3, 3), (4, 4, 3, 3)), ((4, 4, 3), (4, 4, 3))])
def test_wrong_weights_are_named(shapes):
    with pytest.raises(ValueError, match="adain_resblock takes"):
        ops.adain_resblock(torch.ones(1, 4, 6, 6), *map(torch.ones, shapes), None, None, None, None)
