"""The tensor-core kernels for convolutions that read or write an image, as one operator.

A thin image, a wide map and a weight are three factors of one product (see kernels/thin_conv.h). The operator
computes any of them from the other two, so it is its own derivative, to any order.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import Op
from hitfast.ops.launch import dense_image, launch, on_gpu
from hitfast.ops.library import define_operator
from hitfast.ops.saving import awaited
from hitfast.ops.selfcheck import Sample

_THIN, _WIDE, _WEIGHT = range(3)
_KERNELS = "thin_narrow", "thin_widen", "thin_correlate"
_SIDES_AND_STRIDES = (7, 1), (7, 2), (4, 2)


def serves(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """Whether `thin_conv_kernel` should compute this `F.conv2d`. The padding may be negative."""
    outputs, inputs, side, across = weight.shape
    thin, wide, dtype = min(outputs, inputs), max(outputs, inputs), convolution_dtype(x)
    if not (0 < thin <= 4 and wide <= 64 and wide % 8 == 0 and on_gpu(x)) or inputs != x.shape[1]:
        return False
    shaped = side == across and (side, stride) in (_SIDES_AND_STRIDES if inputs == thin else _SIDES_AND_STRIDES[:1])
    if not shaped or dtype not in (torch.bfloat16, torch.float16) or convolution_dtype(weight) != dtype:
        return False
    if x.numel() == 0 or padding >= side or min(x.shape[2], x.shape[3]) + 2 * padding < side:
        return False
    if not torch.compiler.is_compiling():  # asking would bound a traced size
        pixels = max(x.shape[0], 128) * (x.shape[2] + side) * (x.shape[3] + side)
        if max(pixels, x.stride(1) * inputs + x.stride(2) * x.shape[2] + x.stride(3) * x.shape[3]) >= 2**31:
            return False
    return OP.use_kernel(x)


def thin_conv_kernel(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """The result is channels-last."""
    dtype, side = convolution_dtype(x), weight.shape[2]
    x, weight = x.to(dtype), weight.to(dtype)
    shape = x.shape[0], weight.shape[0], *((size + 2 * padding - side) // stride + 1 for size in x.shape[2:])
    if weight.shape[0] < weight.shape[1]:
        return _factor(x, weight.transpose(0, 1).flip(2, 3), _THIN, shape, 1, side - 1 - padding)
    if padding < 0:
        x, padding = x[..., -padding:padding, -padding:padding], 0
    return _factor(x, weight, _WIDE, shape, stride, padding)


def _allocate(first: Tensor, _second: Tensor, _which: int, shape: Sequence[int], *_: int) -> Tensor:
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=torch.channels_last)


def _run(first: Tensor, second: Tensor, which: int, shape: Sequence[int], stride: int, offset: int) -> Tensor:
    factors = [first, second]
    factors.insert(which, result := _allocate(first, second, which, shape))
    factors[_WIDE] = dense_image(factors[_WIDE])
    launch(_KERNELS[which], *factors, stride, offset)
    return result


def _reference(first: Tensor, second: Tensor, which: int, shape: Sequence[int], stride: int, offset: int) -> Tensor:
    if which == _THIN:
        whole = F.conv_transpose2d(first, second, stride=stride)
        return F.pad(whole, (-offset, shape[3] + offset - whole.shape[3], -offset, shape[2] + offset - whole.shape[2]))
    wide_shape, side = (shape, second.shape[2]) if which == _WIDE else (second.shape, shape[2])
    below, beside = ((wide_shape[axis] - 1) * stride + side - offset - first.shape[axis] for axis in (2, 3))
    thin = F.pad(first, (offset, beside, offset, below))
    if which == _WIDE:
        return F.conv2d(thin, second, stride=stride)
    return F.conv2d(thin.transpose(0, 1), second.transpose(0, 1), dilation=stride).transpose(0, 1)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    first, second, ctx.which, _, *ctx.geometry = inputs
    ctx.save_for_backward(first, second)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    factors = list(ctx.saved_tensors)
    factors.insert(ctx.which, grad)
    factor: Any = _factor if OP.use_backward_kernel(grad, differentiable=True) else _reference
    inputs = [which for which in range(3) if which != ctx.which]
    gradients = [
        factor(*factors[:which], *factors[which + 1 :], which, factors[which].shape, *ctx.geometry) if needed else None
        for which, needed in zip(inputs, awaited(ctx, 2), strict=True)
    ]
    return *gradients, None, None, None, None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel, over tiles that the image does not fill."""

    def call(stride: int, x: Tensor, weight: Tensor) -> Tensor:
        if serves(x, weight, stride, 1):
            return thin_conv_kernel(x, weight, stride, 1)
        return F.conv2d(x, weight, stride=stride, padding=1)

    for dtype, thin, wide in (torch.bfloat16, 3, 40), (torch.float16, 1, 8):
        for side, stride in _SIDES_AND_STRIDES:
            shapes = (1, thin, 9, 19 * stride + 4), (wide, thin, side, side)
            yield Sample(partial(call, stride), [torch.randn(shape, generator=generator).to(dtype) for shape in shapes])


OP = Op("thin_conv2d", {"cuda": "cuda"}, _samples)
_factor = define_operator(
    "thin_factor(Tensor first, Tensor second, int which, SymInt[] shape, int stride, int offset) -> Tensor",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
)
