"""The norm family's kernels as differentiable operators. The CUDA and the CPU kernel take the same arguments."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.bias_act import pad_image
from hitfast.ops.dispatch import OPS
from hitfast.ops.launch import KERNEL_DTYPES, launch, on_cpu_kernels
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.norm_reference import NormOptions, add_residual, is_channels_last, norm_reference

_OPTIONS = (
    "bool per_sample, float eps, bool eps_outside, int correction, float scale_offset, float slope, "
    "int pad, str padding_mode, int styles"
)
_CHANNELS_LAST = {3: (0, 2, 1), 4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def unsupported(x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None) -> str:
    """What no kernel covers about these operands, if anything."""
    for operand in (x, gamma, beta, residual):
        if operand is not None and operand.dtype not in KERNEL_DTYPES:
            return f"there is no kernel for {operand.dtype}"
    elements = x.numel()
    if elements == 0:
        return "the input is empty"
    # The kernels take any number of elements, but count each axis in 32 bits. Asking would bound a traced size.
    if not torch.compiler.is_compiling() and elements >= 2**26:
        samples, channels = x.shape[:2]
        pixels = elements // (samples * channels)
        if samples >= 2**26 or channels >= 2**16 or max(pixels, x.shape[-1] * x.stride(-1)) >= 2**29:
            return "one axis of the input is too long"
    return ""


def norm_kernel(
    op: str, x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None, options: NormOptions
) -> Tensor:
    """`norm_reference` by the kernel for x's device."""
    pad, mode = options.pad, options.padding_mode
    if on_cpu_kernels(x):  # which know only float32
        gamma, beta = None if gamma is None else gamma.float(), None if beta is None else beta.float()
        if x.dtype != torch.float32:
            return norm_kernel(op, x.float(), gamma, beta, residual, options).to(x.dtype)
    # The kernels write a halo in which each pixel is reflected at most once along each axis.
    if pad and (mode not in ("reflect", "zeros") or min(x.shape[2], x.shape[3]) < 2 * pad + 2):
        if residual is not None and residual.shape[-1] != x.shape[-1]:
            unpadded = norm_kernel(op, x, gamma, beta, None, options._replace(pad=0))
            return add_residual(pad_image(unpadded, pad, mode), residual).to(x.dtype)
        return pad_image(norm_kernel(op, x, gamma, beta, residual, options._replace(pad=0)), pad, mode)
    return _norm(x, gamma, beta, residual, op, *options)[0]


def _empty(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    if channels_last:
        return torch.empty_permuted(shape, _CHANNELS_LAST[len(shape)], dtype=like.dtype, device=like.device)
    return like.new_empty(shape)


def _arranged(operand: Tensor, like: Tensor, channels_last: bool) -> Tensor:
    """The operand as it is if the kernels can read it so, which includes slices of a larger one. Else a copy."""
    strides = operand.stride()
    if (
        strides[1 if channels_last else -1] == 1
        and operand.dtype is like.dtype
        and (len(strides) < 5 or strides[2] == strides[3] * operand.shape[3])
    ):
        return operand
    return _empty(like, operand.shape, channels_last).copy_(operand)


def _allocate_forward(x: Tensor, channels_last: bool, pad: int, styles: int) -> tuple[Tensor, Tensor]:
    shape = x.shape
    rows = shape[0] * styles
    spatial = (shape[2] + 2 * pad, shape[3] + 2 * pad) if pad else shape[2:]
    return _empty(x, (rows, shape[1], *spatial), channels_last), x.new_empty((rows, shape[1], 4), dtype=torch.float32)


def _fake_forward(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    options = NormOptions(*rest[4:])
    return _allocate_forward(x, is_channels_last(x), options.pad, options.styles)


def _run_forward(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None, _op: str, *options: Any
) -> tuple[Tensor, Tensor]:
    pad, mode, styles = options[-3:]
    channels_last = is_channels_last(x)
    x = _arranged(x, x, channels_last)
    y, statistics = _allocate_forward(x, channels_last, pad, styles)
    if residual is not None:
        if pad and residual.shape[-1] != x.shape[-1]:
            residual = residual[..., pad:-pad, pad:-pad]
        residual = _arranged(residual, x, channels_last)
    tensors = (gamma, beta, residual, None, y, statistics, None, None, None)
    launch("norm", x, *tensors, channels_last, *options[:-2], mode == "reflect")
    return y, statistics


def _allocate_backward(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, rows: int, channels_last: bool, wanted: list[bool]
) -> list[Tensor | None]:
    """The gradients of x, gamma, beta and the residual, with a row for each row of the output."""
    shape = (rows, *x.shape[1:])
    gradients: list[Tensor | None] = [_empty(x, shape, channels_last), None, None, None]
    for index, affine in ((1, gamma), (2, beta)):
        if affine is not None and wanted[index - 1]:
            shared = affine.ndim == 1 or affine.shape[0] != rows  # still to be summed over the rows
            gradients[index] = affine.new_empty(shape[:2], dtype=torch.float32 if shared else affine.dtype)
    if wanted[2]:
        gradients[3] = _empty(x, shape, channels_last)
    return gradients


def _fake_backward(
    grad: Tensor, x: Tensor, gamma: Tensor | None, beta: Tensor | None, _statistics: Tensor, wanted: list[bool], *_: Any
) -> list[Tensor]:
    gradients = _allocate_backward(x, gamma, beta, grad.shape[0], is_channels_last(x), wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _run_backward(
    grad: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    statistics: Tensor,
    wanted: list[bool],
    *options: Any,
) -> list[Tensor]:
    channels_last = is_channels_last(x)
    x, grad = _arranged(x, x, channels_last), _arranged(grad, x, channels_last)
    gradients = _allocate_backward(x, gamma, beta, grad.shape[0], channels_last, wanted)
    tensors = (gamma, beta, None, grad, gradients[0], statistics, *gradients[1:])
    launch("norm", x, *tensors, channels_last, *options[:-2], options[-2] == "reflect")
    return [gradient for gradient in gradients if gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Neither the output nor the residual is kept, so the caller may overwrite both.
    x, gamma, beta, residual = inputs[:4]
    ctx.save_for_backward(x, gamma, beta, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.op, ctx.options, ctx.residual_shape = inputs[4], inputs[5:], None if residual is None else residual.shape


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * (5 + len(ctx.options))
    x, gamma, beta, statistics = ctx.saved_tensors
    needed, residual_shape = ctx.needs_input_grad, ctx.residual_shape
    folds = needed[3] and residual_shape[-1] != grad.shape[-1]  # otherwise the residual's gradient is y's own
    x_grad: Tensor | None
    if OPS[ctx.op].use_backward_kernel(grad):
        wanted = [needed[1], needed[2], folds]
        found = _norm_backward(grad, x, gamma, beta, statistics, wanted, *ctx.options)
        rest = iter(found[1:])
        x_grad = _sum_repeats(found[0], x.shape[0])
        gamma_grad, beta_grad, folded = [next(rest) if want else None for want in wanted]
    else:
        stand_in = x.new_zeros((grad.shape[0], *x.shape[1:]), requires_grad=True) if folds else None
        x_grad, gamma_grad, beta_grad, folded = reference_gradients(
            partial(norm_reference, options=NormOptions(*ctx.options)),
            (x, gamma, beta, stand_in),
            (*needed[:3], folds),
            grad,
        )
    residual_grad = _sum_repeats(grad if folded is None else folded, residual_shape[0]) if needed[3] else None
    # Autograd itself sums the gradient of a shared gamma or beta over the rows, and casts each to its input's dtype.
    return x_grad, gamma_grad, beta_grad, residual_grad, None, *(None,) * len(ctx.options)


def instance_norm_gradient(grad: Tensor, x: Tensor, statistics: Tensor, options: NormOptions) -> Tensor:
    """The gradient of x, for a kernel that applied the statistics by itself, with no scale or shift."""
    return _norm_backward(grad, x, None, None, statistics, [False] * 3, *options)[0]


def _sum_repeats(grad: Tensor, rows: int) -> Tensor:
    """The gradient of `repeat_samples`, keeping channels-last."""
    if grad.shape[0] == rows:
        return grad
    if is_channels_last(grad):
        return grad.movedim(1, -1).unflatten(0, (rows, -1)).sum(1).movedim(-1, 1)
    return grad.unflatten(0, (rows, -1)).sum(1)


_norm = define_operator(
    f"norm(Tensor x, Tensor? gamma, Tensor? beta, Tensor? residual, str op, {_OPTIONS}) -> (Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_backward,
)
_norm_backward = define_operator(
    "norm_backward(Tensor grad, Tensor x, Tensor? gamma, Tensor? beta, Tensor statistics, bool[3] wanted, "
    f"{_OPTIONS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
