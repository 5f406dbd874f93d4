"""The steps of a traced forward that `fusion` knows. On a GPU, convolutions run channels-last."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast import ops
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.bias_act import pad_image
from hitfast.ops.launch import on_gpu
from hitfast.ops.same_conv import same_conv2d
from hitfast.ops.upsample_conv import pair_sums

Pair = tuple[int, int]


class _Convert(torch.autograd.Function):
    """Unlike `Tensor.to`, gives a gradient the layout of its tensor: hosts call `.view` on gradients too, as in R1."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, layout: torch.memory_format, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.formats = [(x.dtype, layout_of(x)) for x in tensors]
        copies = tuple(x.to(dtype, memory_format=layout, copy=True) for x in tensors)
        ctx.mark_non_differentiable(*(y for y, x in zip(copies, tensors, strict=True) if not x.requires_grad))
        ctx.set_materialize_grads(False)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(grads, ctx.formats, strict=True)
        return None, None, *(x if x is None else x.to(dtype, memory_format=layout) for x, (dtype, layout) in pairs)


def layout_of(x: Tensor) -> torch.memory_format:
    is_last = x.ndim == 4 and x.stride(1) == 1 and not x.is_contiguous()
    return torch.channels_last if is_last else torch.contiguous_format


def convert(x: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    return x if x.dtype == dtype and x.is_contiguous(memory_format=layout) else _Convert.apply(dtype, layout, x)[0]


def convert_weights(*weights: Tensor) -> tuple[Tensor, ...]:
    """All weights as cuDNN takes them, for the host time of one call. It leaves a mixture of dtypes to the steps."""
    dtype, layout = convolution_dtype(weights[0]), torch.channels_last
    is_ready = all(x.dtype == dtype and x.is_contiguous(memory_format=layout) for x in weights)
    return weights if is_ready or len({x.dtype for x in weights}) > 1 else _Convert.apply(dtype, layout, *weights)


def arrange(x: Tensor) -> Tensor:
    """An argument in the layout for convolutions. On a CPU, channels-last costs more in weight copies than it gains."""
    return convert(x, x.dtype, torch.channels_last if on_gpu(x) else torch.contiguous_format) if x.ndim == 4 else x


def _operand(x: Tensor) -> Tensor:
    """An image or weight as cuDNN takes it, in one copy at most."""
    return convert(x, convolution_dtype(x), torch.channels_last) if on_gpu(x) else x


class _WithZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = unused
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [torch.empty_like(x) for x in ctx.unused]
        torch._foreach_zero_(zeros)
        return grad, *zeros


def with_zero_gradients(weight: Tensor, unused: Sequence[Tensor]) -> Tensor:
    """The weight. When it gets a gradient, the biases that a norm cancels get theirs, 0, as DDP and optimizers need."""
    unused = [x for x in unused if x.requires_grad]
    return _WithZeroGradients.apply(weight, *unused) if unused and torch.is_grad_enabled() else weight


def activate(x: Tensor, *, slope: float) -> Tensor:
    return F.leaky_relu(x, slope) if slope else F.relu(x)


def pad(x: Tensor, *, pad: int, padding_mode: str) -> Tensor:
    return pad_image(x, pad, padding_mode)


def crop(x: Tensor, *, pad: int) -> Tensor:
    return F.pad(x, (-pad,) * 4)


def upsample(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # which would copy the same values into float32
        return F.interpolate(x, scale_factor=2)


def pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2)


def norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    *,
    rank: int,
    per_sample: bool,
    slope: float = 1.0,
    residual_pad: int = 0,
    **options: Any,
) -> Tensor:
    """`residual_pad`: the residual carries the same padding as the result."""
    if x.ndim != rank:
        raise ValueError(f"the norm was checked on {rank} axes, not {x.ndim}")
    gamma, beta = _per_channel(gamma, x.shape[1]), _per_channel(beta, x.shape[1])
    if len(x) == 1:  # one image may be broadcast over several styles
        rows = max((len(affine) for affine in (gamma, beta) if affine is not None and affine.ndim == 2), default=1)
        x = x.expand(rows, *x.shape[1:]) if rows > 1 else x
    op: Any = ops.sample_norm if per_sample else ops.instance_norm if gamma is None or gamma.ndim == 1 else ops.adain
    if residual is not None:
        shape = (*x.shape[:2], *(side + 2 * residual_pad for side in x.shape[2:]))
        if residual.dtype != x.dtype or residual.shape != shape:  # the sum promotes or broadcasts
            width, mode = options.pop("pad", 0), options.pop("padding_mode", "zeros")
            y = op(x, gamma, beta, activation="leaky_relu", negative_slope=slope, **options)
            return pad_image(y + (crop(residual, pad=residual_pad) if residual_pad else residual), width, mode)
    return op(x, gamma, beta, residual=residual, activation="leaky_relu", negative_slope=slope, **options)


def _per_channel(affine: Tensor | None, channels: int) -> Tensor | None:
    """A scale or shift as [C] or [N, C]. Hosts also keep them flat, or with axes for the pixels."""
    if affine is None or (affine.ndim <= 2 and affine.shape[-1] == channels):
        return affine
    return affine.reshape(-1, channels)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    return F.conv2d(_operand(x), _operand(weight), bias, stride, padding, dilation, groups)


def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    return F.conv_transpose2d(_operand(x), _operand(weight), bias, **options)


def conv_act(x: Tensor, weight: Tensor, bias: Tensor | None, *, slope: float, **options: Any) -> Tensor:
    return ops.conv2d_act(_operand(x), _operand(weight), bias, activation="leaky_relu", negative_slope=slope, **options)


def thin_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *, slope: float = 1.0, **options: Any) -> Tensor:
    x, weight, mode = _operand(x), _operand(weight), options["padding_mode"]
    if _repays_new_weights(x, weight, 1):
        return ops.thin_conv2d(x, weight, bias, activation="leaky_relu", negative_slope=slope, **options)
    x, padding = (x, 3) if mode == "zeros" else (pad_image(x, 3, mode), 0)
    return conv_act(x, weight, bias, slope=slope, padding=padding, **options)


def upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *, padding_mode: str) -> Tensor:
    x, weight = _operand(x), _operand(weight)
    repays = _repays_new_weights(x, weight, 4)
    if weight.shape[-1] > 1:
        if repays:
            return ops.upsample_conv2d(x, weight, bias, padding_mode=padding_mode)
        return same_conv2d(upsample(x), weight, bias, padding_mode)
    if repays and on_gpu(x):  # cuDNN writes four copies faster than PyTorch's upsampling does
        return F.conv_transpose2d(x, weight.transpose(0, 1).expand(-1, -1, 2, 2), bias, stride=2)
    return upsample(F.conv2d(x, weight, bias))


def conv_pool(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A zero-padded convolution of side k and a 2x2 average are one convolution of side k + 1 and stride 2."""
    x, weight, reach = _operand(x), _operand(weight), weight.shape[-1] // 2
    if _repays_new_weights(x, weight, 1) and (reach or on_gpu(x)):
        return F.conv2d(x, (pair_sums(weight) / 4).to(weight.dtype), bias, stride=2, padding=reach)
    return pool(F.conv2d(x, weight, bias, padding=reach)) if reach else F.conv2d(pool(x), weight, bias)


def _repays_new_weights(x: Tensor, weight: Tensor, growth: int) -> bool:
    """Rearranging a weight takes passes over it and a dozen launches, which only a large convolution wins back."""
    pixels = growth * x.numel() // x.shape[1]
    if not on_gpu(x):
        return pixels >= 2**12
    outputs, inputs = (max(channels, 64) for channels in weight.shape[:2])  # fewer cost a tensor core as much
    return pixels >= 2**14 and pixels * inputs * outputs >= 2**30
