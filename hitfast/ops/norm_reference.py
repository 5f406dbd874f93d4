"""What the norm family computes, in plain PyTorch: the kernels' specification and every other device's path."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class NormOptions(NamedTuple):
    """Everything about a norm that is not a tensor."""

    per_sample: bool = False  # statistics over all of a sample's channels, not over each one
    eps: float = 1e-5
    eps_outside: bool = False  # divide by std + eps, not by sqrt(var + eps)
    correction: int = 0
    scale_offset: float = 0.0
    slope: float = 1.0  # of the activation below zero: 1 is none, 0 is ReLU
    pad: int = 0
    padding_mode: str = "reflect"
    styles: int = 1  # output samples for each input sample


def is_channels_last(x: Tensor) -> bool:
    """Unlike `is_contiguous`, also true of a slice of a channels-last tensor, and defined for three axes."""
    return x.stride(1) < x.stride(-1)


def pad2d(x: Tensor, pad: int, padding_mode: str) -> Tensor:
    """`F.pad` on all four sides, under the mode names of `nn.Conv2d`, keeping dtype and channels-last."""
    if pad == 0:
        return x
    padded = F.pad(x, (pad,) * 4, mode="constant" if padding_mode == "zeros" else padding_mode).to(x.dtype)
    if is_channels_last(x) and not is_channels_last(padded):
        return padded.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap takes no memory_format
    return padded


def repeat_samples(x: Tensor, times: int) -> Tensor:
    """`repeat_interleave` along the batch, keeping channels-last."""
    if times == 1:
        return x
    if is_channels_last(x):
        return x.movedim(1, -1).repeat_interleave(times, 0).movedim(-1, 1)
    return x.repeat_interleave(times, 0)


def add_residual(y: Tensor, residual: Tensor) -> Tensor:
    return y + repeat_samples(residual, y.shape[0] // residual.shape[0] if y.shape[0] else 1)


def norm_reference(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None, options: NormOptions
) -> Tensor:
    """pad(activation((scale_offset + gamma) * standardised x + beta) + residual), in at least float32."""
    y = repeat_samples(_standardise(x.to(torch.promote_types(x.dtype, torch.float32)), options), options.styles)
    over_pixels = (..., *[None] * (x.ndim - 2))
    if gamma is not None:
        y = y * (gamma.to(y.dtype)[over_pixels] + options.scale_offset)
    if beta is not None:
        y = y + beta.to(y.dtype)[over_pixels]
    if options.slope != 1:
        y = F.leaky_relu(y, options.slope) if options.slope else F.relu(y)
    if residual is not None and residual.shape[-1] != y.shape[-1]:  # it is padded already
        return add_residual(pad2d(y, options.pad, options.padding_mode), residual).to(x.dtype)
    if residual is not None:
        y = add_residual(y, residual)
    elif options.slope == 0 and y.requires_grad and y.dtype == x.dtype and not options.pad:
        y = y.clone()  # ReLU's derivative reads its output, which the caller is free to overwrite
    return pad2d(y.to(x.dtype), options.pad, options.padding_mode)


def _standardise(x: Tensor, options: NormOptions) -> Tensor:
    if x.numel() == 0:
        return x * 1
    axes = tuple(range(1 if options.per_sample else 2, x.ndim))
    if options.eps_outside:
        std, mean = torch.std_mean(x, axes, correction=options.correction, keepdim=True)
        return (x - mean) / (std + options.eps)
    var, mean = torch.var_mean(x, axes, correction=options.correction, keepdim=True)
    return (x - mean) * torch.rsqrt(var + options.eps)
