"""What `bias_act` computes, in plain PyTorch: the kernel's specification and every other device's path."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.blocks import depth_to_space, space_to_depth
from hitfast.ops.norm_reference import pad2d


class Epilogue(NamedTuple):
    """What follows a convolution, besides its bias. The default is nothing."""

    slope: float = 1.0  # of the activation below zero: 1 is none, 0 is ReLU
    pad: int = 0
    padding_mode: str = "zeros"
    input_block: int = 1  # 2 or 4: the input is packed as by `space_to_depth`. The bias has its unpacked channels
    output_block: int = 1  # 2 or 4: the padded result is to be packed so

    @property
    def is_empty(self) -> bool:
        return self.slope == 1 and self.pad == 0 and self.input_block == self.output_block == 1


def bias_act_reference(x: Tensor, bias: Tensor | None, epilogue: Epilogue, *, overwrite: bool = False) -> Tensor:
    """pack(pad(activation(unpack(x) + bias))). With `overwrite`, the activation may work in place on x."""
    slope, pad, padding_mode, input_block, output_block = epilogue
    if bias is not None:
        x = x + packed_bias(bias.to(x.dtype), input_block)[:, None, None]
    if slope != 1:
        # In place, the derivative reads the output, which the caller may overwrite unless padding copies it.
        x = F.leaky_relu(x, slope, inplace=overwrite and slope >= 0 and (pad > 0 or not x.requires_grad))
    if input_block > 1:
        x = depth_to_space(x, input_block)
    x = pad2d(x, pad, padding_mode)
    return space_to_depth(x, output_block) if output_block > 1 else x


def packed_bias(bias: Tensor, block: int) -> Tensor:
    return bias.repeat(block**2) if block > 1 else bias
