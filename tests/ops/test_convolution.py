from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from hitfast import ops
from hitfast.ops import forking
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


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("call", [conv2d, partial(ops.upsample_conv2d, padding_mode="reflect")], ids=["conv", "up"])
def test_a_float32_island_stays_so_in_a_backward_under_autocast(kernel_device, call, create_graph):
    inputs = contract.leaves([x.to(memory_format=torch.channels_last) for x in draw(kernel_device, 5, torch.float32)])
    y = call(*inputs)
    with ops.strict(False), torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = torch.autograd.grad(y, inputs, y.detach(), retain_graph=True)
        with torch.autocast(kernel_device.type, torch.bfloat16):
            found = torch.autograd.grad(y, inputs, y.detach(), create_graph=create_graph)
    contract.assert_close(found, expected, slack=100 if y.is_cuda else 10)


@pytest.mark.parametrize("needed", [(True, True, True), (True, False, True), (False, True, True), (True, False, False)])
def test_a_capture_asks_for_each_gradient_once(monkeypatch, needed):
    asked = []

    def gradients(wanted):
        asked.append(tuple(wanted))
        return [i if want else None for i, want in enumerate(wanted)]

    monkeypatch.setattr(forking, "is_capturing", lambda _: True)
    with FlopCounterMode(display=False):
        found = forking.side_by_side(gradients, needed, torch.device("cpu"))
    assert list(found) == [i if need else None for i, need in enumerate(needed)]
    assert tuple(map(sum, zip(*asked, strict=True))) == needed
    assert not any(wanted[0] and any(wanted[1:]) for wanted in asked)
