"""The start of a residual block: its input as the first convolution reads it, and as the skip connection does.

Left to autograd, the two gradients would each be written out and then added. Here they meet in one pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.bias_act import apply_epilogue, fuses
from hitfast.ops.bias_act_kernel import BesideItsInput
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.dispatch import OPS, runs_eagerly


def treated_and_plain(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    """x under the bias and the epilogue, and x as it is."""
    if _differentiates(x) and fuses(x, bias, epilogue) and OPS["bias_act"].use_kernel(x):
        return BesideItsInput.apply(x, bias, epilogue)
    return apply_epilogue(x, bias, epilogue), x


def whole_and_interior(x: Tensor, halo: int) -> tuple[Tensor, Tensor]:
    """The whole must go to one convolution and nowhere else: its gradient is added to in place."""
    if _differentiates(x):
        return _WholeAndInterior.apply(x, halo)
    # The backward of two slices fills two buffers and loses channels-last, which costs more than one cropped copy.
    return x, F.pad(x, (-halo,) * 4) if x.requires_grad else x[..., halo:-halo, halo:-halo]


def _differentiates(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and runs_eagerly(x)


class _WholeAndInterior(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: int) -> tuple[Tensor, Tensor]:
        ctx.interior = ..., slice(halo, -halo), slice(halo, -halo)
        return x.view_as(x), x[ctx.interior]

    @staticmethod
    def backward(ctx: Any, of_whole: Tensor, of_interior: Tensor) -> tuple[Tensor, None]:
        of_whole[ctx.interior].add_(of_interior)
        return of_whole, None
