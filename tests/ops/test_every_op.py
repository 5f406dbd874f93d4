"""What every op must accept, whether it is one kernel or made of several. Each op's own file tests its meaning."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hitfast import ops
from hitfast.ops.selfcheck import relative_error
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import deterministic_algorithms

LEAKY = {"activation": "leaky_relu", "negative_slope": 0.9}  # so that a sign flipped by rounding matters little


class Case(NamedTuple):
    call: Callable
    operands: Callable  # from the batch and the channels to the shapes after the image's
    dtype: torch.dtype = torch.float32  # one that its kernel takes
    multiple: int = 1  # of the channels


def styles(n, c):
    return [(n, c), (n, c)]


def resblock(x, w1, w2, gamma1, gamma2, beta2):
    """With no first shift: the second norm nearly cancels its gradient, which leaves only rounding to compare."""
    return ops.adain_resblock(x, w1, w2, gamma1, None, gamma2, beta2, **LEAKY)


IMAGE_OPS = {
    "adain": Case(partial(ops.adain, pad=1, **LEAKY), styles),
    "instance_norm": Case(partial(ops.instance_norm, **LEAKY), lambda n, c: [(c,), (c,)]),
    "sample_norm": Case(partial(ops.sample_norm, **LEAKY), lambda n, c: [(c,), (c,)]),
    "bias_act": Case(partial(ops.bias_act, pad=1, **LEAKY), lambda n, c: [(c,)]),
    "conv2d_act": Case(partial(ops.conv2d_act, pad=1, **LEAKY), lambda n, c: [(8, c, 3, 3), (8,)]),
    "conv2d_act unpadded": Case(partial(ops.conv2d_act, **LEAKY), lambda n, c: [(8, c, 3, 3), (8,)]),
    "upsample 3x3": Case(partial(ops.upsample_conv2d, padding_mode="reflect"), lambda n, c: [(8, c, 3, 3), (8,)]),
    "upsample 5x5": Case(partial(ops.upsample_conv2d, padding_mode="reflect"), lambda n, c: [(8, c, 5, 5), (8,)]),
    "thin_conv2d": Case(partial(ops.thin_conv2d, padding_mode="reflect", **LEAKY), lambda n, c: [(3, c, 7, 7), (3,)]),
    "adain_resblock": Case(resblock, lambda n, c: [(8, c, 3, 3), (c, 8, 3, 3), (n, 8), *styles(n, c)]),
    "grouped_conv2d": Case(
        partial(ops.grouped_conv2d, padding_mode="reflect"), lambda n, c: [(c, 4, 3, 3), (c,)], torch.bfloat16, 16
    ),
    "bottlenext": Case(
        partial(ops.bottlenext, **LEAKY), lambda n, c: [(16, c, 1, 1), (16, 4, 3, 3), (c, 16, 1, 1)], torch.bfloat16
    ),
}
COMPOSED = [name for name in IMAGE_OPS if name.startswith(("conv", "upsample", "thin", "adain_"))]
EVERY_IMAGE_OP = pytest.mark.parametrize("name", IMAGE_OPS)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 6e-2}  # of several roundings in a row


@pytest.fixture(autouse=True)
def _no_tf32_and_no_timed_choices():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def operands(name, device, shape=(2, 16, 8, 12), dtype=None, seed=0):
    """A channels-last image, then the rest."""
    case, generator = IMAGE_OPS[name], contract.seeded(seed)
    x = torch.randn(shape, generator=generator).contiguous(memory_format=torch.channels_last)
    rest = [torch.randn(size, generator=generator) for size in case.operands(*shape[:2])]
    rest = [y / y[0].numel() ** 0.5 if y.ndim == 4 else y for y in rest]
    return [y.to(device, dtype or case.dtype) for y in (x, *rest)]


def assert_near_float64(call, inputs):
    with ops.reference_only():
        exact = contract.results(call, contract.in_float64(inputs))
    found = contract.results(call, inputs)
    for index, (mine, wanted) in enumerate(zip(found, exact, strict=True)):
        assert mine.shape == wanted.shape
        assert relative_error(mine, wanted) <= TOLERANCE[found[0].dtype], f"result {index}"
    assert [x.dtype for x in found[1:]] == [x.dtype for x in inputs]
    return found


def scattered(x, data):
    """The same values with their axes in any order in memory, with gaps, at any offset."""
    order = data.draw(st.permutations(range(x.ndim)))
    layouts = [(data.draw(st.integers(0, 1)), data.draw(st.sampled_from([1, 1, 2]))) for _ in order]
    room = x.new_full(
        [start + step * x.shape[axis] for axis, (start, step) in zip(order, layouts, strict=True)], torch.nan
    )
    view = room[tuple(slice(start, None, step) for start, step in layouts)]
    return view.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)


@EVERY_IMAGE_OP
@settings(max_examples=12)
@given(data=st.data())
def test_any_shape_strides_offset_and_dtype(kernel_device, name, data):
    sizes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 8, 9]), st.integers(4, 9), st.integers(4, 9))
    n, c, h, w = data.draw(sizes)
    dtype = data.draw(st.sampled_from(contract.FLOAT_DTYPES))
    inputs = operands(
        name, kernel_device, (n, max(c, 2 * name.startswith("bott")) * IMAGE_OPS[name].multiple, h, w), dtype
    )
    with ops.strict(False):
        assert_near_float64(IMAGE_OPS[name].call, [scattered(x, data) for x in inputs])


@EVERY_IMAGE_OP
def test_an_empty_batch(kernel_device, name):
    call, (x, *rest) = IMAGE_OPS[name].call, operands(name, kernel_device, (0, 16, 8, 12))
    with ops.strict(False):
        y, *gradients = contract.results(call, [x, *rest])
    assert y.shape == (0, *call(*operands(name, kernel_device)).shape[1:])
    assert not any(gradient.any() for gradient in gradients)


@EVERY_IMAGE_OP
def test_channels_last_stays_and_the_result_may_be_overwritten(kernel_device, name):
    call, inputs = IMAGE_OPS[name].call, operands(name, kernel_device)
    y, *_ = assert_near_float64(lambda *inputs: call(*inputs).mul_(2), inputs)
    assert y.is_contiguous(memory_format=torch.channels_last)


@EVERY_IMAGE_OP
def test_the_result_may_be_overwritten_on_a_cpu(name):
    call = IMAGE_OPS[name].call
    assert_near_float64(lambda *inputs: call(*inputs).mul_(2), operands(name, "cpu", dtype=torch.float32))


@pytest.mark.parametrize("name", ["adain", "instance_norm", "sample_norm", "bias_act", "grouped_conv2d"])
def test_channels_last_is_never_copied(kernel_device, name):
    call, inputs = IMAGE_OPS[name].call, contract.leaves(operands(name, kernel_device))
    grad = torch.randn_like(call(*inputs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.autograd.grad(call(*inputs), inputs, grad)
        inputs[0].contiguous()  # shows that a copy would be seen
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert [shape for shape in copied if len(shape) == 4 and shape[0] == 2] == [list(inputs[0].shape)]


@EVERY_IMAGE_OP
def test_an_expanded_gradient_and_float32_parameters_under_autocast(kernel_device, name):
    def total(x, *rest):
        with torch.autocast(x.device.type, torch.bfloat16, x.dtype != torch.float64):
            y = IMAGE_OPS[name].call(x, *rest)
        assert y.dtype == x.dtype
        return y.sum(0) + y.square().mean(0)

    x, *rest = operands(name, kernel_device, dtype=torch.float32)
    assert_near_float64(total, [x.bfloat16(), *rest])


@EVERY_IMAGE_OP
def test_a_second_derivative(kernel_device, name):
    def penalty(x, *rest):
        (slope,) = torch.autograd.grad(IMAGE_OPS[name].call(x, *rest).pow(3).sum(), x, create_graph=True)
        return slope

    with ops.strict(False):
        assert_near_float64(penalty, operands(name, kernel_device))


@pytest.mark.parametrize("name", COMPOSED)
def test_composed_ops_under_torch_features(kernel_device, name):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return call(*inputs)

    call, inputs = IMAGE_OPS[name].call, operands(name, kernel_device)
    expected = contract.results(call, inputs)
    torch.compiler.reset()
    for variant in (
        torch.compile(call, fullgraph=True, backend="aot_eager"),
        lambda *inputs: torch.utils.checkpoint.checkpoint(call, *inputs, use_reentrant=False),
        torch.export.export(Module(), tuple(inputs)).module(),
    ):
        contract.assert_close(contract.results(variant, inputs), expected)
    with torch.inference_mode():
        contract.assert_close([call(*inputs)], expected[:1])


def loss_operands(name, device, rows=5):
    draw = partial(torch.randn, generator=contract.seeded())
    if name == "entropy_loss":
        return partial(ops.entropy_loss, level_sizes=(2, 3)), [
            x.to(device) for x in (draw(rows, 3, 5), draw(rows, 5) > 0)
        ]
    gaussians = [draw(rows, 6).to(device) for _ in range(4 if name == "gaussian_kl" else 2)]
    if name == "divergence_loss":
        return partial(ops.divergence_loss, alpha=1.0, margin=8.0), [
            *gaussians,
            (draw(rows, rows) > 0).tril(-1).to(device),
        ]
    return getattr(ops, name), gaussians


def call_and_operands(name, device):
    return (IMAGE_OPS[name].call, operands(name, device)) if name in IMAGE_OPS else loss_operands(name, device)


LOSSES = ["gaussian_kl", "pairwise_kl", "divergence_loss", "entropy_loss"]
EVERY_OP = pytest.mark.parametrize("name", [*IMAGE_OPS, *LOSSES])


@EVERY_OP
def test_deterministic_algorithms_repeat_bit_for_bit(kernel_device, name):
    """The mode also fills new tensors with NaN, which shows any value that a kernel fails to write."""
    call, inputs = call_and_operands(name, kernel_device)
    with deterministic_algorithms():
        torch.testing.assert_close(contract.results(call, inputs), contract.results(call, inputs), rtol=0, atol=0)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func.namespace == "hitfast":
            self.calls[func] = tree_map_only(torch.Tensor, torch.detach, args)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["bias_act", "grouped_conv2d", *LOSSES])
def test_opcheck_of_both_directions(kernel_device, name):
    call, inputs = call_and_operands(name, kernel_device)
    contract.results(call, inputs)
    with OperatorCalls() as seen:
        contract.results(call, inputs)
    assert len(seen.calls) >= 2
    for operator, arguments in seen.calls.items():
        if operator == next(iter(seen.calls)):
            arguments = tree_map_only(torch.Tensor, lambda x: contract.leaves([x])[0], arguments)
        torch.library.opcheck(operator, arguments)


@pytest.mark.gpu
@EVERY_OP
def test_a_side_stream_of_the_last_device_and_a_cuda_graph(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    call, inputs = call_and_operands(name, device)
    expected, side = contract.results(call, inputs), torch.cuda.Stream(device)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize(device)
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)  # a kernel on another stream would run before its inputs are filled
        torch._foreach_copy_(late, inputs)
        found = contract.results(call, late)
    side.synchronize()
    torch.testing.assert_close(found, expected)
    with torch.cuda.device(device):
        contract.assert_replays_in_a_graph(call, inputs)


def assert_repeats_a_small_batch(call, inputs, per_sample, repeats):
    """The output and the first gradient of a long batch that is one short batch over and over."""
    grad = torch.randn_like(call(*inputs))

    def tiled(x):
        return x.movedim(1, -1).tile(repeats, *[1] * (x.ndim - 1)).movedim(-1, 1)

    def ends(inputs, grad):
        y = call(inputs[0].requires_grad_(), *inputs[1:])
        return [end.detach() for x in (y, *torch.autograd.grad(y, inputs[0], grad)) for end in (x[:2], x[-2:])]

    long = [tiled(x) if index in per_sample else x for index, x in enumerate(inputs)]
    for found, expected in zip(ends(long, tiled(grad)), ends(inputs, grad), strict=True):
        assert relative_error(found, expected.double()) <= TOLERANCE[found.dtype]


def per_sample_operands(inputs):
    return [0, *(index for index, x in enumerate(inputs) if x.ndim == 2)]


@pytest.mark.gpu
@EVERY_IMAGE_OP
def test_more_than_65535_samples(name):
    inputs = operands(name, "cuda", (2, 16, 8, 8))
    assert_repeats_a_small_batch(IMAGE_OPS[name].call, inputs, per_sample_operands(inputs), 2**15 + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gaussian_kl", "entropy_loss"])
def test_losses_over_more_than_65535_rows(name):
    call, inputs = loss_operands(name, "cuda", 2**16 + 3)
    contract.assert_matches_float64(call, inputs, slack=10)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adain", "sample_norm", "bias_act", "grouped_conv2d"])
def test_more_than_two_billion_elements_forward_and_backward(name):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    inputs = operands(name, "cuda", (2, 64, 128, 128), torch.bfloat16)
    assert_repeats_a_small_batch(IMAGE_OPS[name].call, inputs, per_sample_operands(inputs), 2**10 + 2)
    torch.cuda.empty_cache()
