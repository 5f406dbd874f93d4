"""Drawing inputs for the norms, and judging a kernel against float64."""

from collections.abc import Callable, Sequence

import pytest
import torch
from torch import Tensor

from hitfast import ops
from hitfast.ops.selfcheck import relative_error
from tests.conftest import ON_GPU

LAYOUTS = pytest.mark.parametrize("channels_last", [True, False], ids=["channels_last", "planar"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])


def backends(*names: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("kernel_device", [*names, ON_GPU], indirect=True)


ALL_KERNELS = backends("cpu", "host")


def draw(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32, channels_last: bool = False) -> Tensor:
    x = torch.randn(shape).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def styled(shape: Sequence[int], device: torch.device, **format) -> list[Tensor]:
    """x with a mean away from 0, and a gamma and beta that are halves of one tensor."""
    return [draw(*shape, device=device, **format) * 2 + 1, *draw(shape[0], 2 * shape[1], device=device).chunk(2, 1)]


def results(call: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = call(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, grad.to(y.dtype))]


def assert_accurate(call: Callable[..., Tensor], inputs: Sequence[Tensor], slack: float = 1) -> None:
    """The result and each gradient are at most twice as far from float64 as PyTorch's are.

    PyTorch is at its best here: float32 throughout, rounded once. `slack` float32 roundings are allowed on top,
    since a short sum can be right by luck.
    """
    with ops.reference_only():
        grad = torch.randn_like(call(*inputs))
        exact = results(call, [x.double() for x in inputs], grad)
        pytorch = results(call, inputs, grad)
    found = results(call, inputs, grad)
    for index, (ours, theirs, truth) in enumerate(zip(found, pytorch, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        bound = 2 * relative_error(theirs, truth) + slack * torch.finfo(torch.float32).eps
        assert relative_error(ours, truth) <= bound < 1, f"result {index}"
