"""HIT's divergence loss, which nests each category's Gaussian inside those of its ancestors."""

import torch
from torch import Tensor

from hitfast.ops.kl import pairwise_kl


def divergence_loss(
    mean: Tensor,
    logvar: Tensor,
    nested: Tensor,
    alpha: float = 50.0,
    margin: float = 200.0,
    *,
    push_below_alpha: bool = False,
) -> Tensor:
    """Mean cost of the nested pairs plus mean cost of all other ordered pairs.

    `nested[i, j]` is true where j is a proper ancestor of i; such a pair costs max(0, KL - alpha). Any other costs
    max(0, margin - max(0, KL - alpha)), which is flat below alpha, or with `push_below_alpha`
    max(0, margin + alpha - KL).
    """
    over = pairwise_kl(mean, logvar) - alpha
    pull = over.relu()
    push = (margin - (over if push_below_alpha else pull)).relu()
    apart = (~nested).fill_diagonal_(False)
    return (pull * nested).sum() / nested.sum().clamp_min(1) + (push * apart).sum() / apart.sum().clamp_min(1)
