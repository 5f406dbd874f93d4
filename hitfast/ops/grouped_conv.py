"""Grouped 3x3 convolution with few channels in a group, on tensor cores and with its padding fused."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import Op
from hitfast.ops.launch import KERNEL_DTYPES, launch
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.same_conv import check_same_conv, same_conv2d
from hitfast.ops.saving import fill_gaps, save_with_scratch
from hitfast.ops.selfcheck import Sample

GROUP_WIDTHS = (4, 8, 16, 32)
_STRIP = 16  # channels in one mma: kStrip of kernels/grouped_conv.h


def grouped_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_mode: str = "zeros") -> Tensor:
    """A convolution of stride 1 that keeps the size, with as many groups as the shapes imply. Follows autocast.

    The kernel takes channels-last bfloat16 or float16, a 3x3 weight, and 4, 8, 16 or 32 channels into and out of each
    group, with a multiple of 16 in all. PyTorch's convolution takes the rest.

    Args:
        x: [N, C, H, W].
        weight: [O, C / groups, k, k], with k odd.
        padding_mode: as in `nn.Conv2d`.
    """
    check_same_conv("grouped_conv2d", x, weight, bias, padding_mode)
    if padding_mode == "reflect" and min(x.shape[2], x.shape[3]) <= weight.shape[2] // 2:
        raise ValueError(f"a {x.shape[2]}x{x.shape[3]} map is too small to reflect under a weight {list(weight.shape)}")
    dtype = convolution_dtype(x)
    if not _OP.use_kernel(x, _unsupported(x, weight, bias, dtype)):
        return same_conv2d(x, weight, bias, padding_mode)
    # Autocast's float32 weight needs no cast of its own: the kernel that packs it converts it.
    return _forward(x if x.dtype == dtype else x.to(dtype), weight, bias, padding_mode)[0]


def _unsupported(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> str:
    samples, channels, height, width = x.shape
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


def _pixels(image: Tensor) -> Tensor:
    """As dense, aligned [N, H, W, C]: a view of any ordinary channels-last tensor, and a copy of others."""
    pixels = image.permute(0, 2, 3, 1).contiguous()
    return pixels.clone() if pixels.data_ptr() % 16 else pixels


def _empty_image(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _allocate(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_image(x), x.new_empty((2, weight.shape[0], 9, torch.sym_max(weight.shape[1], _STRIP)))


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> tuple[Tensor, Tensor]:
    y, packed = _allocate(x, weight)
    launch("grouped_conv2d", _pixels(x), weight, bias, PADDING_MODES.index(padding_mode), _pixels(y), packed)
    return y, packed


def _allocate_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool], *_: Any
) -> list[Tensor]:
    gradients = [_empty_image(x)] if needed[0] else []
    parameters = zip((weight, bias), needed[1:], strict=True)
    return gradients + [torch.empty_like(parameter) for parameter, need in parameters if need and parameter is not None]


def _run_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool], mode: str, packed: Tensor, grad: Tensor
) -> list[Tensor]:
    gradients = _allocate_gradients(x, weight, bias, needed)
    grad_x, grad_weight, grad_bias = fill_gaps(gradients, needed)
    outputs = None if grad_x is None else _pixels(grad_x), grad_weight, grad_bias
    operands = _pixels(x), _pixels(grad), packed
    launch("grouped_conv2d_backward", *operands, weight.shape[1], PADDING_MODES.index(mode), *outputs)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.padding_mode = inputs[3]
    save_with_scratch(ctx, inputs[:3], output[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    *operands, packed = ctx.saved_tensors
    needed = (*ctx.needs_input_grad[:2], operands[2] is not None and ctx.needs_input_grad[2])
    if _OP.use_backward_kernel(grad):
        return *fill_gaps(_backward(*operands, needed, ctx.padding_mode, packed, grad), needed), None

    def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return same_conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), ctx.padding_mode)

    return *reference_gradients(reference, operands, needed, grad), None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel and each padding mode, over tiles that the image does not fill."""
    cases = (torch.bfloat16, 4), (torch.bfloat16, 32), (torch.float16, 16), (torch.float16, 32)
    for padding_mode, (dtype, group_width) in zip(PADDING_MODES, cases, strict=True):
        shapes = (1, 32, 9, 18), (32, group_width, 3, 3), (32,)
        x, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        x = x.contiguous(memory_format=torch.channels_last)
        yield Sample(partial(grouped_conv2d, padding_mode=padding_mode), (x, weight, bias))


_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias"
_OP = Op("grouped_conv2d", {"cuda": "cuda"}, _samples)
_forward = define_operator(
    f"grouped_conv2d({_ARGUMENTS}, str padding_mode) -> (Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
)
_backward = define_operator(
    f"grouped_conv2d_backward({_ARGUMENTS}, bool[3] needed, str padding_mode, Tensor packed, Tensor grad) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
