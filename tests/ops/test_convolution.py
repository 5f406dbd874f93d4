from functools import partial

import pytest
import torch
import torch.nn.functional as F

from hitfast.ops.convolution import conv2d
from tests.ops import operator_contract as contract


def draw(device, side, dtype=torch.float64):
    shapes = (2, 8, 9, 10), (16, 8, side, side)
    return [torch.randn(shape, generator=contract.seeded()).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize(("side", "stride", "padding"), [(3, 1, 1), (4, 2, 1), (2, (2, 3), 0), (1, 2, (0, 1))])
def test_a_gradient_penalty_equals_pytorchs(kernel_device, side, stride, padding):
    def penalty(convolve, x, weight):
        y = convolve(x, weight, None, stride, padding)
        return sum(g.square().sum() for g in torch.autograd.grad(y.sin().sum(), (x, weight), create_graph=True))

    ours, theirs = (contract.results(partial(penalty, f), draw(kernel_device, side)) for f in (conv2d, F.conv2d))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
def test_both_gradients_arrive_in_a_graph():
    with torch.backends.cudnn.flags(True, deterministic=True):
        contract.assert_replays_in_a_graph(partial(conv2d, padding=1), draw("cuda", 3, torch.bfloat16))
