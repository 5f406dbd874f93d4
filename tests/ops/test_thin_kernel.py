from functools import partial

import pytest
import torch
import torch.nn.functional as F

from hitfast import ops
from hitfast.ops.thin_conv import THIN_HALO
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract

# Side, stride, padding, input and output channels, and a size that takes several tiles each way.
CASES = [
    (7, 1, 3, 3, 64, (11, 35)),
    (7, 1, 0, 4, 8, (7, 7)),
    (7, 2, 3, 3, 40, (19, 70)),
    (7, 2, 0, 2, 8, (10, 12)),
    (4, 2, 1, 3, 64, (18, 67)),
    (4, 2, 0, 2, 16, (5, 4)),
    (7, 1, 3, 64, 3, (10, 29)),
    (7, 1, 0, 24, 4, (9, 8)),
    (7, 1, 6, 8, 1, (1, 2)),
]


def draw(side, inputs, outputs, size, device, dtype=torch.bfloat16, samples=2):
    generator, shapes = contract.seeded(), [(samples, inputs, *size), (outputs, inputs, side, side)]
    return [torch.randn(s, generator=generator).to(device, dtype, memory_format=torch.channels_last) for s in shapes]


@pytest.mark.parametrize("kernel_device", ["one_sm", ON_GPU], indirect=True)
@pytest.mark.parametrize(("side", "stride", "padding", "inputs", "outputs", "size"), CASES)
def test_all_three_kernels_match_float64(kernel_device, side, stride, padding, inputs, outputs, size):
    call = partial(ops.conv2d_act, stride=stride, padding=padding)
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (kernel_device.type == "cuda" or size[0] < 10)]:
        with ops.record_paths() as taken:
            contract.assert_matches_float64(call, draw(side, inputs, outputs, size, kernel_device, dtype))
        assert [step.op for step in taken if step.path == "cuda"] == ["thin_conv2d", "thin_conv2d backward"]


@pytest.mark.gpu
@pytest.mark.parametrize(("side", "stride", "padding", "inputs", "outputs"), [case[:5] for case in CASES])
def test_large_images(side, stride, padding, inputs, outputs):
    call = partial(ops.conv2d_act, stride=stride, padding=padding)
    contract.assert_matches_float64(call, draw(side, inputs, outputs, (150, 131), "cuda", samples=9))


@pytest.mark.parametrize("channels", [(3, 8), (8, 3)])
@pytest.mark.parametrize(("mode", "padded"), [("zeros", False), ("circular", False), ("reflect", True)])
def test_thin_conv2d_in_either_layout_with_any_padding(kernel_device, channels, mode, padded):
    def call(x, weight):
        x = F.pad(x, [THIN_HALO] * 4, mode) if padded else x
        return ops.thin_conv2d(x, weight, padding_mode=mode, padded_input=padded)

    x, weight = draw(7, *channels, (6, 9), kernel_device, samples=1)
    for given in x, x.contiguous():
        contract.assert_matches_float64(call, [given, weight], slack=1.5)
    assert call(x.contiguous(), weight).is_contiguous()


@pytest.mark.parametrize(("side", "stride", "channels"), [(4, 2, (3, 8)), (7, 1, (8, 2))])
def test_second_and_batched_derivatives(kernel_device, side, stride, channels):
    call = partial(ops.conv2d_act, stride=stride, padding=1)
    inputs = draw(side, *channels, (7, 9), kernel_device, samples=1)
    contract.assert_second_derivatives(call, inputs, slack=3)
    y = call(*(leaves := contract.leaves(inputs)))
    upstream = torch.randn(2, *y.shape, generator=contract.seeded()).to(y)
    with ops.strict(False):
        batched = torch.autograd.grad(y, leaves, upstream, retain_graph=True, is_grads_batched=True)
    contract.assert_close([gradient[1] for gradient in batched], torch.autograd.grad(y, leaves, upstream[1]), slack=2)


def test_torch_features(kernel_device):
    inputs = draw(4, 3, 8, (6, 8), kernel_device)
    contract.assert_same_under_torch_features(partial(ops.conv2d_act, stride=2, padding=1), inputs)


def test_expanded_gradient(kernel_device):
    contract.assert_matches_float64(
        lambda *inputs: ops.thin_conv2d(*inputs).sum(), draw(7, 8, 3, (8, 8), kernel_device), 3
    )
