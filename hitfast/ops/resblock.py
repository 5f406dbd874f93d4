"""The residual block of MUNIT, HIT and CycleGAN, with its padding written by the norms."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hitfast.ops.arguments import check_padding_mode
from hitfast.ops.bias_act import pad_image
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.convolution import conv2d
from hitfast.ops.dispatch import Op
from hitfast.ops.norm import adain
from hitfast.ops.selfcheck import Sample
from hitfast.ops.skips import treated_and_plain, whole_and_interior


def adain_resblock(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    gamma1: Tensor | None,
    beta1: Tensor | None,
    gamma2: Tensor | None,
    beta2: Tensor | None,
    *,
    padding_mode: str = "reflect",
    activation: str | None = "relu",
    negative_slope: float = 0.2,
    eps: float = 1e-5,
    scale_offset: float = 0.0,
    styles_per_sample: int = 1,
    padded_input: bool = False,
    padded_output: bool = False,
) -> Tensor:
    """`x + adain(conv(activation(adain(conv(x, w1), gamma1, beta1)), w2), gamma2, beta2)`.

    The convolutions follow autocast, and the result has their dtype. They take no bias: the norm would remove it.

    Args:
        x: [N, C, H, W].
        w1, w2: [M, C, k, k] and [C, M, k, k], for one odd k.
        gamma1, beta1, gamma2, beta2: as for `adain`. All None is a plain instance-norm block.
        styles_per_sample: with S, the gammas, betas and result have N * S rows, and the first convolution
            still runs once for each sample.
        padded_input, padded_output: `x`, or the result, carries its k // 2 pixels of padding, so that a chain
            of blocks never copies to pad. Both are ignored for "zeros", which the convolution pads for free.
    """
    _check_weights(x, w1, w2)
    check_padding_mode(padding_mode)
    reach = w1.shape[-1] // 2
    halo, conv_padding = (0, reach) if padding_mode == "zeros" else (reach, 0)
    if not halo or (padded_input and padded_output):
        padded = skip = x
    elif padded_input:
        padded, skip = whole_and_interior(x, halo)
    elif padded_output:
        padded = skip = pad_image(x, halo, padding_mode)
    else:
        padded, skip = treated_and_plain(x, None, Epilogue(pad=halo, padding_mode=padding_mode))
    norm = partial(adain, negative_slope=negative_slope, eps=eps, scale_offset=scale_offset, padding_mode=padding_mode)
    hidden = conv2d(padded, w1, padding=conv_padding)
    hidden = norm(hidden, gamma1, beta1, activation=activation, pad=halo, styles_per_sample=styles_per_sample)
    hidden = conv2d(hidden, w2, padding=conv_padding)
    return norm(hidden, gamma2, beta2, residual=skip, pad=halo if padded_output else 0)


def _check_weights(x: Tensor, w1: Tensor, w2: Tensor) -> None:
    if x.ndim != 4 or w1.ndim != 4:
        raise ValueError(f"adain_resblock takes a 4-D input and weights, not {list(x.shape)} and {list(w1.shape)}")
    channels, middle, k = x.shape[1], w1.shape[0], w1.shape[-1]
    if k % 2 == 0 or w1.shape != (middle, channels, k, k) or w2.shape != (channels, middle, k, k):
        raise ValueError(
            f"adain_resblock takes weights [M, {channels}, k, k] and [{channels}, M, k, k] with k odd, "
            f"not {list(w1.shape)} and {list(w2.shape)}"
        )


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    draw = partial(torch.randn, generator=generator, dtype=torch.float32)
    x = draw(2, 8, 9, 10).contiguous(memory_format=torch.channels_last)

    def block(x: Tensor, weights: Tensor, styles: Tensor) -> Tensor:
        # No activation: cuDNN may round to TF32, which would flip some signs under one and blur the comparison.
        (w1, w2), (gamma1, gamma2, beta2) = weights, styles
        return adain_resblock(x, w1, w2, gamma1, None, gamma2, beta2, activation=None, styles_per_sample=2)

    yield Sample(block, (x, draw(2, 8, 8, 3, 3), draw(3, 4, 8)), tolerance=5e-3)


Op("adain_resblock", {}, _samples)
