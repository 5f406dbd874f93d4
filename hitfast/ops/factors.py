"""A convolution's input, output and weight as three factors of one product.

Output pixel (y, x) meets input pixel (y * stride + ky - offset, x * stride + kx - offset) under weight[..., ky, kx].
An operator that computes any factor from the other two is its own derivative, to any order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.library import define_operator
from hitfast.ops.saving import awaited

INPUT, OUTPUT, WEIGHT = range(3)
MOST_THIN = 4  # channels of an image, as against a map of features

Fill = Callable[[list[Tensor], int, int, int], None]
"""`fill(factors, which, stride, offset)` writes `factors[which]`, which is new and channels-last."""


def define_convolution(name: str, op: Op, fill: Fill) -> Callable[[Tensor, Tensor, int, int], Tensor]:
    """Register the operator. Returns `convolve(x, weight, stride, padding)`, whose padding may be negative."""

    def run(first: Tensor, second: Tensor, which: int, shape: Sequence[int], stride: int, offset: int) -> Tensor:
        factors = [first, second]
        factors.insert(which, result := _allocate(first, second, which, shape))
        fill(factors, which, stride, offset)
        return result

    def differentiate(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        factors = list(ctx.saved_tensors)
        factors.insert(ctx.which, grad)
        compute: Any = operator if op.use_backward_kernel(grad, differentiable=True) else _reference
        inputs = [which for which in range(3) if which != ctx.which]
        return [
            compute(*factors[:which], *factors[which + 1 :], which, factors[which].shape, *ctx.geometry)
            if needed
            else None
            for which, needed in zip(inputs, awaited(ctx, 2), strict=True)
        ]

    schema = f"{name}(Tensor first, Tensor second, int which, SymInt[] shape, int stride, int offset) -> Tensor"
    operator: Callable[..., Tensor] = define_operator(schema, run, _allocate, save=_save, backward=differentiate)
    return partial(_convolve, operator)


def _convolve(operator: Callable[..., Tensor], x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    outputs, inputs, side, _ = weight.shape
    shape = x.shape[0], outputs, *((size + 2 * padding - side) // stride + 1 for size in x.shape[2:])
    if outputs <= MOST_THIN < inputs:  # as a transposed convolution, so that the thin factor is always the input
        return operator(x, weight.transpose(0, 1).flip(2, 3), INPUT, shape, 1, side - 1 - padding)
    if padding < 0:
        x, padding = x[..., -padding:padding, -padding:padding], 0
    return operator(x, weight, OUTPUT, shape, stride, padding)


def _allocate(first: Tensor, _second: Tensor, _which: int, shape: Sequence[int], *_: int) -> Tensor:
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=torch.channels_last)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    first, second, ctx.which, _, *ctx.geometry = inputs
    ctx.save_for_backward(first, second)


def _reference(first: Tensor, second: Tensor, which: int, shape: Sequence[int], stride: int, offset: int) -> Tensor:
    if which == INPUT:
        whole = F.conv_transpose2d(first, second, stride=stride)
        return F.pad(whole, (-offset, shape[3] + offset - whole.shape[3], -offset, shape[2] + offset - whole.shape[2]))
    output_shape, side = (shape, second.shape[2]) if which == OUTPUT else (second.shape, shape[2])
    below, beside = ((output_shape[axis] - 1) * stride + side - offset - first.shape[axis] for axis in (2, 3))
    padded = F.pad(first, (offset, beside, offset, below))
    if which == OUTPUT:
        return F.conv2d(padded, second, stride=stride)
    return F.conv2d(padded.transpose(0, 1), second.transpose(0, 1), dilation=stride).transpose(0, 1)
