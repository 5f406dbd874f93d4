"""KL divergence between diagonal Gaussians whose parameters broadcast."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.launch import KERNEL_DTYPES, launch
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.saving import fill_gaps, save_inputs
from hitfast.ops.selfcheck import Sample

_KERNEL_AXES = 3


def gaussian_kl(mean1: Tensor, logvar1: Tensor, mean2: Tensor, logvar2: Tensor) -> Tensor:
    """KL(N_1 || N_2), summed over the last axis; all four arguments broadcast. At least float32."""
    parameters = mean1, logvar1, mean2, logvar2
    shape = _broadcast_shape(parameters)
    if not _OP.use_kernel(mean1, unsupported_parameters(parameters)):
        return gaussian_kl_reference(*parameters)
    if len(shape) <= _KERNEL_AXES:
        return _forward(*parameters)
    return _forward(*(_merge_leading_axes(x, shape) for x in parameters)).reshape(shape[:-1])


def gaussian_kl_reference(mean1: Tensor, logvar1: Tensor, mean2: Tensor, logvar2: Tensor) -> Tensor:
    mean1, logvar1, mean2, logvar2 = map(at_least_float32, (mean1, logvar1, mean2, logvar2))
    log_ratio = logvar1 - logvar2
    return 0.5 * (log_ratio.expm1() - log_ratio + (mean1 - mean2).square() * (-logvar2).exp()).sum(-1)


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def unsupported_parameters(parameters: Sequence[Tensor]) -> str:
    """What about these float inputs no loss kernel covers, if anything."""
    for x in parameters:
        if x.dtype not in KERNEL_DTYPES:
            return f"no kernel takes {x.dtype}"
        if x.numel() == 0:
            return "the input is empty"
        if x.device != parameters[0].device:
            return "the inputs are on different devices"
    return ""


def _broadcast_shape(parameters: Sequence[Tensor]) -> list[int]:
    # torch.broadcast_shapes would import sympy, and takes longer than the kernel.
    shape = [1] * max([x.ndim for x in parameters])
    for x in parameters:
        for axis, size in enumerate(x.shape, len(shape) - x.ndim):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                raise ValueError(f"gaussian_kl takes shapes that broadcast, not {[list(x.shape) for x in parameters]}")
    return shape


def _merge_leading_axes(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.ndim < _KERNEL_AXES else x.expand(*shape[:-2], -1, -1).flatten(0, -3)


def _allocate(*parameters: Tensor) -> Tensor:
    return parameters[0].new_empty(_broadcast_shape(parameters)[:-1], dtype=torch.float32)


def _run(*parameters: Tensor) -> Tensor:
    kl = _allocate(*parameters)
    launch("gaussian_kl", *parameters, kl)
    return kl


def _allocate_gradients(parameters: Sequence[Tensor], grad: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(parameters, needed, strict=True) if need]


def _run_backward(parameters: Sequence[Tensor], grad: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    gradients = _allocate_gradients(parameters, grad, needed)
    launch("gaussian_kl_backward", *parameters, grad, *fill_gaps(gradients, needed))
    return gradients


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    parameters, needed = ctx.saved_tensors, ctx.needs_input_grad[:4]
    if not _OP.use_backward_kernel(grad):
        return tuple(reference_gradients(gaussian_kl_reference, parameters, needed, grad))
    return fill_gaps(_backward(parameters, grad, needed), needed)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    shapes = (70, 1, 9), (70, 3, 9), (3, 9), (1,)  # the last is summed by several threads
    yield Sample(gaussian_kl, [torch.randn(shape, generator=generator) for shape in shapes])


_OP = Op("gaussian_kl", {"cuda": "cuda"}, _samples)
_forward = define_operator(
    "gaussian_kl(Tensor mean1, Tensor logvar1, Tensor mean2, Tensor logvar2) -> Tensor",
    _run,
    _allocate,
    save=save_inputs,
    backward=_differentiate,
)
_backward = define_operator(
    "gaussian_kl_backward(Tensor[] parameters, Tensor grad, bool[] needed) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
