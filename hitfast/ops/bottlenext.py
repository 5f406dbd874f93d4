"""The residual bottleneck of ResNeXt, under instance norms."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES, activation_slope
from hitfast.ops.convolution import conv2d
from hitfast.ops.dispatch import Op
from hitfast.ops.grouped_conv import prepare_grouped_conv
from hitfast.ops.grouped_conv_kernel import grouped_conv_kernel
from hitfast.ops.norm import instance_norm
from hitfast.ops.norm_kernel import unsupported as norm_unsupported
from hitfast.ops.norm_reference import NormOptions
from hitfast.ops.same_conv import same_conv2d
from hitfast.ops.selfcheck import Sample


def bottlenext(
    x: Tensor,
    w_reduce: Tensor,
    w_grouped: Tensor,
    w_expand: Tensor,
    *,
    padding_mode: str = "reflect",
    activation: str | None = "relu",
    negative_slope: float = 0.2,
    eps: float = 1e-5,
) -> Tensor:
    """`x` plus a 1x1, a grouped and a 1x1 convolution, each under an instance norm and the first two activated.

    The convolutions follow autocast, and the result has their dtype. They take no bias: the norm would remove it.

    Args:
        x: [N, C, H, W].
        w_reduce, w_grouped, w_expand: [M, C, 1, 1], [M, M / groups, 3, 3] and [C, M, 1, 1].
    """
    _check_weights(x, w_reduce, w_grouped, w_expand)
    slope = activation_slope(activation, negative_slope)
    hidden = norm_then_grouped_conv(conv2d(x, w_reduce), w_grouped, padding_mode, slope, eps)
    return instance_norm(conv2d(_activated_norm(hidden, slope, eps), w_expand), residual=x, eps=eps)


def norm_then_grouped_conv(x: Tensor, weight: Tensor, padding_mode: str, slope: float, eps: float) -> Tensor:
    """The kernel normalises and activates each tile as it arrives, so that result is never written, read or kept."""
    x, reason = prepare_grouped_conv("bottlenext", x, weight, None, padding_mode)
    if _OP.use_kernel(x, reason or norm_unsupported(x, None, None, None)):
        return grouped_conv_kernel(x, weight, None, padding_mode, NormOptions(eps=eps, slope=slope))
    return same_conv2d(_activated_norm(x, slope, eps), weight, None, padding_mode)


def _activated_norm(x: Tensor, slope: float, eps: float) -> Tensor:
    return instance_norm(x, activation="leaky_relu", negative_slope=slope, eps=eps)


def _check_weights(x: Tensor, w_reduce: Tensor, w_grouped: Tensor, w_expand: Tensor) -> None:
    if x.ndim == 4 and w_grouped.ndim == 4:
        channels, middle = x.shape[1], w_grouped.shape[0]
        if w_reduce.shape == (middle, channels, 1, 1) and w_expand.shape == (channels, middle, 1, 1):
            return
    raise ValueError(
        "bottlenext takes an input [N, C, H, W] and weights [M, C, 1, 1], [M, M / groups, 3, 3] and [C, M, 1, 1], "
        f"not {', '.join(str(list(operand.shape)) for operand in (x, w_reduce, w_grouped, w_expand))}"
    )


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel of the fused stage, with statistics from one launch and from two. Then the whole block."""
    cases = (torch.bfloat16, 4, 9), (torch.bfloat16, 32, 9), (torch.float16, 32, 9), (torch.float16, 16, 130)
    for padding_mode, (dtype, group_width, side) in zip(PADDING_MODES, cases, strict=True):
        channels = max(group_width, 16)
        x = torch.randn(1, channels, side, side + 9, generator=generator).add(1)
        weight = torch.randn(channels, group_width, 3, 3, generator=generator)
        stage = partial(norm_then_grouped_conv, padding_mode=padding_mode, slope=0.2, eps=1e-5)
        yield Sample(stage, (x.to(dtype, memory_format=torch.channels_last), weight.to(dtype)))
    shapes = (2, 32, 9, 10), (16, 32, 1, 1), (16, 4, 3, 3), (32, 16, 1, 1)
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    # Half precision would flip some signs under an activation and blur the comparison.
    block = partial(bottlenext, activation=None)
    yield Sample(block, [x.to(torch.bfloat16, memory_format=torch.channels_last) for x in drawn])


_OP = Op("bottlenext", {"cuda": "cuda"}, _samples)
