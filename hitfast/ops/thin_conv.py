"""The 7x7 convolutions that read or write an image: too few channels on one side to fill a matrix unit."""

import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.blocks import depth_to_space, space_to_depth
from hitfast.ops.norm_reference import pad2d
from hitfast.ops.same_conv import check_same_conv, in_layout_of, same_conv2d

THIN_HALO = 4
"""The side of a block, and so the padding of an input that comes padded."""


def thin_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_mode: str = "zeros", padded_input: bool = False
) -> Tensor:
    """A same-size convolution. On a GPU, a 7x7 one with at most 4 inputs or outputs runs as a 3x3 one on 4x4 blocks.

    That is three times the arithmetic on sixteen times the channels, which pays only on tensor cores.
    Exact in every padding mode.

    Args:
        padded_input: `x` carries `THIN_HALO` pixels of padding, such as a norm's `pad` writes. Ignored for "zeros".
    """
    groups = check_same_conv("thin_conv2d", x, weight, bias, padding_mode)
    padded_input = padded_input and padding_mode != "zeros"
    spare = THIN_HALO - weight.shape[-1] // 2
    if padded_input and spare < 0:
        raise ValueError(f"thin_conv2d's padded input is too narrow for a kernel of side {weight.shape[-1]}")
    is_thin = groups == 1 and weight.shape[-1] == 7 and min(weight.shape[:2]) <= 4
    if x.is_cuda and is_thin and min(x.shape[2:]) > THIN_HALO:
        return in_layout_of(x, conv_by_blocks(x, weight, bias, padding_mode, padded_input))
    if not padded_input:
        return same_conv2d(x, weight, bias, padding_mode)
    return in_layout_of(x, F.pad(F.conv2d(x, weight, bias, groups=groups), (-spare,) * 4))


def conv_by_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str, padded_input: bool) -> Tensor:
    zeros = padding_mode == "zeros"
    padded = x if padded_input or zeros else pad2d(x, THIN_HALO, padding_mode)
    height, width = (side - (0 if zeros else 2 * THIN_HALO) for side in padded.shape[2:])
    if height % THIN_HALO or width % THIN_HALO:
        padded = F.pad(padded, (0, -width % THIN_HALO, 0, -height % THIN_HALO))
    block_bias = None if bias is None else bias.repeat(THIN_HALO**2)
    y = F.conv2d(space_to_depth(padded, THIN_HALO), _block_weight(weight), block_bias, padding=int(zeros))
    return depth_to_space(y, THIN_HALO)[..., :height, :width]


def _block_weight(weight: Tensor) -> Tensor:
    """[16 O, 16 C, 3, 3]: for each pixel of a block, the kernel at its place in the 12x12 of the nine blocks around."""
    outputs, inputs = weight.shape[:2]
    span = 3 * THIN_HALO
    windows = F.pad(weight, (THIN_HALO,) * 4).unfold(2, span, 1).unfold(3, span, 1).flip(2, 3)
    windows = windows.unflatten(5, (3, THIN_HALO)).unflatten(4, (3, THIN_HALO))
    taps = windows.permute(2, 3, 0, 4, 6, 5, 7, 1).reshape(THIN_HALO**2 * outputs, 3, 3, THIN_HALO**2 * inputs)
    return taps.permute(0, 3, 1, 2)
