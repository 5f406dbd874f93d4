import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist

from hitfast.metrics import scores


def two_sets(first, second, dims):
    rng = torch.Generator().manual_seed(0)
    mixing = torch.randn(dims, dims, generator=rng)
    return torch.randn(first, dims, generator=rng), torch.randn(second, dims, generator=rng) @ mixing / 3 + 0.5


@pytest.mark.parametrize(("first", "second", "dims"), [(200, 90, 12), (9, 40, 20), (7, 5, 30)])
def test_frechet_distance_is_scipys(first, second, dims):
    a, b = two_sets(first, second, dims)
    cov_a, cov_b = np.cov(a.numpy().T), np.cov(b.numpy().T)
    root_trace = np.sqrt(scipy.linalg.eigvals(cov_a @ cov_b)).real.sum()
    expected = float((a.mean(0) - b.mean(0)).square().sum()) + np.trace(cov_a + cov_b) - 2 * root_trace
    assert scores.frechet_distance(a, b) == pytest.approx(expected, rel=1e-5)
    assert scores.frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


def test_kernel_distance_is_torchmetrics_across_blocks():
    poly_mmd = pytest.importorskip("torchmetrics.image.kid").poly_mmd
    a, b = two_sets(1100, 1100, 8)
    assert scores.kernel_distance(a, b) == pytest.approx(float(poly_mmd(a.double(), b.double())), rel=1e-9)
    assert abs(scores.kernel_distance(a[:300], a[300:])) < 0.05 * scores.kernel_distance(a[:300], b)


@pytest.mark.parametrize("rank", [1, 2])
def test_nearest_distances_are_scipys(rank):
    a, b = two_sets(1100, 30, 8)
    expected = np.sort(cdist(a, b, "cosine"))[:, rank - 1]
    np.testing.assert_allclose(scores.nearest_distances(a, b, rank), expected, atol=1e-5)


def test_variance_within_classes_leaves_out_the_gaps_between_them():
    rows, classes = torch.tensor([[0.0], [102], [2], [100], [104]]), torch.tensor([7, 3, 7, 3, 3])
    assert scores.variance_within_classes(rows, classes) == pytest.approx((2 + 8) / 3)


def test_the_probe_names_unseen_rows_by_the_classes_it_was_given():
    rng, classes = torch.Generator().manual_seed(0), torch.tensor([4, 9, 5]).repeat(20)
    rows = torch.randn(60, 10, generator=rng) + 8 * torch.eye(10)[classes]
    with torch.no_grad():
        probe = scores.LinearProbe(rows[:30], classes[:30])
    assert probe(rows[30:]).tolist() == classes[30:].tolist()
