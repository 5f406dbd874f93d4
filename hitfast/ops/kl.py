"""KL divergence between diagonal Gaussians."""

import torch
from torch import Tensor


def gaussian_kl(mean1: Tensor, logvar1: Tensor, mean2: Tensor, logvar2: Tensor) -> Tensor:
    """KL(N_1 || N_2), summed over the last axis; all four arguments broadcast. At least float32."""
    mean1, logvar1, mean2, logvar2 = (
        x.to(torch.promote_types(x.dtype, torch.float32)) for x in (mean1, logvar1, mean2, logvar2)
    )
    log_ratio = logvar1 - logvar2
    return 0.5 * (log_ratio.expm1() - log_ratio + (mean1 - mean2).square() * (-logvar2).exp()).sum(-1)


def pairwise_kl(mean: Tensor, logvar: Tensor) -> Tensor:
    """`out[i, j]` = KL(N_i || N_j) for K Gaussians; `mean` and `logvar` are [K, D]."""
    return gaussian_kl(mean.unsqueeze(1), logvar.unsqueeze(1), mean, logvar)
