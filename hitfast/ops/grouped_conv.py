"""Grouped 3x3 convolution with few channels in a group, on tensor cores and with its padding fused."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import Op
from hitfast.ops.grouped_conv_kernel import grouped_conv_kernel, grouped_conv_reference, unsupported
from hitfast.ops.same_conv import check_same_conv, same_conv2d
from hitfast.ops.selfcheck import Sample
from hitfast.ops.tuning import kernel_is_slower


def grouped_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_mode: str = "zeros") -> Tensor:
    """A convolution of stride 1 that keeps the size, with as many groups as the shapes imply. Follows autocast.

    The kernel takes channels-last bfloat16 or float16, a 3x3 weight, and 4, 8, 16 or 32 channels into and out of each
    group, with a multiple of 16 in all. PyTorch's convolution takes the rest, and each shape on which it proves
    faster when that shape is first used.

    Args:
        x: [N, C, H, W].
        weight: [O, C / groups, k, k], with k odd.
        padding_mode: as in `nn.Conv2d`.
    """
    x, reason = prepare_grouped_conv("grouped_conv2d", x, weight, bias, padding_mode)
    if _OP.use_kernel(x, reason):
        return grouped_conv_kernel(x, weight, bias, padding_mode)
    return same_conv2d(x, weight, bias, padding_mode)


def prepare_grouped_conv(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str
) -> tuple[Tensor, str]:
    """Checks the arguments. Returns x as the convolution will see it, and why the kernel should not run, if so."""
    check_same_conv(op, x, weight, bias, padding_mode)
    if padding_mode == "reflect" and min(x.shape[2], x.shape[3]) <= weight.shape[2] // 2:
        raise ValueError(f"a {x.shape[2]}x{x.shape[3]} map is too small to reflect under a weight {list(weight.shape)}")
    if reason := unsupported(x, weight, bias):
        return x, reason
    if x.dtype != (dtype := convolution_dtype(x)):
        x = x.to(dtype)
    slower = kernel_is_slower(_OP, grouped_conv_kernel, grouped_conv_reference, (x, weight, bias), padding_mode)
    return x, "cuDNN was faster on this shape" if slower else ""


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel and each padding mode, over tiles that the image does not fill."""
    cases = (torch.bfloat16, 4), (torch.bfloat16, 32), (torch.float16, 16), (torch.float16, 32)
    for padding_mode, (dtype, group_width) in zip(PADDING_MODES, cases, strict=True):
        shapes = (1, 32, 9, 18), (32, group_width, 3, 3), (32,)
        x, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        x = x.contiguous(memory_format=torch.channels_last)
        yield Sample(partial(grouped_conv2d, padding_mode=padding_mode), (x, weight, bias))


_OP = Op("grouped_conv2d", {"cuda": "cuda"}, _samples)
