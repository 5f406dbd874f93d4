"""Differentiable augmentation of what discriminators see (Zhao et al., NeurIPS 2020)."""

import torch
from torch import Tensor

DRAWS = 7
_SHIFT = 1 / 8  # of the side, each way
_CUT_OUT = 3 / 8


def augment(images: Tensor, draws: Tensor) -> Tensor:
    """Jitter the colours, shift, and cut out a square. `draws`: [DRAWS, N], uniform in [0, 1)."""
    n, _, side, _ = images.shape
    brightness, saturation, contrast, down, across, cut_row, cut_column = draws[:, :, None, None, None]
    x = images.permute(0, 2, 3, 1).to(draws.dtype) + (brightness - 0.5) / 2
    x = torch.lerp(x.mean(3, keepdim=True), x, saturation + 0.5)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast * 0.6 + 0.7)

    columns = torch.arange(side, device=x.device)[:, None]
    rows = columns[:, None]
    from_row = rows + ((2 * down - 1) * _SHIFT * side).round().long()
    from_column = columns + ((2 * across - 1) * _SHIFT * side).round().long()
    # A cyclic shift reads each pixel once, so its gradient has no colliding writes; what wraps round is blanked.
    origins = (from_row % side * side + from_column % side).view(n, -1, 1)
    x = x.flatten(1, 2).gather(1, origins.expand(-1, -1, 3)).view(n, side, side, 3)
    inside = (from_row % side == from_row) & (from_column % side == from_column)
    reach = _CUT_OUT * side / 2
    uncut = ((rows - cut_row * side).abs() > reach) | ((columns - cut_column * side).abs() > reach)
    return (x * (inside & uncut)).to(images.dtype).permute(0, 3, 1, 2)
