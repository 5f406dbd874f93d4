"""The residual bottleneck of ResNeXt, under instance norms."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.grouped_conv import grouped_conv2d
from hitfast.ops.norm import instance_norm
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
    hidden = instance_norm(F.conv2d(x, w_reduce), activation=activation, negative_slope=negative_slope, eps=eps)
    hidden = grouped_conv2d(hidden, w_grouped, padding_mode=padding_mode)
    hidden = instance_norm(hidden, activation=activation, negative_slope=negative_slope, eps=eps)
    return instance_norm(F.conv2d(hidden, w_expand), residual=x, eps=eps)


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
    shapes = (2, 32, 9, 10), (16, 32, 1, 1), (16, 4, 3, 3), (32, 16, 1, 1)
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    # Half precision would flip some signs under an activation and blur the comparison.
    block = partial(bottlenext, activation=None)
    yield Sample(block, [x.to(torch.bfloat16, memory_format=torch.channels_last) for x in drawn])


Op("bottlenext", {}, _samples)
