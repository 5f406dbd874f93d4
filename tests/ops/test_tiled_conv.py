from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from hitfast import ops
from hitfast.ops import tiled_conv
from hitfast.ops.thin_conv import THIN_HALO
from tests.ops import operator_contract as contract

# Side, stride, padding, input and output channels, and a size that the tiles do not fill.
CASES = [
    (3, 1, 1, 64, 72, (9, 37)),
    (3, 1, 0, 128, 64, (12, 14)),
    (3, 1, 2, 64, 64, (1, 130)),
    (4, 2, 1, 64, 80, (7, 103)),
    (4, 2, 0, 64, 64, (26, 22)),
    (7, 1, 3, 3, 64, (9, 35)),
    (7, 1, 0, 64, 3, (11, 40)),
    (7, 1, 6, 70, 1, (1, 128)),
]


def draw(side, inputs, outputs, size):
    generator, shapes = contract.seeded(), [(2, inputs, *size), (outputs, inputs, side, side)]
    images = [torch.randn(s, generator=generator).contiguous(memory_format=torch.channels_last) for s in shapes]
    return [*images, torch.randn(outputs, generator=generator)]


def tiled(call):
    """The same call, which fails unless it takes the tiles or kernels are off."""

    def checked(*inputs):
        with ops.record_paths() as taken:
            y = call(*inputs)
        assert ops.paths.settings.reference_only or ("tiled_conv2d", "cpu", "") in taken
        return y

    return checked


@pytest.mark.parametrize(("side", "stride", "padding", "inputs", "outputs", "size"), CASES)
def test_error_is_within_twice_pytorchs(side, stride, padding, inputs, outputs, size):
    call = tiled(partial(ops.conv2d_act, stride=stride, padding=padding))
    with contract.deterministic_algorithms():  # which fills new tensors with NaN
        contract.assert_matches_float64(call, draw(side, inputs, outputs, size), slack=0.2)
    if size[0] > 1:  # or else PyTorch's sums are mostly of padding, and exact
        contract.assert_as_accurate_as_pytorch(call, draw(side, inputs, outputs, size)[:2])


@pytest.mark.parametrize(("side", "stride", "channels"), [(3, 1, (64, 64)), (4, 2, (64, 64)), (7, 1, (64, 2))])
def test_bands_that_end_inside_a_sample_and_any_number_of_threads(monkeypatch, side, stride, channels):
    monkeypatch.setattr(tiled_conv, "_POINTS_PER_THREAD", 1)
    monkeypatch.setattr(tiled_conv, "_SHORTEST_BAND", 50)
    call, threads = tiled(partial(ops.conv2d_act, stride=stride, padding=1)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        contract.assert_matches_float64(call, draw(side, *channels, (21 * stride, 53 * stride)))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("channels", [(3, 64), (64, 3)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_thin_convolution_of_padded_input(channels, layout):
    x, weight, bias = draw(7, *channels, (9 + 2 * THIN_HALO, 10 + 2 * THIN_HALO))
    call = tiled(partial(ops.thin_conv2d, padding_mode="reflect", padded_input=True))
    contract.assert_matches_float64(call, [x.contiguous(memory_format=layout), weight.contiguous(), bias])


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_upsampling(mode):
    contract.assert_matches_float64(tiled(partial(ops.upsample_conv2d, padding_mode=mode)), draw(5, 64, 16, (9, 16)))


@pytest.mark.parametrize(("side", "stride", "channels"), [(3, 1, (64, 64)), (4, 2, (64, 64)), (7, 1, (64, 3))])
def test_second_and_batched_derivatives_and_a_backward_under_autocast(side, stride, channels):
    call = tiled(partial(ops.conv2d_act, stride=stride, padding=1))
    inputs = contract.leaves(draw(side, *channels, (22, 25)))
    contract.assert_second_derivatives(call, inputs)
    y = call(*inputs)
    upstream = torch.randn(2, *y.shape, generator=contract.seeded())
    batched = torch.autograd.grad(y, inputs, upstream, retain_graph=True, is_grads_batched=True)
    with torch.autocast("cpu", torch.bfloat16):
        contract.assert_close(torch.autograd.grad(y, inputs, upstream[1]), [gradient[1] for gradient in batched])


def test_autocast_and_small_work_stay_with_pytorch():
    x, weight, _ = draw(3, 64, 64, (16, 16))
    with ops.record_paths() as taken:
        ops.conv2d_act(x[..., :4], weight)
        ops.conv2d_act(x[:, :32], weight[:, :32])
        with torch.autocast("cpu", torch.bfloat16):
            assert ops.conv2d_act(x, weight).dtype == torch.bfloat16
    assert not taken


def test_flop_counters_numpy_sizes_and_dual_gradients_work_as_in_pytorch():
    x, weight, _ = contract.leaves(draw(3, 64, 64, (16, 16)))
    with FlopCounterMode(display=False) as counter:
        ops.conv2d_act(x, weight, padding=1)
    assert counter.get_total_flops() == 2 * x.numel() * weight[0].numel()
    y = tiled(partial(ops.conv2d_act, stride=np.int64(1), padding=(np.int32(1),) * 2))(x, weight)
    tangent = torch.randn_like(y)
    (expected,) = torch.autograd.grad(y, x, tangent, retain_graph=True)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.zeros_like(y), tangent))
        contract.assert_close([forward_ad.unpack_dual(found).tangent], [expected])
