"""What the same-size convolutions share: their plain form and their argument checks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.arguments import check_bias, check_padding_mode
from hitfast.ops.bias_act import pad_image
from hitfast.ops.convolution import conv2d


def same_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> Tensor:
    reach, groups = weight.shape[-1] // 2, x.shape[1] // weight.shape[1]
    if padding_mode != "zeros":
        x, reach = pad_image(x, reach, padding_mode), 0
    return conv2d(x, weight, bias, padding=reach) if groups == 1 else F.conv2d(x, weight, bias, 1, reach, 1, groups)


def check_same_conv(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> int:
    """Returns the number of groups."""
    check_padding_mode(padding_mode)
    if x.ndim != 4 or weight.ndim != 4:
        raise ValueError(f"{op} takes a 4-D input and weight, not {list(x.shape)} and {list(weight.shape)}")
    outputs, per_group, k, k_across = weight.shape
    groups = x.shape[1] // max(per_group, 1)
    if k != k_across or k % 2 == 0 or groups == 0 or groups * per_group != x.shape[1] or outputs % groups:
        raise ValueError(f"{op} takes a weight [O, {x.shape[1]} / groups, k, k] with k odd, not {list(weight.shape)}")
    check_bias(op, bias, outputs)
    return groups


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    return y.contiguous(memory_format=torch.channels_last if x.stride(1) < x.stride(3) else torch.contiguous_format)
