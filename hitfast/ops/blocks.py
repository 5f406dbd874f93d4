"""Moving square blocks of pixels into channels and back, without leaving channels-last.

A packed channel is numbered (row in block, column in block, channel), so both moves copy runs of whole pixels.
"""

from torch import Tensor


def space_to_depth(x: Tensor, block: int) -> Tensor:
    """[N, C, H, W] to channels-last [N, block² C, H / block, W / block]."""
    n, c, h, w = x.shape
    tiles = x.permute(0, 2, 3, 1).reshape(n, h // block, block, w // block, block, c).transpose(2, 3)
    return tiles.reshape(n, h // block, w // block, block * block * c).permute(0, 3, 1, 2)


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """The inverse of `space_to_depth`."""
    n, packed, h, w = x.shape
    c = packed // (block * block)
    tiles = x.permute(0, 2, 3, 1).reshape(n, h, w, block, block, c).transpose(2, 3)
    return tiles.reshape(n, h * block, w * block, c).permute(0, 3, 1, 2)
