"""The norm's CUDA and CPU kernels against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hitfast import ops
from hitfast.ops.norm_reference import is_channels_last
from tests.ops.norm_cases import ALL_KERNELS, DTYPES, LAYOUTS, assert_accurate, backends, draw, results, styled

NORMS = pytest.mark.parametrize("norm", [ops.adain, ops.sample_norm])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_residual(norm, **options):
    return lambda x, gamma, beta, residual: norm(x, gamma, beta, residual=residual, **options)


@ALL_KERNELS
@NORMS
@LAYOUTS
@DTYPES
@pytest.mark.parametrize("shape", [(3, 16, 12, 16), (2, 5, 9, 7), (2, 72, 4, 4)], ids=str)
@pytest.mark.parametrize("pad", [0, 1])
def test_everything_fused(kernel_device, norm, channels_last, dtype, shape, pad):
    inputs = styled(shape, kernel_device, dtype=dtype, channels_last=channels_last)
    call = with_residual(norm, activation="relu", pad=pad)
    inputs.append(torch.randn_like(inputs[0]))
    assert_accurate(call, inputs)
    assert is_channels_last(call(*inputs)) == channels_last


@backends("cpu", "host", "one_sm", "a100", "rtx3060")
@NORMS
@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "dtype", "pad"),
    [
        ((1, 32, 64, 64), torch.bfloat16, 1),
        ((2, 8, 40, 52), torch.float16, 0),
        ((1, 8, 200, 164), torch.float32, 0),
        ((1, 3, 131, 150), torch.float32, 3),
    ],
    ids=str,
)
def test_maps_that_span_many_blocks(kernel_device, norm, channels_last, shape, dtype, pad):
    inputs = styled(shape, kernel_device, dtype=dtype, channels_last=channels_last)
    inputs[0] += torch.linspace(-3, 3, shape[2], device=kernel_device)[:, None]  # so that the chunks' means differ
    assert_accurate(partial(norm, pad=pad), inputs)


@backends("host")
@pytest.mark.parametrize("pad", [0, 1])
def test_the_size_that_training_uses(kernel_device, pad):
    inputs = styled((8, 256, 32, 32), kernel_device, dtype=torch.bfloat16, channels_last=True)
    assert_accurate(with_residual(ops.adain, pad=pad), [*inputs, torch.randn_like(inputs[0])])


@backends("cpu", "host", "one_sm")
@settings(max_examples=120)
@given(data=st.data())
def test_any_shape_strides_and_options(kernel_device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def operand(shape, dtype):
        """A window of a larger tensor, in either layout, perhaps with gaps between its elements."""
        offsets, steps = zip(*[pick((0, 1), (0, 1), (0, 1), (1, 1), (8, 1), (0, 2)) for _ in shape], strict=True)
        whole = [offset + size * step for offset, size, step in zip(offsets, shape, steps, strict=True)]
        tensor = draw(*whole, device=kernel_device, dtype=dtype, channels_last=len(shape) > 2 and pick(True, False))
        return tensor[tuple(slice(offset, None, step) for offset, step in zip(offsets, steps, strict=True))]

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtypes = torch.float32, torch.bfloat16, torch.float16
    spatial = pick((5,), (64,), (300,), (1, 9), (9, 1), (2, 4), (4, 4), (7, 8), (6, 19), (17, 24), (2, 3, 8), (3, 1, 4))
    samples, channels, styles, dtype = pick(1, 2, 3), pick(1, 3, 4, 8, 24, 67), pick(1, 1, 2), pick(*dtypes)
    options = {
        "activation": pick(None, "relu", "leaky_relu"),
        "eps": pick(1e-5, 0.1),
        "eps_outside": pick(False, True),
        "correction": pick(0, 1),
        "scale_offset": pick(0.0, 1.0),
        "pad": min(pick(0, 1, 2), min(spatial) - 1) if len(spatial) == 2 else 0,
        "padding_mode": pick("reflect", "zeros", "reflect", "replicate", "circular"),
    }
    norm = partial(ops.adain, styles_per_sample=styles) if styles > 1 else pick(ops.adain, ops.sample_norm)
    shapes = {
        "gamma": pick((samples * styles, channels), (channels,), (1, channels), None),
        "beta": pick((samples * styles, channels), (channels,), None),
        "residual": pick(None, (samples, channels, *spatial), (samples * styles, channels, *spatial)),
    }
    given_operands = {name: operand(shape, pick(dtype, dtype, *dtypes)) for name, shape in shapes.items() if shape}
    inputs = [operand((samples, channels, *spatial), dtype), *given_operands.values()]

    def call(x, *rest):
        named = dict(zip(given_operands, rest, strict=True))
        return norm(x, named.get("gamma"), named.get("beta"), residual=named.get("residual"), **options)

    with ops.reference_only():
        grad = operand(call(*inputs).shape, dtype)
        exact = results(call, [x.double() for x in inputs], grad)
    for found, truth in zip(results(call, inputs, grad), exact, strict=True):
        rounding = max(torch.finfo(dtype).eps, torch.finfo(found.dtype).eps, 1e-5)
        assert_close(found.double(), truth, rtol=0, atol=3 * rounding * max(4, float(truth.abs().max())))


@ALL_KERNELS
@NORMS
@LAYOUTS
@pytest.mark.parametrize("values", ["large mean", "fp16 of 512", "outlier first"])
def test_hard_statistics(kernel_device, norm, channels_last, values):
    x, gamma, beta = styled((2, 8, 48, 48), kernel_device, channels_last=channels_last)
    if values == "large mean":
        x = x / 2 + 1e4
    elif values == "fp16 of 512":
        x = (x.sign() * 512).half()
    else:
        x[..., 0, 0] = 1e3  # the worst case for sums about a pivot, which then cost a few float32 roundings
    assert_accurate(norm, [x, gamma, beta], slack=8 if values == "outlier first" else 1)


@ALL_KERNELS
@LAYOUTS
@pytest.mark.parametrize("eps_outside", [False, True])
def test_a_constant_channel_gives_beta(kernel_device, channels_last, eps_outside):
    x, gamma, beta = styled((2, 8, 30, 30), kernel_device, channels_last=channels_last)
    x[:, 3] = 1234.567
    call = partial(ops.adain, eps_outside=eps_outside)
    assert torch.equal(call(x, gamma, beta)[:, 3], beta[:, 3, None, None].expand(2, 30, 30))
    assert_accurate(call, [x, gamma, beta])


@ALL_KERNELS
@LAYOUTS
def test_a_nan_spoils_its_own_channel_only(kernel_device, channels_last):
    x = draw(2, 8, 6, 6, device=kernel_device, channels_last=channels_last)
    x[1, 2, 3, 4] = torch.nan
    spoiled = ops.instance_norm(x, activation="relu").isnan()
    assert spoiled[1, 2].all()
    assert spoiled.sum() == 36


@ALL_KERNELS
@LAYOUTS
@pytest.mark.parametrize("mode", ["reflect", "zeros", "replicate"])
def test_a_padded_residual_is_added_as_it_is(kernel_device, channels_last, mode):
    inputs = styled((2, 8, 6, 7), kernel_device, channels_last=channels_last)

    def call(x, gamma, beta, residual):
        padded = F.pad(residual, (1, 1, 1, 1), mode.replace("zeros", "constant"))
        return ops.adain(x, gamma, beta, residual=padded, pad=1, padding_mode=mode)

    inputs.append(torch.randn_like(inputs[0]))
    assert_accurate(call, inputs)
    assert_close(call(*inputs), with_residual(ops.adain, pad=1, padding_mode=mode)(*inputs))


@ALL_KERNELS
def test_more_samples_than_a_grid_axis_holds(kernel_device):
    x = draw(65_600, 17, 2, device=kernel_device, channels_last=True)
    assert_close(ops.instance_norm(x, eps=1.0), F.instance_norm(x, eps=1.0))


@ALL_KERNELS
@LAYOUTS
def test_offsets_beyond_32_bits(kernel_device, channels_last):
    small, gamma, beta = styled((2, 8, 4, 8), kernel_device, channels_last=channels_last)
    # Only the touched pages of this storage are ever backed on a CPU.
    dtype = torch.float32 if ops.launch.on_cpu_kernels(small) else torch.bfloat16
    try:
        storage = torch.empty(2**31 + small.numel(), dtype=dtype, device=kernel_device)
    except RuntimeError:
        pytest.skip("needs more address space than this machine grants")
    spread = storage.as_strided(small.shape, (2**31, *small.stride()[1:])).copy_(small)
    assert_accurate(ops.adain, [spread, gamma, beta])


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    x = torch.randn(33, 1024, 1024, 64, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    assert_close(ops.instance_norm(x)[-1:], F.instance_norm(x[-1:].float()).bfloat16(), atol=1e-3, rtol=1e-2)


@ALL_KERNELS
@NORMS
@LAYOUTS
def test_results_repeat_bit_for_bit(kernel_device, norm, channels_last):
    inputs = styled((1, 8, 70, 72), kernel_device, channels_last=channels_last)
    grad = draw(1, 8, 72, 74, device=kernel_device, channels_last=channels_last)
    first, second = (results(partial(norm, activation="relu", pad=1), inputs, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("threads", [1, 3])
@NORMS
@LAYOUTS
def test_cpu_threads_that_share_a_channel(threads, norm, channels_last):
    inputs = styled((1, 2, 160, 170), torch.device("cpu"), channels_last=channels_last)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with ops.strict():
            assert_accurate(with_residual(norm, pad=2), [*inputs, torch.randn_like(inputs[0])])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("run", [1, 8], ids=["singly", "in vectors"])
def test_the_cpu_kernel_converts_every_half_as_torch_does(dtype, run):
    """A scale of 0 leaves `beta + residual`. The shift is float32, so sums fall on ties and between all values."""
    residual = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).view(-1, 1, run)
    for share in 0, torch.finfo(dtype).eps / 2, 0.37:
        beta = residual[..., 0].float() * share
        found = ops.adain(torch.zeros_like(residual), torch.zeros_like(beta), beta, residual=residual)
        torch.testing.assert_close(found, (beta[..., None] + residual).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_refused_option_does_not_spoil_later_calls():
    x = torch.randn(1, 3, 5, 11)
    with pytest.raises(TypeError, match="integer"):
        ops.sample_norm(x, correction=1.0)
    torch.testing.assert_close(ops.sample_norm(x), (x - x.mean()) / (x.std() + 1e-5))
