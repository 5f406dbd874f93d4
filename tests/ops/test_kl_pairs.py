"""pairwise_kl and divergence_loss, which share their kernels."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hitfast import ops
from hitfast.ops import divergence, kl_pairs
from tests.ops import operator_contract as contract
from tests.ops.norm_cases import ALL_KERNELS
from tests.ops.operator_contract import FLOAT_DTYPES, assert_matches_float64, seeded


def draw(count, dims, device="cpu", dtype=torch.float32, seed=0):
    """Means, log-variances, and a `nested` that is random, diagonal included, so that no symmetry hides a slip."""
    generator = seeded(seed)
    mean, logvar = torch.randn(2, count, dims, generator=generator).to(device, dtype)
    return [mean, logvar, (torch.rand(count, count, generator=generator) < 0.2).to(device)]


def loss_for(dims, **options):
    """Thresholds that put pairs of `draw` on every piece of the cost."""
    return partial(ops.divergence_loss, alpha=2.0 * dims, margin=float(dims), **options)


def pairwise(mean, logvar, nested):
    return ops.pairwise_kl(mean, logvar)


BOTH = pytest.mark.parametrize("call", [pairwise, loss_for(8)], ids=["pairwise_kl", "divergence_loss"])


@pytest.mark.parametrize("push_below_alpha", [False, True])
def test_references_follow_the_definitions(push_below_alpha):
    mean, logvar, nested = draw(9, 4, dtype=torch.float64)
    kl, pulls, pushes = ops.pairwise_kl(mean, logvar), [], []
    for i, j in torch.cartesian_prod(torch.arange(9), torch.arange(9)):
        expected = float(ops.gaussian_kl(mean[i], logvar[i], mean[j], logvar[j]))
        assert kl[i, j] == pytest.approx(expected, rel=1e-12)
        if nested[i, j]:
            pulls.append(max(0, expected - 8))
        elif i != j:
            pushes.append(max(0, 4 + 8 - expected) if push_below_alpha else max(0, 4 - max(0, expected - 8)))
    loss = loss_for(4, push_below_alpha=push_below_alpha)(mean, logvar, nested)
    assert loss == pytest.approx(sum(pulls) / len(pulls) + sum(pushes) / len(pushes), rel=1e-12)


@BOTH
def test_reference_in_bands_is_the_same_and_keeps_no_cube(call, monkeypatch):
    inputs = draw(23, 8, dtype=torch.float64)
    whole = contract.results(call, inputs)
    gradient_of_sum = torch.func.grad(lambda *x: call(*x).sum())
    expected = gradient_of_sum(*inputs)
    monkeypatch.setattr(kl_pairs, "REFERENCE_BAND", 5 * 23 * 8)
    torch.testing.assert_close(contract.results(call, inputs), whole)
    kept = [0]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        call(*contract.leaves(inputs))
    assert max(kept) <= 23 * 8
    torch.testing.assert_close(gradient_of_sum(*inputs), expected)
    assert torch.autograd.gradgradcheck(call, contract.leaves(inputs), fast_mode=True)


@pytest.mark.parametrize(("count", "dims"), [(2, 1), (16, 8), (64, 16), (65, 33), (150, 64), (9, 300)])
@ALL_KERNELS
def test_kernels_match_float64(kernel_device, count, dims):
    for call in pairwise, loss_for(dims), loss_for(dims, push_below_alpha=True):
        assert_matches_float64(call, draw(count, dims, kernel_device))


@ALL_KERNELS
def test_blocks_that_visit_several_tiles_and_skip_flat_ones(kernel_device):
    """Far-apart nodes under a few ancestors, as in a large tree that has been fitted."""
    count = 24 * 64 + 3
    mean, logvar, nested = draw(count, 4, kernel_device)
    mean[:, 0] = torch.arange(count) * 20.0
    nested[:, 3:] = False
    nested[-1, 700] = nested[700, 13 * 64] = True
    assert_matches_float64(partial(ops.divergence_loss, alpha=5.0, margin=200.0), [mean, logvar, nested])


@pytest.mark.parametrize("call", [pairwise, loss_for(64)], ids=["pairwise_kl", "divergence_loss"])
@ALL_KERNELS
def test_error_is_within_twice_pytorchs(kernel_device, call):
    contract.assert_as_accurate_as_pytorch(call, draw(150, 64, kernel_device))


@ALL_KERNELS
@settings(max_examples=15)
@given(st.integers(3, 90), st.integers(1, 40), st.sampled_from(FLOAT_DTYPES), st.booleans(), st.integers(0, 99))
def test_any_size_stride_and_dtype(kernel_device, count, dims, dtype, push_below_alpha, seed):
    mean, logvar, nested = draw(count, 2 * dims, kernel_device, seed=seed)
    inputs = [mean.to(dtype)[:, 1::2], logvar[:, dims:].T.contiguous().T, nested.T]
    assert_matches_float64(loss_for(dims, push_below_alpha=push_below_alpha), inputs)
    assert_matches_float64(lambda *inputs: pairwise(*inputs).T, inputs)


@BOTH
@ALL_KERNELS
def test_means_far_from_zero(kernel_device, call):
    mean, logvar, nested = draw(20, 8, kernel_device)
    assert_matches_float64(call, [mean + 1e4, logvar, nested])


@BOTH
@ALL_KERNELS
def test_log_variance_of_12_in_float16_under_autocast(kernel_device, call):
    mean, logvar, nested = draw(20, 8, kernel_device, torch.float16)
    with torch.autocast(kernel_device.type, torch.float16):
        assert call(mean, logvar, nested).dtype == torch.float32
        assert_matches_float64(call, [mean * 400, logvar + 12, nested])


@ALL_KERNELS
def test_pairwise_kl_of_nearly_equal_gaussians(kernel_device):
    mean, logvar, _ = draw(20, 64, kernel_device)
    inputs = [mean[0] + mean / 100, 12 + logvar / 100]
    assert_matches_float64(ops.pairwise_kl, inputs, slack=30)  # a GPU's expf is off by up to 2 ulp
    assert not ops.pairwise_kl(*inputs).diagonal().any()


@ALL_KERNELS
def test_expanded_gradient(kernel_device):
    assert_matches_float64(lambda *inputs: pairwise(*inputs).sum(), draw(70, 8, kernel_device))


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("count", [1, 12])
@ALL_KERNELS
def test_no_pairs_of_one_kind(kernel_device, count, fill):
    mean, logvar, nested = draw(count, 8, kernel_device)
    assert_matches_float64(loss_for(8), [mean, logvar, nested.fill_(fill)])


@ALL_KERNELS
def test_a_nan_reaches_the_loss_and_the_gradient(kernel_device):
    mean, logvar, nested = draw(12, 8, kernel_device)
    mean[3, 2] = torch.nan
    assert all(x.isnan().any() for x in contract.results(ops.divergence_loss, [mean, logvar, nested]))


def test_self_check_has_no_pair_at_a_kink():
    """There a last-digit difference would switch the pair's gradient on or off, and fail a correct kernel."""
    for call, (mean, logvar, _), _ in divergence._samples(seeded()):
        over = ops.pairwise_kl(mean.double(), logvar.double()) - call.keywords["alpha"]
        assert min(over.abs().min(), (over - call.keywords["margin"]).abs().min()) > 5e-4


@BOTH
@ALL_KERNELS
def test_second_derivatives(kernel_device, call):
    contract.assert_second_derivatives(call, draw(12, 8, kernel_device))


@BOTH
@ALL_KERNELS
def test_torch_features(kernel_device, call):
    contract.assert_same_under_torch_features(lambda *inputs: call(*inputs), draw(12, 8, kernel_device))


@ALL_KERNELS
def test_opcheck(kernel_device):
    mean, logvar, nested = contract.leaves(draw(12, 8, kernel_device))
    torch.library.opcheck(torch.ops.hitfast.pairwise_kl, (mean, logvar))
    torch.library.opcheck(torch.ops.hitfast.divergence_loss, (mean, logvar, nested, 16.0, 8.0, False))


@BOTH
@pytest.mark.gpu
def test_cuda_graph(call):
    contract.assert_replays_in_a_graph(call, draw(200, 8, "cuda"))


@ALL_KERNELS
def test_no_gaussians(kernel_device):
    inputs = draw(0, 8, kernel_device)
    with ops.strict(False):
        assert pairwise(*inputs).shape == (0, 0)
        assert ops.divergence_loss(*inputs) == 0


def test_wrong_arguments():
    mean, logvar, nested = draw(5, 3)
    with pytest.raises(ValueError, match=r"pairwise_kl .* \[K, D\], not \[5, 3\] and \[4, 3\]"):
        ops.pairwise_kl(mean, logvar[1:])
    with pytest.raises(ValueError, match=r"nested as \[5, 5\] of torch.bool, not \[4, 5\]"):
        ops.divergence_loss(mean, logvar, nested[1:])
    with pytest.raises(ValueError, match=r"not \[5, 5\] of torch.float32"):
        ops.divergence_loss(mean, logvar, nested.float())
