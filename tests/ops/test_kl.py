import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from hitfast import ops
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import FLOAT_DTYPES, assert_matches_float64, seeded


def draw(shapes, device, dtypes=(torch.float32,) * 4):
    generator = seeded()
    return [torch.randn(shape, generator=generator).to(device, t) for shape, t in zip(shapes, dtypes, strict=True)]


def test_reference_is_the_kl_of_torch_distributions():
    m1, lv1, m2, lv2 = draw([(4, 1, 6), (6,), (5, 6), (4, 5, 1)], "cpu", [torch.float64] * 4)
    expected = kl_divergence(Normal(m1, (lv1 / 2).exp()), Normal(m2, (lv2 / 2).exp())).sum(-1)
    torch.testing.assert_close(ops.gaussian_kl(m1, lv1, m2, lv2), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(300, 8)] * 4,
        [(7, 100), (7, 100), (), ()],
        [(9, 1, 5), (9, 1, 5), (6, 5), (6, 5)],
        [(2000, 3), (3,), (1, 1), (2000, 1)],
        [(2, 700), (1,), (2, 1), (700,)],
        [(2, 1, 3, 1, 4), (5, 1, 2, 4), (4,), (2, 5, 3, 2, 1)],
        [()] * 4,
    ],
    ids=str,
)
def test_kernel_broadcasts(kernel_device, shapes):
    assert_matches_float64(ops.gaussian_kl, draw(shapes, kernel_device))


@settings(max_examples=40)
@given(st.data())
def test_any_shapes_strides_and_dtypes(kernel_device, data):
    full = [*data.draw(st.lists(st.integers(1, 5), max_size=3)), data.draw(st.integers(8, 70))]
    shapes = [full] + [[data.draw(st.sampled_from([1, size])) for size in full[:-1]] + full[-1:] for _ in range(3)]
    dtypes = [data.draw(st.sampled_from(FLOAT_DTYPES)) for _ in shapes]
    stored = draw([[2, *shape[::-1], 2] for shape in data.draw(st.permutations(shapes))], kernel_device, dtypes)
    assert_matches_float64(ops.gaussian_kl, [x[1, ..., 1].permute(*range(len(full))[::-1]) for x in stored])


def test_log_variance_of_12_in_float16(kernel_device):
    m1, lv1, m2, lv2 = draw([(5, 8)] * 4, kernel_device, [torch.float16] * 4)
    assert_matches_float64(ops.gaussian_kl, [m1 * 200, lv1 + 12, m2, lv2 + 12])


def test_nearly_equal_gaussians_keep_their_digits(kernel_device):
    mean, logvar, step, _ = draw([(5, 8)] * 4, kernel_device)
    inputs = [mean + 1e4, logvar, mean + 1e4 + step / 100, logvar + step / 100]
    assert_matches_float64(ops.gaussian_kl, inputs, slack=10)


def test_only_some_gradients_from_an_expanded_one(kernel_device):
    m1, lv1, m2, lv2 = draw([(3, 4, 8)] * 4, kernel_device)
    ops.gaussian_kl(m1, lv1, m2.requires_grad_(), lv2).sum().backward()
    torch.testing.assert_close(m2.grad, (m2 - m1) * (-lv2).exp())


def test_second_derivatives(kernel_device):
    contract.assert_second_derivatives(ops.gaussian_kl, draw([(3, 1, 8), (8,), (4, 8), (4, 8)], kernel_device))


def test_torch_features(kernel_device):
    inputs = draw([(3, 1, 8), (8,), (4, 8), (4, 8)], kernel_device, [torch.bfloat16, *FLOAT_DTYPES])
    contract.assert_same_under_torch_features(ops.gaussian_kl, inputs)
    torch.library.opcheck(torch.ops.hitfast.gaussian_kl, contract.leaves(inputs))


@pytest.mark.gpu
def test_cuda_graph():
    contract.assert_replays_in_a_graph(ops.gaussian_kl, draw([(500, 8), (8,), (500, 8), (1,)], "cuda"))


@pytest.mark.parametrize(("shape", "dtype"), [((0, 8), torch.half), ((3, 0), torch.half), ((3, 8), torch.float64)])
def test_what_no_kernel_covers_takes_the_reference(kernel_device, shape, dtype):
    x = torch.ones(shape, dtype=dtype, device=kernel_device)
    with ops.strict(False), ops.record_paths() as taken:
        kl = ops.gaussian_kl(x, x, x, x)
    assert [step.path for step in taken] == ["reference"]
    torch.testing.assert_close(kl, x.new_zeros(shape[0], dtype=torch.promote_types(dtype, torch.float32)))


def test_shapes_that_do_not_broadcast():
    with pytest.raises(ValueError, match=r"broadcast, not \[\[3, 8\], \[3, 8\], \[4, 8\], \[8\]\]"):
        ops.gaussian_kl(*draw([(3, 8), (3, 8), (4, 8), (8,)], "cpu"))
