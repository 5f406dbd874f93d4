import os
import re
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical

from hitfast import ops
from tests.conftest import ON_GPU, kernels_on, skip_without_triton
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import FLOAT_DTYPES, assert_matches_float64, seeded

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
SMALL_TREE = 3, 12
SMALL_LOSS = partial(ops.entropy_loss, level_sizes=SMALL_TREE)


@pytest.fixture(params=["cpu", "host", ON_GPU])
def device(request):
    if request.param != "cpu":
        skip_without_triton(request.param)
    with kernels_on(request.param) as device:
        yield device


def draw(targets, samples, sizes, device="cpu", dtype=torch.float32):
    generator = seeded()
    logits = 3 * torch.randn(targets, samples, sum(sizes), generator=generator)
    return [logits.to(device, dtype), (torch.rand(targets, sum(sizes), generator=generator) < 0.6).to(device)]


def test_reference_is_mean_entropy_minus_entropy_of_the_mean():
    logits, below = draw(4, 5, SMALL_TREE, dtype=torch.float64)
    below[:, :3], below[:, 3:] = False, True
    each = Categorical(logits=logits[..., 3:])
    expected = each.entropy().mean() - Categorical(each.probs.mean(1)).entropy().mean()
    torch.testing.assert_close(SMALL_LOSS(logits, below), expected)


def test_reference_counts_only_the_classes_below():
    logits = torch.tensor([[[0.5, 0.5], [0.1, 0.9]]], dtype=torch.float64).log()
    first = torch.tensor([0.5, 0.1, 0.3], dtype=torch.float64)
    a, b, pooled = first * first.log()
    torch.testing.assert_close(ops.entropy_loss(logits, torch.tensor([[True, False]]), [2]), pooled - (a + b) / 2)


@pytest.mark.parametrize(
    ("targets", "samples", "sizes"),
    [(8, 5, SMALL_TREE), (2, 16, (32, 2048)), (2, 3, (1, 20_001)), (2, 150, (4, 9)), (2, 2, (1, 2, 3) * 5)],
    ids=str,
)
def test_kernel_matches_float64(device, targets, samples, sizes):
    assert_matches_float64(partial(ops.entropy_loss, level_sizes=sizes), draw(targets, samples, sizes, device))


@settings(max_examples=12)
@given(
    st.integers(1, 3),
    st.integers(2, 20),
    st.lists(st.integers(2, 70), min_size=1, max_size=4),
    st.sampled_from(FLOAT_DTYPES),
    st.permutations(range(3)),
)
def test_any_tree_stride_and_dtype(device, targets, samples, sizes, dtype, order):
    logits, below = draw(targets, 2 * samples, sizes, device, dtype)
    logits = logits.permute(order).contiguous().movedim((0, 1, 2), tuple(order))[:, 1::2]
    # Triton's interpreter truncates to bfloat16 where a GPU rounds.
    slack = 2 if dtype == torch.bfloat16 and device.type == "cpu" else 1
    assert_matches_float64(partial(ops.entropy_loss, level_sizes=sizes), [logits, below.T.contiguous().T], slack)


def test_one_sample_costs_nothing(device):
    for result in contract.results(SMALL_LOSS, draw(3, 1, SMALL_TREE, device)):
        assert result.abs().max() < 1e-6


def test_large_confident_and_masked_logits(device):
    sizes = 4, 1100
    logits, below = draw(2, 4, sizes, device)
    logits[0] += 1e4
    logits[1, :2] *= 30
    logits[1, 3, 4:1060] = -torch.inf  # more than a whole tile
    assert_matches_float64(partial(ops.entropy_loss, level_sizes=sizes), [logits, below])


def test_a_nan_reaches_the_loss_from_a_level_with_no_descendant():
    logits, below = draw(2, 3, SMALL_TREE)
    logits[1, 2, 0], below[:, :3] = torch.nan, False
    assert SMALL_LOSS(logits, below).isnan()


def test_autocast_leaves_the_loss_in_float32(device):
    inputs = draw(2, 3, SMALL_TREE, device, torch.float16)
    with torch.autocast(device.type, torch.float16):
        assert SMALL_LOSS(*inputs).dtype == torch.float32
        assert_matches_float64(SMALL_LOSS, inputs)


def test_second_derivatives(device):
    contract.assert_second_derivatives(SMALL_LOSS, draw(2, 3, SMALL_TREE, device))


def test_torch_features(device):
    inputs = draw(2, 3, SMALL_TREE, device)
    contract.assert_same_under_torch_features(lambda logits, below: SMALL_LOSS(logits, below), inputs)
    torch.library.opcheck(torch.ops.hitfast.entropy_loss, (*contract.leaves(inputs), SMALL_TREE))


@needs_triton
@pytest.mark.gpu
def test_cuda_graph():
    contract.assert_replays_in_a_graph(SMALL_LOSS, draw(8, 5, SMALL_TREE, "cuda"))


def test_what_no_kernel_covers_takes_the_reference(device):
    logits, below = draw(2, 3, SMALL_TREE, device)
    expected = SMALL_LOSS(logits, below)
    with ops.strict(False), ops.record_paths() as taken:
        torch.testing.assert_close(SMALL_LOSS(logits, below * 0.5), expected / 2)
        assert SMALL_LOSS(logits[:0], below[:0]).isnan()  # the mean of nothing, as in torch
    assert [step.path for step in taken] == ["reference"] * 2


@needs_triton
def test_kernels_compile_with_wide_loads_and_no_spills(tmp_path):
    """In a process of its own, since this one may have Triton in its interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.ops.compile_triton", str(tmp_path)]
    subprocess.run(command, env=environment, check=True, cwd=Path(__file__).parents[2])
    usages = [path.read_text() for path in tmp_path.glob("*.usage")]
    assert len(usages) == 19
    assert all(re.search(r"STACK:0 .*LOCAL:0 ", usage) for usage in usages)
    for name in "forward-wide-80", "forward-wide-90", "backward-wide-80", "backward-wide-90":
        ptx = (tmp_path / f"{name}.ptx").read_text()
        assert "ld.global.v4" in ptx
        assert "ld.global.b16" not in ptx  # a logit on its own


def test_wrong_arguments():
    logits, below = draw(2, 3, SMALL_TREE)
    for sizes in (3, 11), (15, 0), ():
        with pytest.raises(ValueError, match=r"add up to C, not \[2, 3, 15\]"):
            ops.entropy_loss(logits, below, sizes)
    with pytest.raises(ValueError, match=r"below as \[B, C\] = \[2, 15\], not \[15, 2\]"):
        SMALL_LOSS(logits, below.T)
