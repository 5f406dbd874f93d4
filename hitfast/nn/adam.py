"""Adam without `torch.optim.Optimizer`, whose constructor imports the compiler: over a second of every start."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.optim.adam import adam


class Moments(NamedTuple):
    """What Adam keeps of one weight, under the names that torch gives it."""

    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        return cls(torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=weight.device))


@torch.no_grad()
def adam_update(
    trained: Iterable[tuple[Tensor, Moments]],
    rate: float | Tensor,
    betas: tuple[float, float] = (0.9, 0.999),
    weight_decay: float = 0.0,
    skip: Tensor | None = None,
) -> None:
    """One fused update of the weights that have a gradient. Nothing changes if `skip` is 1."""
    if rows := [(weight, weight.grad, *moments) for weight, moments in trained if weight.grad is not None]:
        weights, gradients, averages, squares, steps = map(list, zip(*rows, strict=True))
        adam(
            weights,
            gradients,
            averages,
            squares,
            [],
            steps,
            fused=True,
            found_inf=skip,
            amsgrad=False,
            beta1=betas[0],
            beta2=betas[1],
            lr=rate,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )
