from functools import partial

import pytest
import torch

from hitfast import ops
from hitfast.ops.norm_reference import NormOptions
from hitfast.ops.upsample_norm import upsample_norm
from tests.ops import operator_contract as contract

LAYER_NORM = NormOptions(per_sample=True, eps_outside=True, correction=1, slope=0.9, pad=4)
ADAIN = NormOptions(scale_offset=1.0, slope=0.9, padding_mode="zeros")


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def draw(device, sides, outputs, affine):
    generator = contract.seeded()
    x = torch.randn(2, 8, *sides, generator=generator).contiguous(memory_format=torch.channels_last)
    shapes = (outputs, 8, 5, 5), (outputs,), affine, affine
    weight, *rest = (torch.randn(shape, generator=generator) for shape in shapes)
    return [y.to(device) for y in (x, weight / 14, *rest)]


def unbiased(x, weight, gamma, beta):
    return upsample_norm(x, weight, None, gamma, beta, ADAIN)


@pytest.mark.parametrize(("sides", "outputs"), [((5, 7), 8), ((6, 5), 72), ((33, 47), 24), ((5, 130), 40)], ids=str)
def test_both_norms_read_the_packed_result(kernel_device, sides, outputs):
    with ops.record_paths() as taken:
        call = partial(upsample_norm, options=LAYER_NORM)
        contract.assert_matches_float64(call, draw(kernel_device, sides, outputs, (outputs,)), slack=10)
        x, weight, _, gamma, beta = draw(kernel_device, sides, outputs, (2, outputs))
        contract.assert_matches_float64(unbiased, [x, weight, gamma, beta], slack=10)
    on_kernels = {step.op for step in taken if step.path == "cuda"}
    assert on_kernels == {f"{op}{way}" for op in ("upsample_conv2d", "upsample_norm") for way in ("", " backward")}


@pytest.mark.parametrize(("sides", "outputs"), [((4, 9), 8), ((6, 6), 3)], ids=["wide halo", "odd channels"])
def test_other_shapes_are_unpacked_first(kernel_device, sides, outputs):
    call = partial(upsample_norm, options=LAYER_NORM)
    contract.assert_matches_float64(call, draw(kernel_device, sides, outputs, (outputs,)), slack=10)


def test_second_derivatives(kernel_device):
    call = partial(upsample_norm, options=LAYER_NORM)
    contract.assert_second_derivatives(call, draw(kernel_device, (5, 6), 8, (8,)), slack=30)
