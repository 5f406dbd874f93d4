"""The norm family's kernels as differentiable operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.bias_act import pad_image
from hitfast.ops.dispatch import OPS
from hitfast.ops.launch import KERNEL_DTYPES, on_cpu_kernels
from hitfast.ops.library import (
    define_operator,
    needs_dispatcher,
    records_gradients,
    reference_gradients,
    unwrapped_apply,
)
from hitfast.ops.norm_plan import NormPlan
from hitfast.ops.norm_reference import NormOptions, add_residual, is_channels_last, norm_reference
from hitfast.ops.saving import fill_gaps

Kernel = Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]
Call = tuple[NormPlan | None, str, Sequence[Any]]  # the plan if it was made ahead, the op, and its options

OPTIONS_SCHEMA = (
    "bool per_sample, float eps, bool eps_outside, int correction, float scale_offset, float slope, "
    "int pad, str padding_mode, int styles"
)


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
    if _needs_casts(x, gamma, beta):
        gamma, beta = None if gamma is None else gamma.float(), None if beta is None else beta.float()
    if _pads_afterwards(x, options):
        if residual is not None and residual.shape[-1] != x.shape[-1]:
            unpadded = norm_kernel(op, x, gamma, beta, None, options._replace(pad=0))
            return add_residual(pad_image(unpadded, pad, mode), residual).to(x.dtype)
        return pad_image(norm_kernel(op, x, gamma, beta, residual, options._replace(pad=0)), pad, mode)
    return _norm(x, gamma, beta, residual, op, *options)


def planned_kernel(op: str, x: Tensor, gamma: Tensor | None, beta: Tensor | None, options: NormOptions) -> Kernel:
    """`norm_kernel` with less work for the host, for eager calls on operands with these shapes, strides and dtypes."""
    if _needs_casts(x, gamma, beta) or _pads_afterwards(x, options):
        return partial(norm_kernel, op, options=options)
    call = (plan := NormPlan(x, gamma, beta, options)), op, options
    return lambda *operands: _planned(*operands, call) if records_gradients() else plan.forward(*operands)[0]


def _needs_casts(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> bool:
    return on_cpu_kernels(x) and any(affine is not None and affine.dtype != torch.float32 for affine in (gamma, beta))


def _pads_afterwards(x: Tensor, options: NormOptions) -> bool:
    """The kernels write a halo in which each pixel is reflected at most once along each axis."""
    pad, mode = options.pad, options.padding_mode
    return pad > 0 and (mode not in ("reflect", "zeros") or min(x.shape[2], x.shape[3]) < 2 * pad + 2)


def _forward_pass(launches: bool, x: Tensor, gamma: Any, beta: Any, residual: Any, _op: str, *options: Any) -> Any:
    plan = NormPlan(x, gamma, beta, NormOptions(*options))
    return plan.forward(x, gamma, beta, residual) if launches else plan.allocate(x)


def _backward_pass(
    launches: bool, grad: Tensor, x: Tensor, gamma: Any, beta: Any, stats: Tensor, wanted: Sequence[bool], *options: Any
) -> list[Tensor]:
    plan = NormPlan(x, gamma, beta, NormOptions(*options))
    found = plan.backward(grad, x, gamma, beta, stats, wanted) if launches else plan.allocate_gradients(x, wanted)
    return [gradient for gradient in found if gradient is not None]


def _keep(ctx: Any, x: Tensor, gamma: Any, beta: Any, residual: Any, statistics: Tensor, call: Call) -> None:
    # Neither the output nor the residual is kept, so the caller may overwrite both.
    ctx.save_for_backward(x, gamma, beta, statistics)
    ctx.call, ctx.residual_shape = call, None if residual is None else residual.shape


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    x, gamma, beta, residual, op, *options = inputs
    _keep(ctx, x, gamma, beta, residual, output[1], (None, op, options))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, gamma, beta, statistics), (plan, op, options) = ctx.saved_tensors, ctx.call
    needed, residual_shape = ctx.needs_input_grad, ctx.residual_shape
    folds = needed[3] and residual_shape[-1] != grad.shape[-1]  # otherwise the residual's gradient is y's own
    if OPS[op].use_backward_kernel(grad):
        operands = grad, x, gamma, beta, statistics, (wanted := [needed[1], needed[2], folds])
        if plan and not needs_dispatcher():
            x_grad, gamma_grad, beta_grad, folded = plan.backward(*operands)
        else:
            x_grad, gamma_grad, beta_grad, folded = fill_gaps(_norm_backward(*operands, *options), [True, *wanted])
        if options[-1] > 1:
            x_grad = _sum_repeats(x_grad, x.shape[0])
    else:
        stand_in = x.new_zeros((grad.shape[0], *x.shape[1:]), requires_grad=True) if folds else None
        reference = partial(norm_reference, options=NormOptions(*options))
        x_grad, gamma_grad, beta_grad, folded = reference_gradients(
            reference, (x, gamma, beta, stand_in), (*needed[:3], folds), grad
        )
    residual_grad = _sum_repeats(grad if folded is None else folded, residual_shape[0]) if needed[3] else None
    # Autograd itself sums the gradient of a shared gamma or beta over the rows, and casts each to its input's dtype.
    return x_grad, gamma_grad, beta_grad, residual_grad, None


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Any, beta: Any, residual: Any, call: Any) -> Tensor:
        y, statistics = call[0].forward(x, gamma, beta, residual)
        _keep(ctx, x, gamma, beta, residual, statistics, call)
        return y

    backward = staticmethod(_backward)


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


_planned = unwrapped_apply(Norm)
_norm = define_operator(
    f"norm(Tensor x, Tensor? gamma, Tensor? beta, Tensor? residual, str op, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    partial(_forward_pass, True),
    partial(_forward_pass, False),
    save=_save,
    backward=_backward,
    scratch=True,
)
_norm_backward = define_operator(
    "norm_backward(Tensor grad, Tensor x, Tensor? gamma, Tensor? beta, Tensor statistics, bool[3] wanted, "
    f"{OPTIONS_SCHEMA}) -> Tensor[]",
    partial(_backward_pass, True),
    partial(_backward_pass, False),
)
