"""The baselines for single ops: each in ordinary PyTorch, sharing no code with the op that it is timed against."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Norm = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
EPS = 1e-5


def builtin_norm(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """The faster spelling when run eagerly."""
    y = F.instance_norm(x)
    return y if gamma is None or beta is None else y * gamma[:, :, None, None] + beta[:, :, None, None]


def moments_norm(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """The spelling that torch.compile fuses, and keeps channels-last."""
    variance, mean = torch.var_mean(wide(x), (2, 3), correction=0, keepdim=True)
    scale = (variance + EPS).rsqrt()
    if gamma is None or beta is None:
        return ((x - mean) * scale).to(x.dtype)
    return ((x - mean) * (scale * gamma[:, :, None, None]) + beta[:, :, None, None]).to(x.dtype)


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, mode: str = "zeros", stride: int = 1) -> Tensor:
    reach = (weight.shape[-1] - 1) // 2
    if mode != "zeros":
        x, reach = F.pad(x, [reach] * 4, mode), 0
    return F.conv2d(x, weight, bias, stride, reach, groups=x.shape[1] // weight.shape[1])


def upsample_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, mode: str = "zeros") -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # or else the doubling would be in float32
        x = F.interpolate(x, scale_factor=2)
    return conv(x, weight, bias, mode)


def adain_relu(x: Tensor, gamma: Tensor, beta: Tensor, *, norm: Norm) -> Tensor:
    return norm(x, gamma, beta).relu()


def resblock(x: Tensor, w1: Tensor, w2: Tensor, *styles: Tensor, norm: Norm) -> Tensor:
    hidden = norm(conv(x, w1, mode="reflect"), styles[0], styles[1]).relu()
    return x + norm(conv(hidden, w2, mode="reflect"), styles[2], styles[3])


def bottlenext(x: Tensor, w_reduce: Tensor, w_grouped: Tensor, w_expand: Tensor, *, norm: Norm) -> Tensor:
    hidden = norm(conv(x, w_reduce), None, None).relu()
    hidden = norm(conv(hidden, w_grouped, mode="reflect"), None, None).relu()
    return x + norm(conv(hidden, w_expand), None, None)


def divergence(mean: Tensor, logvar: Tensor, nested: Tensor) -> Tensor:
    spread = logvar[:, None] - logvar
    kl = (spread.exp() - spread - 1 + (mean[:, None] - mean).square() * (-logvar).exp()).sum(2) / 2
    over = (kl - 50).relu()
    unrelated = ~(nested | torch.eye(len(nested), dtype=torch.bool, device=nested.device))
    return (over * nested).sum() / nested.sum() + ((200 - over).relu() * unrelated).sum() / unrelated.sum()


def entropy(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> Tensor:
    def p_log_p(p: Tensor) -> Tensor:
        return p * p.clamp_min(1e-12).log()

    p = torch.cat([level.softmax(2) for level in wide(logits).split(list(level_sizes), 2)], 2)
    return ((p_log_p(p.mean(1)) - p_log_p(p).mean(1)) * below).sum(1).mean()
