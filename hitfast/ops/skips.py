"""The start of a residual block: its input as the first convolution reads it, and as the skip connection does.

Left to autograd, the two gradients would each be written out and then added. Here they meet in one pass.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.bias_act import fuses, pad_image
from hitfast.ops.bias_act_kernel import padding_gradient
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.dispatch import OPS, runs_eagerly
from hitfast.ops.library import reference_gradients
from hitfast.ops.norm_reference import pad2d


def padded_and_plain(x: Tensor, pad: int, padding_mode: str) -> tuple[Tensor, Tensor]:
    epilogue = Epilogue(pad=pad, padding_mode=padding_mode)
    if _differentiates(x) and fuses(x, None, epilogue) and not OPS["bias_act"].verdict(x.device).reason:
        return _PaddedAndPlain.apply(x, epilogue)
    return pad_image(x, pad, padding_mode), x


def whole_and_interior(x: Tensor, halo: int) -> tuple[Tensor, Tensor]:
    """The whole must go to one convolution and nowhere else: its gradient is added to in place."""
    if _differentiates(x):
        return _WholeAndInterior.apply(x, halo)
    # The backward of two slices fills two buffers and loses channels-last, which costs more than one cropped copy.
    return x, F.pad(x, (-halo,) * 4) if x.requires_grad else x[..., halo:-halo, halo:-halo]


def _differentiates(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and runs_eagerly(x)


class _PaddedAndPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        ctx.epilogue, ctx.shape = epilogue, x.shape
        return pad_image(x, epilogue.pad, epilogue.padding_mode), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, of_padded: Tensor, of_plain: Tensor) -> tuple[Tensor, None]:
        if OPS["bias_act"].use_backward_kernel(of_padded, of_plain, differentiable=True):
            return padding_gradient(of_padded, of_plain, ctx.epilogue), None
        anywhere = torch.zeros(ctx.shape, dtype=of_plain.dtype, device=of_plain.device, requires_grad=True)
        pad = partial(pad2d, pad=ctx.epilogue.pad, padding_mode=ctx.epilogue.padding_mode)
        (folded,) = reference_gradients(pad, [anywhere], [True], of_padded)
        assert folded is not None
        return of_plain + folded, None


class _WholeAndInterior(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: int) -> tuple[Tensor, Tensor]:
        ctx.interior = ..., slice(halo, -halo), slice(halo, -halo)
        return x.view_as(x), x[ctx.interior]

    @staticmethod
    def backward(ctx: Any, of_whole: Tensor, of_interior: Tensor) -> tuple[Tensor, None]:
        of_whole[ctx.interior].add_(of_interior)
        return of_whole, None
