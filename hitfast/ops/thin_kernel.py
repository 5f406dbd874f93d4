"""The tensor-core kernels for convolutions that read or write an image: see kernels/thin_conv.h."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import Op
from hitfast.ops.factors import MOST_THIN, define_convolution
from hitfast.ops.launch import dense_image, launch, on_gpu
from hitfast.ops.selfcheck import Sample

_KERNELS = "thin_narrow", "thin_widen", "thin_correlate"  # by the factor that they write
_SIDES_AND_STRIDES = (7, 1), (7, 2), (4, 2)


def serves(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """Whether `thin_conv_kernel` should compute this `F.conv2d`. The padding may be negative."""
    outputs, inputs, side, across = weight.shape
    thin, wide, dtype = min(outputs, inputs), max(outputs, inputs), convolution_dtype(x)
    if not (0 < thin <= MOST_THIN and wide <= 64 and wide % 8 == 0 and on_gpu(x)) or inputs != x.shape[1]:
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
    dtype = convolution_dtype(x)
    return _convolve(x.to(dtype), weight.to(dtype), stride, padding)


def _fill(factors: list[Tensor], which: int, stride: int, offset: int) -> None:
    thin, wide, weight = factors
    launch(_KERNELS[which], thin, dense_image(wide), weight, stride, offset)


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
_convolve = define_convolution("thin_factor", OP, _fill)
