from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hitfast import ops
from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.grouped_conv_kernel import GROUP_WIDTHS
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import assert_matches_float64, results, seeded

HALF_DTYPES = [torch.bfloat16, torch.float16]
REFLECTED = partial(ops.grouped_conv2d, padding_mode="reflect")


def draw(shape, group_width, device="cpu", dtype=torch.bfloat16, whole=False):
    """x, weight and bias. With whole numbers every sum is exact, so a result can differ only by its last rounding."""
    generator = seeded()
    shapes = shape, (shape[1], group_width, 3, 3), shape[1:2]
    x, weight, bias = (torch.randn(size, generator=generator) for size in shapes)
    drawn = [x.contiguous(memory_format=torch.channels_last), weight, bias]
    return [(value.round() if whole else value).to(device, dtype) for value in drawn]


def assert_exact(padding_mode, inputs):
    call = partial(ops.grouped_conv2d, padding_mode=padding_mode)
    found = results(call, inputs)
    with ops.reference_only():
        exact = results(call, contract.in_float64(inputs))
    torch.testing.assert_close(found, [value.to(inputs[0]) for value in exact], rtol=0, atol=0)
    assert all(image.is_contiguous(memory_format=torch.channels_last) for image in found[:2])


@pytest.mark.parametrize("padding_mode", PADDING_MODES)
def test_reference_is_the_conv2d_module(padding_mode):
    module = torch.nn.Conv2d(12, 18, 3, padding=1, groups=3, padding_mode=padding_mode, dtype=torch.float64)
    x = torch.randn(2, 12, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(ops.grouped_conv2d(x, module.weight, module.bias, padding_mode=padding_mode), module(x))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("group_width", GROUP_WIDTHS)
def test_every_group_width_over_a_slab_and_a_half(kernel_device, group_width, dtype):
    assert_exact("reflect", draw((2, 96, 9, 18), group_width, kernel_device, dtype, whole=True))


# Sides that put the last pixel, and the one that it reflects, on either side of a tile's edge.
@pytest.mark.parametrize("size", [(2, 2), (3, 3), (8, 16), (9, 17), (10, 18), (7, 15), (25, 49)], ids=str)
@pytest.mark.parametrize("padding_mode", PADDING_MODES)
def test_borders_are_exact(kernel_device, padding_mode, size):
    assert_exact(padding_mode, draw((1, 16, *size), 8, kernel_device, torch.float16, whole=True))


@pytest.mark.parametrize("size", [(1, 1), (1, 20), (20, 1)], ids=str)
@pytest.mark.parametrize("padding_mode", ["zeros", "replicate", "circular"])
def test_sides_of_one_pixel(kernel_device, padding_mode, size):
    assert_exact(padding_mode, draw((2, 16, *size), 4, kernel_device, torch.float16, whole=True))


@pytest.mark.parametrize("kernel_device", ["one_sm", "rtx3060", ON_GPU], indirect=True)
@pytest.mark.parametrize("group_width", [16, 32])
def test_blocks_that_stream_several_tiles(kernel_device, group_width):
    samples = 500 if kernel_device.type == "cuda" else 11
    assert_exact("replicate", draw((samples, 32, 9, 17), group_width, kernel_device, whole=True))


@settings(max_examples=15)
@given(st.data())
def test_any_shape_stride_and_offset(kernel_device, data):
    group_width, dtype = data.draw(st.sampled_from(GROUP_WIDTHS)), data.draw(st.sampled_from(HALF_DTYPES))
    channels = data.draw(st.integers(1, 5)) * max(16, group_width)
    shape = data.draw(st.integers(1, 2)), channels, data.draw(st.integers(3, 12)), data.draw(st.integers(3, 20))
    x, weight, bias = draw(shape, group_width, kernel_device, dtype, whole=True)
    shifted = x.new_empty(x.numel() + 1)[1:].as_strided(shape, x.stride()).copy_(x)
    x = data.draw(st.sampled_from([x, shifted, x[..., 1:, 1:], x.mT, x[:1].expand(2, -1, -1, -1)]))
    weight = data.draw(st.sampled_from([weight, weight.contiguous(memory_format=torch.channels_last), weight.mT]))
    bias = data.draw(st.sampled_from([[], [bias], [bias.repeat(2)[::2]]]))
    assert_exact(data.draw(st.sampled_from(PADDING_MODES)), [x, weight, *bias])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_error_is_within_twice_pytorchs(kernel_device, dtype):
    contract.assert_as_accurate_as_pytorch(REFLECTED, draw((2, 32, 12, 20), 16, kernel_device, dtype))


def test_autocast_with_float32_operands(kernel_device):
    inputs = draw((1, 16, 5, 6), 4, kernel_device, torch.float32, whole=True)
    with torch.autocast(kernel_device.type, torch.float16):
        found = results(REFLECTED, inputs)
    assert [value.dtype for value in found] == [torch.float16, *[torch.float32] * 3]
    with ops.reference_only():
        contract.assert_close(found, results(REFLECTED, contract.in_float64(inputs)), slack=0)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone_from_an_expanded_one(kernel_device, wanted):
    inputs = draw((1, 16, 5, 6), 4, kernel_device, torch.float16, whole=True)
    exact = contract.leaves(contract.in_float64(inputs))
    with ops.reference_only():
        REFLECTED(*exact).sum().backward()
    inputs[wanted].requires_grad_()
    REFLECTED(*inputs).sum().backward()
    assert torch.equal(inputs[wanted].grad.cpu().double(), exact[wanted].grad)


def test_second_derivatives(kernel_device):
    x, weight, bias = draw((1, 16, 5, 6), 4, kernel_device)
    contract.assert_second_derivatives(REFLECTED, [x, weight, bias], slack=4)


@pytest.mark.parametrize("operands", [2, 3])
def test_torch_features(kernel_device, operands):
    inputs = draw((2, 16, 5, 6), 4, kernel_device)[:operands]
    contract.assert_same_under_torch_features(lambda *inputs: REFLECTED(*inputs), inputs)
    torch.library.opcheck(
        torch.ops.hitfast.grouped_conv2d, (*[*contract.leaves(inputs), None][:3], "reflect", None, 1.0)
    )


@pytest.mark.gpu
def test_cuda_graph():
    contract.assert_replays_in_a_graph(REFLECTED, draw((8, 128, 96, 96), 8, "cuda"))


@pytest.mark.parametrize(
    ("shape", "group_width", "change", "reason"),
    [
        ((1, 16, 5, 6), 4, lambda x: x.float(), "float32"),
        ((1, 16, 5, 6), 4, lambda x: x.contiguous(), "channels-last"),
        ((1, 48, 5, 6), 12, lambda x: x, "4, 8, 16 or 32"),
        ((1, 24, 5, 6), 4, lambda x: x, "multiple of 16"),
        ((2, 16, 5, 6), 4, lambda x: x[:0] if x.shape[0] == 2 else x, "empty"),
    ],
)
def test_what_no_kernel_covers_takes_the_reference(kernel_device, shape, group_width, change, reason):
    inputs = [change(value) for value in draw(shape, group_width, kernel_device, whole=True)]
    with ops.strict(False), ops.record_paths() as taken:
        assert_matches_float64(REFLECTED, inputs, slack=2)
    assert any(step.path == "reference" and reason in step.reason for step in taken)


def test_wrong_arguments():
    x, weight, _ = draw((1, 16, 1, 6), 4)
    with pytest.raises(ValueError, match="a 1x6 map is too small to reflect"):
        REFLECTED(x, weight)
    with pytest.raises(ValueError, match=r"not \[16, 3, 3, 3\]"):
        ops.grouped_conv2d(x, weight[:, :3])
    with pytest.raises(ValueError, match="unknown padding_mode 'mirror'"):
        ops.grouped_conv2d(x, weight, padding_mode="mirror")
