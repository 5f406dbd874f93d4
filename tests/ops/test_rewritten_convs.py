from functools import partial

import pytest
import torch
import torch.nn.functional as F

from hitfast import ops
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.blocks import depth_to_space, space_to_depth
from hitfast.ops.thin_conv import THIN_HALO, conv_by_blocks
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import assert_close, in_float64, results

MODES = pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
DEVICES = pytest.mark.parametrize("device", ["cpu", ON_GPU])


def pad(x, reach, mode):
    return F.pad(x, [reach] * 4, "constant" if mode == "zeros" else mode)


def plain(x, weight, bias, mode):
    return F.conv2d(pad(x, weight.shape[-1] // 2, mode), weight, bias, groups=x.shape[1] // weight.shape[1])


def inputs(size, k, channels=(4, 6), groups=1, layout=torch.contiguous_format, device="cpu"):
    torch.manual_seed(0)
    shapes = (2, channels[0], *size), (channels[1], channels[0] // groups, k, k), (channels[1],)
    x, weight, bias = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    x, weight = (tensor.contiguous(memory_format=layout) for tensor in (x, weight))
    return [tensor.requires_grad_() for tensor in (x, weight, bias)]


def assert_same_function(actual, expected, arguments):
    """Values, gradients, and the gradients of a gradient penalty."""
    torch.testing.assert_close(actual, expected)
    first = [torch.autograd.grad(y.square().sum(), arguments, create_graph=True) for y in (actual, expected)]
    torch.testing.assert_close(*first)
    torch.testing.assert_close(*(torch.autograd.grad(grads[0].square().sum(), arguments) for grads in first))


@DEVICES
@MODES
@LAYOUTS
@pytest.mark.parametrize(("k", "groups"), [(1, 1), (3, 1), (5, 1), (7, 1), (5, 2)])
@pytest.mark.parametrize("size", [(2, 2), (3, 8), (6, 5)])
def test_upsample_conv2d_is_exact(size, k, groups, layout, mode, device):
    x, weight, bias = arguments = inputs(size, k, groups=groups, layout=layout, device=device)
    actual = ops.upsample_conv2d(x, weight, bias, padding_mode=mode)
    assert actual.is_contiguous(memory_format=layout)
    packed = ops.upsample_conv2d(*arguments, padding_mode=mode, packed=True)
    torch.testing.assert_close(packed, space_to_depth(actual, 2))
    assert_same_function(actual, plain(F.interpolate(x, scale_factor=2), weight, bias, mode), arguments)


@MODES
@pytest.mark.parametrize("k", [3, 5])
def test_upsample_conv2d_under_autocast_is_as_accurate_as_torch(mode, k):
    x, weight, bias = (tensor.float() for tensor in inputs((9, 8), k, channels=(32, 16)))
    exact = plain(F.interpolate(x, scale_factor=2), weight, bias, mode)
    with torch.autocast("cpu", torch.bfloat16):
        actual = ops.upsample_conv2d(x, weight, bias, padding_mode=mode)
        rounded = plain(F.interpolate(x, scale_factor=2), weight, bias, mode)
    assert actual.dtype == torch.bfloat16
    assert (actual - exact).norm() < 2 * (rounded - exact).norm()


@DEVICES
@MODES
@pytest.mark.parametrize("padded_input", [False, True])
@pytest.mark.parametrize("channels", [(3, 6), (6, 3)])
@pytest.mark.parametrize("size", [(8, 12), (5, 11)])
def test_thin_conv2d_is_exact_in_both_its_forms(size, channels, padded_input, mode, device):
    x, weight, bias = arguments = inputs(size, 7, channels, device=device)
    for by_blocks in (False, True):
        given = pad(x, THIN_HALO, mode) if padded_input and mode != "zeros" else x
        if by_blocks:
            actual = conv_by_blocks(given, weight, bias, Epilogue(padding_mode=mode), padded_input)
        else:
            actual = ops.thin_conv2d(given, weight, bias, padding_mode=mode, padded_input=padded_input)
        assert_same_function(actual, plain(x, weight, bias, mode), arguments)


def assert_exact_on_kernels(call, expected, arguments, forward):
    """Whole numbers keep every sum exact, in TF32 too. `forward`: the ops that run, in their order."""
    arguments = [tensor.detach().round().float() for tensor in arguments]
    with ops.record_paths() as taken:
        found = results(call, arguments)
    assert [step.op for step in taken] == forward + [f"{op} backward" for op in reversed(forward)]
    assert_close(found, results(expected, in_float64(arguments)), slack=100 if found[0].is_cuda else 0)


@MODES
@pytest.mark.parametrize("size", [(2, 2), (2, 3), (3, 9), (6, 5)])
def test_upsample_conv2d_pads_and_unpacks_by_the_kernel(kernel_device, size, mode):
    assert_exact_on_kernels(
        partial(ops.upsample_conv2d, padding_mode=mode),
        lambda x, weight, bias: plain(F.interpolate(x, scale_factor=2), weight, bias, mode),
        inputs(size, 5, (4, 8), layout=torch.channels_last, device=kernel_device),
        ["upsample_conv2d" if mode in ("zeros", "reflect") else "bias_act", "bias_act"],
    )


@pytest.mark.parametrize("dtype", contract.FLOAT_DTYPES)
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_upsample_conv2d_on_the_kernels_is_accurate_to_the_second_derivative(kernel_device, mode, dtype):
    arguments = inputs((5, 4), 5, (16, 8), layout=torch.channels_last, device=kernel_device)
    arguments = [tensor.detach().to(dtype) / 8 for tensor in arguments]
    for packed in False, True:
        call = partial(ops.upsample_conv2d, padding_mode=mode, packed=packed)
        contract.assert_matches_float64(call, arguments, slack=100 if dtype == torch.float32 else 2)
    contract.assert_second_derivatives(call, [tensor.float() for tensor in arguments], slack=300)


@MODES
@pytest.mark.parametrize("channels", [(3, 8), (8, 3)])
@pytest.mark.parametrize("size", [(8, 12), (5, 11)])
def test_thin_conv2d_packs_and_finishes_by_the_kernel(kernel_device, size, channels, mode):
    assert_exact_on_kernels(
        partial(ops.thin_conv2d, padding_mode=mode, activation="relu", pad=1),
        lambda x, weight, bias: pad(plain(x, weight, bias, mode).relu(), 1, mode),
        inputs(size, 7, channels, layout=torch.channels_last, device=kernel_device),
        ["bias_act"] * (2 if size == (8, 12) else 3 if mode == "zeros" else 4),
    )


@pytest.mark.parametrize(
    "transform", [partial(torch.compile, fullgraph=True, backend="aot_eager"), torch.func.functionalize]
)
def test_upsample_conv2d_reflects_the_same_when_traced(transform):
    def call(x, weight, bias):
        return ops.upsample_conv2d(x, weight, bias, padding_mode="reflect")

    arguments = inputs((4, 5), 5)
    torch.testing.assert_close(results(transform(call), arguments), results(call, arguments))


def test_blocks_are_numbered_row_column_channel():
    x = torch.arange(8).view(1, 2, 2, 2)
    assert space_to_depth(x, 2).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert torch.equal(depth_to_space(space_to_depth(x, 2), 2), x)


@pytest.mark.parametrize("op", [ops.upsample_conv2d, ops.thin_conv2d])
def test_wrong_shapes_are_named(op):
    x, weight, bias = inputs((6, 6), 5)
    for arguments, message in [
        ((x[0], weight), "4-D"),
        ((x, weight[..., :4, :4]), "k odd"),
        ((x[:, :3], weight), r"\[O, 3 / groups"),
        ((x, weight, bias[:2]), r"bias \[6\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)
