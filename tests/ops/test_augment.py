import pytest
import torch

from hitfast import ops
from hitfast.ops.augment import DRAWS, augment
from tests.ops import operator_contract as contract


def neutral(**changed):
    """Draws that change nothing, with the cut-out far outside the image."""
    draws = dict.fromkeys(["brightness", "saturation", "contrast", "down", "across"], 0.5)
    draws |= {"cut_row": 9, "cut_column": 9} | changed
    return torch.tensor([*draws.values()])[:, None]


def test_each_change_alone():
    x = torch.rand(1, 3, 32, 32) + 1
    torch.testing.assert_close(augment(x, neutral()), x)
    torch.testing.assert_close(augment(x, neutral(brightness=1)), x + 0.25)
    torch.testing.assert_close(augment(x, neutral(saturation=0)).std(1), x.std(1) / 2)
    torch.testing.assert_close(augment(x, neutral(contrast=1)).std(), x.std() * 1.3)
    shifted = torch.zeros_like(x)
    shifted[..., :-4, 2:] = x[..., 4:, :-2]
    torch.testing.assert_close(augment(x, neutral(down=1, across=0.25)), shifted)
    cut = x.clone()
    cut[..., :7, 10:23] = 0
    torch.testing.assert_close(augment(x, neutral(cut_row=0, cut_column=0.5)), cut)


def test_it_is_differentiable():
    x = torch.rand(2, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(augment, (x, torch.rand(DRAWS, 2, dtype=torch.float64)), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("side", "layout"), [(20, torch.contiguous_format), (72, torch.channels_last)])
def test_the_kernel_and_its_gradient_match_float64(triton_device, dtype, side, layout):
    images = torch.randn(5, 3, side, side, generator=contract.seeded()).to(triton_device, dtype, memory_format=layout)
    draws = torch.rand(DRAWS, 5, generator=contract.seeded(2))

    def call(x):
        return augment(x, draws.to(x.device, torch.promote_types(x.dtype, torch.float32)))

    with ops.record_paths() as taken:
        contract.assert_matches_float64(call, [images])
    assert [step.path for step in taken[-2:]] == ["triton", "triton"]
    contract.assert_second_derivatives(call, [images.float()], slack=10)
