"""KL divergence between every ordered pair of K diagonal Gaussians."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hitfast.ops.dispatch import Op
from hitfast.ops.kl import at_least_float32, gaussian_kl_reference, unsupported_parameters
from hitfast.ops.launch import launch
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.saving import save_inputs
from hitfast.ops.selfcheck import Sample

RowFunction = Callable[[Tensor, slice], Tensor]
REFERENCE_BAND = 1 << 22  # the most elements of the K x K x D tensor that the reference holds at a time


def pairwise_kl(mean: Tensor, logvar: Tensor) -> Tensor:
    """`out[i, j]` = KL(N_i || N_j) for K Gaussians; `mean` and `logvar` are [K, D]. At least float32."""
    check_gaussians("pairwise_kl", mean, logvar)
    if not _OP.use_kernel(mean, unsupported_gaussians(mean, logvar)):
        return pairwise_kl_reference(mean, logvar)
    return _forward(mean.float(), logvar.float())


def pairwise_kl_reference(mean: Tensor, logvar: Tensor) -> Tensor:
    return map_kl_rows(lambda kl, rows: kl, mean, logvar)


def map_kl_rows(function: RowFunction, mean: Tensor, logvar: Tensor) -> Tensor:
    """`function(kl[rows], rows)` for bands of rows of the KL matrix, concatenated."""
    mean, logvar = at_least_float32(mean), at_least_float32(logvar)
    # A compiler fuses the K x K x D tensor away by itself, and the transforms need plain operations.
    if (
        torch.compiler.is_compiling()
        or mean.shape[0] * mean.numel() <= REFERENCE_BAND
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return _band(function, slice(None), mean, logvar)
    return _InBands.apply(function, mean, logvar)


def _band(function: RowFunction, rows: slice, mean: Tensor, logvar: Tensor) -> Tensor:
    return function(gaussian_kl_reference(mean[rows, None], logvar[rows, None], mean, logvar), rows)


class _InBands(torch.autograd.Function):
    """Works through the bands in forward and again in backward, and keeps nothing of one band during the next.

    Checkpointing each band would not do: the small objects that it leaves behind split the freed memory, so that
    malloc takes fresh pages for every band.
    """

    @staticmethod
    def forward(ctx: Any, function: RowFunction, mean: Tensor, logvar: Tensor) -> Tensor:
        height = max(1, REFERENCE_BAND // mean.numel())
        ctx.function, ctx.bands = function, [slice(first, first + height) for first in range(0, len(mean), height)]
        ctx.save_for_backward(mean, logvar)
        out = mean.new_empty((len(mean), _band(function, slice(0), mean, logvar).shape[1]))
        for rows in ctx.bands:
            out[rows] = _band(function, rows, mean, logvar)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gaussians, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        totals = [torch.zeros_like(x) for x in gaussians]
        for rows in ctx.bands:
            shares = reference_gradients(partial(_band, ctx.function, rows), gaussians, needed, grad[rows])
            totals = [total if share is None else total + share for total, share in zip(totals, shares, strict=True)]
        return None, *totals


def check_gaussians(op: str, mean: Tensor, logvar: Tensor) -> None:
    if mean.ndim != 2 or mean.shape != logvar.shape:
        raise ValueError(f"{op} takes mean and logvar of one shape [K, D], not {[*mean.shape]} and {[*logvar.shape]}")


def unsupported_gaussians(mean: Tensor, logvar: Tensor) -> str:
    return "K x D is 2^30 or more" if mean.numel() >= 1 << 30 else unsupported_parameters((mean, logvar))


def allocate_gradients(mean: Tensor, *_: object) -> Tensor:
    """The gradients of `mean` and `logvar`, stacked."""
    return mean.new_empty((2, *mean.shape))


def sample_gaussians(generator: torch.Generator) -> Iterator[list[Tensor]]:
    for shape in (16, 8), (70, 40):  # one tile and several, which are summed in different ways
        yield [torch.randn(shape, generator=generator) for _ in range(2)]


def _allocate(mean: Tensor, logvar: Tensor) -> Tensor:
    return mean.new_empty((mean.shape[0], mean.shape[0]))


def _run(mean: Tensor, logvar: Tensor) -> Tensor:
    kl = _allocate(mean, logvar)
    launch("pairwise_kl", mean.contiguous(), logvar.contiguous(), kl)
    return kl


def _run_backward(mean: Tensor, logvar: Tensor, grad: Tensor) -> Tensor:
    gradients = allocate_gradients(mean)
    launch("pairwise_kl_backward", mean.contiguous(), logvar.contiguous(), grad, gradients)
    return gradients


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not _OP.use_backward_kernel(grad):
        return tuple(reference_gradients(pairwise_kl_reference, ctx.saved_tensors, ctx.needs_input_grad[:2], grad))
    return _backward(*ctx.saved_tensors, grad).unbind()


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    return (Sample(pairwise_kl, nodes) for nodes in sample_gaussians(generator))


_OP = Op("pairwise_kl", {"cuda": "cuda", "cpu": "cpu"}, _samples)
_forward = define_operator(
    "pairwise_kl(Tensor mean, Tensor logvar) -> Tensor", _run, _allocate, save=save_inputs, backward=_differentiate
)
_backward = define_operator(
    "pairwise_kl_backward(Tensor mean, Tensor logvar, Tensor grad) -> Tensor", _run_backward, allocate_gradients
)
