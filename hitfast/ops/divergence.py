"""HIT's divergence loss, which nests each category's Gaussian inside those of its ancestors."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.kl_pairs import (
    allocate_gradients,
    check_gaussians,
    map_kl_rows,
    sample_gaussians,
    unsupported_gaussians,
)
from hitfast.ops.launch import launch
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.selfcheck import Sample

_TILE, _SUMS = 64, 5  # kTile and kSums of kernels/kl_pairs.h; the binding checks the shape that they give


def divergence_loss(
    mean: Tensor,
    logvar: Tensor,
    nested: Tensor,
    alpha: float = 50.0,
    margin: float = 200.0,
    *,
    push_below_alpha: bool = False,
) -> Tensor:
    """Mean cost of the nested pairs plus mean cost of all other ordered pairs. At least float32.

    Args:
        mean, logvar: [K, D].
        nested: [K, K] of bools, true where the column is a proper ancestor of the row.
        alpha: a nested pair costs max(0, KL - alpha).
        margin: any other pair costs max(0, margin - max(0, KL - alpha)), which has no gradient below alpha.
        push_below_alpha: such a pair costs max(0, margin + alpha - KL) instead.
    """
    check_gaussians("divergence_loss", mean, logvar)
    count = mean.shape[0]
    if nested.shape != (count, count) or nested.dtype != torch.bool:
        raise ValueError(
            f"divergence_loss takes nested as [{count}, {count}] of torch.bool, not {[*nested.shape]} of {nested.dtype}"
        )
    if not _OP.use_kernel(mean, unsupported_gaussians(mean, logvar)):
        return divergence_loss_reference(mean, logvar, nested, alpha, margin, push_below_alpha)
    return _forward(mean.float(), logvar.float(), nested, alpha, margin, push_below_alpha)


def divergence_loss_reference(
    mean: Tensor, logvar: Tensor, nested: Tensor, alpha: float, margin: float, push_below_alpha: bool
) -> Tensor:
    node = torch.arange(mean.shape[0], device=nested.device)
    apart = ~nested & (node[:, None] != node)

    def row_costs(kl: Tensor, rows: slice) -> Tensor:
        pull = (kl - alpha).relu()
        push = (margin - (kl - alpha if push_below_alpha else pull)).relu()
        return torch.stack([pull.where(nested[rows], 0).sum(1), push.where(apart[rows], 0).sum(1)], 1)

    pairs = torch.stack([nested.sum(), apart.sum()]).clamp_min(1)
    return (map_kl_rows(row_costs, mean, logvar).sum(0) / pairs).sum()


def _allocate(mean: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tiles = (mean.shape[0] + _TILE - 1) // _TILE
    return mean.new_empty(()), mean.new_empty((1 + tiles * tiles, _SUMS))


def _run(mean: Tensor, logvar: Tensor, *rule: Any) -> tuple[Tensor, Tensor]:
    loss, summary = _allocate(mean)
    launch("divergence_loss", mean.contiguous(), logvar.contiguous(), *rule, loss, summary)
    return loss, summary


def _run_backward(mean: Tensor, logvar: Tensor, *rest: Any) -> Tensor:
    gradients = allocate_gradients(mean)
    launch("divergence_loss_backward", mean.contiguous(), logvar.contiguous(), *rest, gradients)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.rule = inputs[3:]
    ctx.save_for_backward(*inputs[:3], output[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *gaussians, nested, summary = ctx.saved_tensors
    if _OP.use_backward_kernel(grad):
        return *_backward(*gaussians, nested, *ctx.rule, summary, grad).unbind(), None

    def reference(mean: Tensor, logvar: Tensor) -> Tensor:
        return divergence_loss_reference(mean, logvar, nested, *ctx.rule)

    return *reference_gradients(reference, gaussians, ctx.needs_input_grad[:2], grad), None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for mean, logvar in sample_gaussians(generator):
        count, dims = mean.shape
        nested = torch.rand(count, count, generator=generator) < 0.2
        # A typical KL here is 2.5 a dimension, so pairs fall on every piece of the cost.
        yield Sample(partial(divergence_loss, alpha=2.0 * dims, margin=float(dims)), [mean, logvar, nested])


_ARGUMENTS = "Tensor mean, Tensor logvar, Tensor nested, float alpha, float margin, bool push_below_alpha"
_OP = Op("divergence_loss", {"cuda": "cuda", "cpu": "cpu"}, _samples)
_forward = define_operator(
    f"divergence_loss({_ARGUMENTS}) -> (Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    f"divergence_loss_backward({_ARGUMENTS}, Tensor summary, Tensor grad) -> Tensor", _run_backward, allocate_gradients
)
