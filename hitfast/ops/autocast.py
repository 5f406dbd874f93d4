"""What autocast does to a convolution's operands."""

import torch
from torch import Tensor


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.conv2d` would use `x` right now."""
    device = x.device.type
    # Not torch.amp.is_autocast_available, which the compiler of torch 2.11 cannot trace.
    casts = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else x.dtype
