"""The grouped convolution's kernels as a differentiable operator, with or without an instance norm in front."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import OPS
from hitfast.ops.forking import side_by_side
from hitfast.ops.launch import KERNEL_DTYPES, dense_image, launch
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.norm_kernel import instance_norm_gradient
from hitfast.ops.norm_reference import NormOptions, norm_reference
from hitfast.ops.same_conv import same_conv2d
from hitfast.ops.saving import fill_gaps

GROUP_WIDTHS = (4, 8, 16, 32)
_STRIP = 16  # channels in one mma: kStrip of kernels/grouped_conv.h


def unsupported(x: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    """What the kernel does not cover about these operands, if anything."""
    (samples, channels, height, width), dtype = x.shape, convolution_dtype(x)
    if dtype not in (torch.bfloat16, torch.float16):
        return f"there is no kernel for {dtype}"
    for operand in (x, weight, bias):
        if operand is not None and (operand.dtype not in KERNEL_DTYPES or convolution_dtype(operand) != dtype):
            return "the operands differ in dtype"
    if weight.shape[0] != channels or weight.shape[1] not in GROUP_WIDTHS or weight.shape[2] != 3:
        return "the kernel takes a 3x3 weight with 4, 8, 16 or 32 channels into and out of each group"
    if channels % _STRIP or channels > 2**16:
        return "the kernel takes a multiple of 16 channels, up to 65,536"
    if x.stride(1) != 1:
        return "the input is not channels-last"
    if x.numel() == 0 or max(samples, channels) * height * width >= 2**31:
        return "the input is empty, or has 2^31 pixels or 2^31 values in one sample"
    return ""


def grouped_conv_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str, norm: NormOptions | None = None
) -> Tensor:
    """With `norm`, x is convolved as if it had been through an instance norm of that `eps` and `slope`."""
    eps, slope = (None, 1.0) if norm is None else (norm.eps, norm.slope)
    # Autocast's float32 weight needs no cast of its own: the kernel that packs it converts it.
    return _forward(x, weight, bias, padding_mode, eps, slope)


def grouped_conv_reference(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> Tensor:
    """In x's dtype, whatever the parameters have."""
    return same_conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), padding_mode)


def _pixels(image: Tensor) -> Tensor:
    """As dense, aligned [N, H, W, C]: a view of any ordinary channels-last tensor, and a copy of others."""
    return dense_image(image).permute(0, 2, 3, 1)


def _empty_image(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _allocate(
    x: Tensor, weight: Tensor, _bias: Tensor | None, _mode: str, eps: float | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the packed weights, and the norm's statistics if there is one."""
    packed = x.new_empty((2, weight.shape[0], 9, torch.sym_max(weight.shape[1], _STRIP)))
    return _empty_image(x), packed, x.new_empty(0 if eps is None else (*x.shape[:2], 4), dtype=torch.float32)


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, mode: str, eps: float | None, slope: float
) -> tuple[Tensor, Tensor, Tensor]:
    (y, packed, statistics), pixels = _allocate(x, weight, bias, mode, eps), _pixels(x)
    if eps is not None:
        launch("instance_statistics", pixels.permute(0, 3, 1, 2), statistics, eps)
    norm = None if eps is None else statistics, slope
    launch("grouped_conv2d", pixels, weight, bias, PADDING_MODES.index(mode), _pixels(y), packed, *norm)
    return y, packed, statistics


def _allocate_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool], *_: Any
) -> list[Tensor]:
    gradients = [_empty_image(x)] if needed[0] else []
    parameters = zip((weight, bias), needed[1:], strict=True)
    return gradients + [torch.empty_like(parameter) for parameter, need in parameters if need and parameter is not None]


def _run_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    needed: Sequence[bool],
    mode: str,
    packed: Tensor,
    grad: Tensor,
    *norm: Tensor | float | None,
) -> list[Tensor]:
    gradients = _allocate_gradients(x, weight, bias, needed)
    grad_x, grad_weight, grad_bias = fill_gaps(gradients, needed)
    outputs = None if grad_x is None else _pixels(grad_x), grad_weight, grad_bias
    operands = _pixels(x), _pixels(grad), packed
    launch("grouped_conv2d_backward", *operands, weight.shape[1], PADDING_MODES.index(mode), *outputs, *norm)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.padding_mode, eps, ctx.slope = inputs[3:]
    ctx.norm = None if eps is None else NormOptions(eps=eps, slope=ctx.slope)
    ctx.save_for_backward(*inputs[:3], *output[1:])


def _differentiate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    *operands, packed, statistics = ctx.saved_tensors
    needed, norm = (*ctx.needs_input_grad[:2], operands[2] is not None and ctx.needs_input_grad[2]), ctx.norm

    def by_kernels(wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        found = _backward(*operands, wanted, ctx.padding_mode, packed, grad, statistics if norm else None, ctx.slope)
        if norm and wanted[0]:
            found[0] = instance_norm_gradient(found[0], operands[0], statistics, norm)
        return fill_gaps(found, wanted)

    if OPS["bottlenext" if norm else "grouped_conv2d"].use_backward_kernel(grad):
        return side_by_side(by_kernels, needed, grad.device)

    def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = norm_reference(x, None, None, None, norm) if norm else x
        return grouped_conv_reference(x, weight, bias, ctx.padding_mode)

    return reference_gradients(reference, operands, needed, grad)


_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias"
_forward = define_operator(
    f"grouped_conv2d({_ARGUMENTS}, str padding_mode, float? eps, float slope) -> (Tensor, Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    f"grouped_conv2d_backward({_ARGUMENTS}, bool[3] needed, str padding_mode, Tensor packed, Tensor grad, "
    "Tensor? statistics, float slope) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
