from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hitfast import ops
from hitfast.ops import bias_act_kernel
from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.bias_act import apply_epilogue
from hitfast.ops.bias_act_reference import Epilogue
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import FLOAT_DTYPES, assert_matches_float64, results, seeded

LEAKY_REFLECTED = partial(ops.bias_act, activation="leaky_relu", pad=1)


def draw(shape, device="cpu", dtype=torch.float32, block=1):
    """Whole numbers, zero among them: with a slope of a quarter, every sum is exact in float32."""
    generator = seeded()
    x, bias = (torch.randn(size, generator=generator).mul(2).round() for size in (shape, shape[1] // block**2))
    return [x.to(device, dtype, memory_format=torch.channels_last), bias.to(device)]


def assert_exact(call, inputs):
    with ops.record_paths() as taken:
        found = results(call, inputs)
    assert [(step.op, step.path) for step in taken] == [("bias_act", "cuda"), ("bias_act backward", "cuda")]
    with ops.reference_only():
        exact = results(call, contract.in_float64(inputs))
    torch.testing.assert_close(found, [b.to(a) for a, b in zip(found, exact, strict=True)], rtol=0, atol=0)
    assert all(image.is_contiguous(memory_format=torch.channels_last) for image in found[:2])


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(("activation", "plain"), [(None, torch.clone), ("relu", F.relu), ("leaky_relu", F.leaky_relu)])
def test_reference_is_the_three_torch_ops(mode, activation, plain):
    x, bias = draw((2, 3, 5, 6))
    expected = F.pad(plain(x + bias[:, None, None]), (2,) * 4, mode.replace("zeros", "constant"))
    found = ops.bias_act(x, bias, activation=activation, negative_slope=0.01, pad=2, padding_mode=mode)
    assert torch.equal(found, expected)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 8, 12, 35, 264])
def test_every_dtype_and_width(kernel_device, channels, dtype):
    assert_exact(partial(LEAKY_REFLECTED, negative_slope=0.25), draw((2, channels, 5, 7), kernel_device, dtype))


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(("size", "pad"), [((2, 2), 1), ((3, 3), 1), ((4, 9), 3), ((11, 10), 4)], ids=str)
def test_halos_that_copy_a_pixel_many_times(kernel_device, mode, size, pad):
    call = partial(ops.bias_act, activation="relu", pad=pad, padding_mode=mode)
    assert_exact(call, draw((2, 4, *size), kernel_device))


@pytest.mark.parametrize(("mode", "pad"), [("zeros", 3), ("replicate", 3), ("circular", 1)])
def test_a_side_of_one_pixel(kernel_device, mode, pad):
    assert_exact(partial(ops.bias_act, pad=pad, padding_mode=mode), draw((2, 4, 1, 3), kernel_device))


@pytest.mark.parametrize("kernel_device", ["one_sm", ON_GPU], indirect=True)
def test_blocks_that_take_several_rounds(kernel_device):
    samples = 400 if kernel_device.type == "cuda" else 3
    assert_exact(partial(LEAKY_REFLECTED, negative_slope=0.25), draw((samples, 64, 19, 23), kernel_device, torch.half))


@settings(max_examples=60)
@given(st.data())
def test_any_shape_packing_stride_and_offset(kernel_device, data):
    block, output_block = (data.draw(st.sampled_from([1, 2, 4])) for _ in range(2))
    channels, dtype = data.draw(st.sampled_from([1, 3, 4, 8, 24])), data.draw(st.sampled_from(FLOAT_DTYPES))
    sides = [4 * data.draw(st.integers(1, 3)) // block for _ in range(2)]
    larger, bias = draw((2, channels * block**2, *(side + 1 for side in sides)), kernel_device, dtype, block)
    x = larger[..., 1:, 1:].clone(memory_format=torch.channels_last)
    shifted = x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    x = data.draw(st.sampled_from([x, shifted, larger[..., 1:, 1:], x.mT, x[:1].expand(3, -1, -1, -1)]))
    bias = data.draw(st.sampled_from([[], [bias], [bias.to(dtype).repeat(2)[::2]]]))
    slope, pad = data.draw(st.sampled_from([0, 0.25, -0.5])), data.draw(st.sampled_from([0, 2]))
    epilogue = Epilogue(slope, pad, data.draw(st.sampled_from(PADDING_MODES)), block, output_block)
    assert_exact(lambda x, bias=None: apply_epilogue(x, bias, epilogue), [x, *bias])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_error_is_within_twice_pytorchs(kernel_device, dtype):
    x, bias = (torch.randn_like(value) for value in draw((2, 16, 9, 10), kernel_device, dtype))
    contract.assert_as_accurate_as_pytorch(LEAKY_REFLECTED, [x, bias.to(dtype)])


def test_a_frozen_bias_gets_no_gradient_computed(kernel_device, monkeypatch):
    x, bias = draw((2, 8, 5, 6), kernel_device)
    y, launches, launch = LEAKY_REFLECTED(x.requires_grad_(), bias), [], bias_act_kernel.launch
    monkeypatch.setattr(bias_act_kernel, "launch", lambda *arguments: launches.append(arguments) or launch(*arguments))
    y.sum().backward()
    [(name, _, _, grad_bias, *_)] = launches
    assert (name, grad_bias) == ("bias_act_backward", None)


def test_backward_keeps_one_bit_a_value(kernel_device):
    x, bias = contract.leaves(draw((2, 16, 5, 6), kernel_device, torch.bfloat16))
    y = LEAKY_REFLECTED(x, bias)
    kept = [tensor for tensor in y.grad_fn.saved_tensors if tensor is not None]
    assert sum(tensor.nbytes for tensor in kept) == x.numel() // 8


@pytest.mark.parametrize("epilogue", [Epilogue(0.2, 2, "reflect", 2, 4), Epilogue(1.0, 1, "replicate", 2)], ids=str)
def test_higher_derivatives_stay_on_the_kernel(kernel_device, epilogue):
    def penalty(x, bias):
        value = apply_epilogue(x, bias, epilogue).pow(3).mean()
        for _ in range(2):
            value = sum(grad.square().sum() for grad in torch.autograd.grad(value, (x, bias), create_graph=True))
        return value

    assert_matches_float64(penalty, draw((2, 16, 4, 2), kernel_device, block=2))  # under strict


@pytest.mark.parametrize("order", ["jacobian", "hessian"])
def test_gradients_batched_by_vmap(kernel_device, order):
    def derivative(inputs):
        def function(x, bias):
            return apply_epilogue(x, bias, Epilogue(0.25, 1, "reflect", 2)).pow(3).sum()

        return getattr(torch.autograd.functional, order)(function, tuple(inputs), vectorize=True)

    inputs = draw((1, 16, 2, 1), kernel_device, block=2)
    with ops.strict(False):
        torch.testing.assert_close(derivative(inputs), derivative([x.double() for x in inputs]), check_dtype=False)


@pytest.mark.parametrize("operands", [1, 2])
def test_torch_features(kernel_device, operands):
    inputs = draw((2, 8, 5, 6), kernel_device)[:operands]
    contract.assert_same_under_torch_features(lambda *inputs: LEAKY_REFLECTED(*inputs), inputs)
    x, bias = [*contract.leaves(inputs), None][:2]
    torch.library.opcheck(torch.ops.hitfast.bias_act, (x, bias, None, *Epilogue(0.2, 1, "reflect")))


@pytest.mark.gpu
def test_cuda_graph():
    contract.assert_replays_in_a_graph(LEAKY_REFLECTED, draw((8, 64, 64, 64), "cuda", torch.bfloat16))


@pytest.mark.parametrize(
    ("change", "reason"),
    [(torch.Tensor.double, "float64"), (torch.Tensor.contiguous, "channels-last"), (lambda x: x[:0], "empty")],
)
def test_what_no_kernel_covers_takes_the_reference(kernel_device, change, reason):
    x, bias = draw((2, 8, 5, 6), kernel_device)
    with ops.strict(False), ops.record_paths() as taken:
        assert torch.equal(LEAKY_REFLECTED(change(x), bias).float(), change(LEAKY_REFLECTED(x, bias)).float())
    assert taken[0].path == "reference"
    assert reason in taken[0].reason


@pytest.mark.parametrize("kernel_device", ["cpu", "host", ON_GPU], indirect=True)
def test_conv2d_act_is_the_convolution_then_bias_act(kernel_device, request):
    x, weight, bias = draw((2, 3, 8, 10), kernel_device)[0], *draw((8, 8, 4, 4), kernel_device)
    weight, after = weight[:, :3], {"activation": "leaky_relu", "negative_slope": 0.25, "pad": 1}
    with ops.record_paths() as taken:
        found = results(partial(ops.conv2d_act, stride=2, padding=1, **after), [x, weight, bias])
    assert len(taken) == (0 if request.node.callspec.params["kernel_device"] == "cpu" else 2)
    with ops.reference_only():
        plain = results(lambda x, w, b: ops.bias_act(F.conv2d(x, w, b, 2, 1), **after), [x, weight, bias])
    torch.testing.assert_close(found, plain)


def test_wrong_arguments():
    x, bias = draw((1, 4, 3, 6))
    weight = torch.ones(2, 4, 1, 1)
    for call, message in [
        (lambda: ops.bias_act(x[0]), r"float \[N, C, H, W\]"),
        (lambda: ops.bias_act(x, bias[:3]), r"bias \[4\], not \[3\]"),
        (lambda: ops.bias_act(x, pad=3), "3x6 map is at most 2"),
        (lambda: ops.bias_act(x, pad=-1), "by 0 or more"),
        (lambda: ops.bias_act(x, activation="gelu"), "unknown activation"),
        (lambda: ops.conv2d_act(x[0], weight), "4-D input"),
        (lambda: ops.conv2d_act(x, weight, bias), r"bias \[2\], not \[4\]"),
        (lambda: ops.conv2d_act(x, weight, None, 2, pad=2), "2x3 map is at most 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
