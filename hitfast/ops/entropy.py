"""HIT's entropy loss over the levels of a category tree."""

from collections.abc import Sequence

import torch
from torch import Tensor

SMALLEST_PROBABILITY = 1e-12


def entropy_loss(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> Tensor:
    """Mean entropy of each sample minus the entropy of their mean, over the descendants of each target.

    `logits` is [B, S, C]: S samples for each of B targets, with a softmax within each level of `level_sizes`.
    `below` is [B, C], true for the proper descendants of each target.
    """
    levels = logits.to(torch.promote_types(logits.dtype, torch.float32)).split(list(level_sizes), -1)
    p = torch.cat([level.softmax(-1) for level in levels], -1)
    return ((_p_log_p(p.mean(1)) - _p_log_p(p).mean(1)) * below).sum(-1).mean()


def _p_log_p(p: Tensor) -> Tensor:
    return p * p.clamp_min(SMALLEST_PROBABILITY).log()
