"""`F.conv2d` for the other ops: by kernels of our own where they apply, and otherwise by cuDNN, driven better."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops import thin_kernel, tiled_conv
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import runs_eagerly
from hitfast.ops.forking import side_by_side
from hitfast.ops.launch import on_gpu
from hitfast.ops.norm_reference import is_channels_last
from hitfast.ops.saving import awaited

Sizes = int | Sequence[int]


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Sizes | str = 0
) -> Tensor:
    if isinstance(padding, str):
        return F.conv2d(x, weight, bias, stride, padding)
    stride, padding = _pair(stride), _pair(padding)
    eligible = stride[0] == stride[1] and padding[0] == padding[1] >= 0 and is_channels_last(x)
    if eligible and tiled_conv.serves(x, weight, stride[0], padding[0]):
        return tiled_conv.convolve(x, weight, bias, stride[0], padding[0])
    if not on_gpu(x) or bias is not None:
        return F.conv2d(x, weight, bias, stride, padding)
    if eligible and thin_kernel.serves(x, weight, stride[0], padding[0]):
        return thin_kernel.thin_conv_kernel(x, weight, stride[0], padding[0])
    if torch.is_grad_enabled() and weight.requires_grad and runs_eagerly(x):
        return _Convolution.apply(x.to(convolution_dtype(x)), weight.to(convolution_dtype(weight)), stride, padding)
    return F.conv2d(x, weight, None, stride, padding)


def conv2d_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], needed: Sequence[bool]
) -> Sequence[Any]:
    """Those of x and the weight; None where not `needed`."""

    def gradients(wanted: Sequence[bool]) -> Sequence[Tensor]:
        geometry = stride, padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *geometry, (*wanted, False))[:2]

    return side_by_side(gradients, needed[:2], x.device)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stride, padding, needed = ctx.saved_tensors, ctx.stride, ctx.padding, awaited(ctx, 2)
        if not (torch.is_grad_enabled() and needed[0]):
            return *conv2d_gradients(grad, x, weight, stride, padding, needed), None, None
        # PyTorch's own second derivative takes the weight's gradient as a convolution with an image-sized kernel,
        # which is up to 60 times slower than the ordinary gradient of this transposed convolution.
        spare = [(x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) % stride[i] for i in range(2)]
        with torch.autocast(x.device.type, enabled=False):
            of_x = F.conv_transpose2d(grad, weight, None, stride, padding, spare)
        return of_x, conv2d_gradients(grad, x, weight, stride, padding, (False, needed[1]))[1], None, None


def _pair(sizes: Sizes) -> tuple[int, int]:
    return (int(sizes[0]), int(sizes[-1])) if isinstance(sizes, Sequence) else (int(sizes), int(sizes))
