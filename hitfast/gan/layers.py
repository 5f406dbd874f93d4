"""The layers of the models' networks.

Weights stay in float32 and are cast to the dtype of the activations, so precision follows the input, with no autocast.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast import ops
from hitfast.ops.bias_act import pad_image
from hitfast.ops.norm_reference import NormOptions
from hitfast.ops.thin_conv import THIN_HALO
from hitfast.ops.upsample_norm import upsample_norm

LEAK = 0.2
RELU_GAIN = 2**0.5


class Conv(nn.Conv2d):
    """A convolution that divides the size by its stride. The weights are normal, with deviation gain / √fan-in."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        mode: str = "zeros",
        bias: bool = True,
        gain: float = RELU_GAIN,
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=bias, padding_mode=mode)  # type: ignore[arg-type]
        nn.init.normal_(self.weight, std=gain / (inputs * kernel**2) ** 0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        # The padding that the layer in front can write for this layer. Zeros come free with the convolution.
        self.halo = 0 if mode == "zeros" else THIN_HALO if kernel == 7 else (kernel - 1) // 2

    def forward(
        self, x: Tensor, *, padded: bool = False, biased: bool = True, slope: float = 1.0, pad: int = 0
    ) -> Tensor:
        """The convolution, then a leaky ReLU of this `slope`, then `pad` pixels of padding for the next layer.

        `padded`: x carries `halo` already. `biased=False` skips a bias that an instance norm would remove.
        """
        weight, bias, mode = self.weight.to(x.dtype), self.bias if biased else None, self.padding_mode
        after: dict[str, Any] = {"activation": "leaky_relu", "negative_slope": slope, "pad": pad, "padding_mode": mode}
        if self.kernel_size[0] == 7:
            return ops.thin_conv2d(x, weight, bias, padded_input=padded, **after)
        if not padded:
            x = pad_image(x, self.halo, mode)
        return ops.conv2d_act(x, weight, bias, self.stride, 0 if self.halo else (self.kernel_size[0] - 1) // 2, **after)


class UpsampleConv(Conv):
    """Nearest-neighbour doubling, then a 5x5 convolution."""

    def __init__(self, inputs: int, outputs: int, *, mode: str, bias: bool, packed: bool = False) -> None:
        super().__init__(inputs, outputs, 5, mode=mode, bias=bias)
        self.packed = packed

    def forward(self, x: Tensor, norm: tuple[Tensor, Tensor, NormOptions] | None = None) -> Tensor:  # type: ignore[override]
        """`norm`: the scale, shift and options of a norm that follows."""
        weight, mode = self.weight.to(x.dtype), self.padding_mode
        if norm:
            return upsample_norm(x, weight, self.bias, *norm[:2], norm[2]._replace(padding_mode=mode))
        return ops.upsample_conv2d(x, weight, self.bias, padding_mode=mode, packed=self.packed)


class ResidualBlocks(nn.Module):
    """A chain of residual blocks under AdaIN, or under plain instance norm when given no modulation."""

    def __init__(self, channels: int, blocks: int, *, mode: str, activation: str, bias: bool) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(channels, channels, mode=mode, bias=bias) for _ in range(2 * blocks))
        self.mode, self.activation = mode, activation
        self.halo = int(mode != "zeros")

    def forward(
        self,
        x: Tensor,
        modulation: Sequence[tuple[Tensor, Tensor]] | None = None,
        *,
        scale_offset: float = 0.0,
        padded: bool = False,
    ) -> Tensor:
        """`modulation` is a (gamma, beta) for each convolution, with any whole number of rows for each sample."""
        pairs: Sequence[tuple[Tensor | None, Tensor | None]] = modulation or [(None, None)] * len(self.convs)
        weights = [conv.get_parameter("weight").to(x.dtype) for conv in self.convs]
        styles = modulation[0][0].shape[0] // x.shape[0] if modulation else 1
        for i in range(0, len(weights), 2):
            x = ops.adain_resblock(
                x,
                weights[i],
                weights[i + 1],
                *pairs[i],
                *pairs[i + 1],
                padding_mode=self.mode,
                activation=self.activation,
                scale_offset=scale_offset,
                styles_per_sample=1 if i else styles,
                padded_input=padded or i > 0,
                padded_output=i + 2 < len(weights),
            )
        return x


def halving_convs(widths: Sequence[int], *, mode: str = "zeros", bias: bool = True) -> list[Conv]:
    return [Conv(inputs, outputs, 4, 2, mode=mode, bias=bias) for inputs, outputs in pairwise(widths)]


def activated_chain(convs: Iterable[nn.Module], x: Tensor, slope: float = LEAK) -> Tensor:
    """Each `Conv` in turn, under a leaky ReLU. Each writes the padding of the next."""
    layers: list[Any] = list(convs)
    halos = [conv.halo for conv in layers[1:]] + [0]
    for i, (conv, halo) in enumerate(zip(layers, halos, strict=True)):
        x = conv(x, padded=i > 0, slope=slope, pad=halo)
    return x


def halved(x: Tensor) -> Tensor:
    """The 3x3 average that leads from one scale of a discriminator to the next."""
    # A padded pool's channels-last gradient is wrong on CUDA in torch 2.11 (pytorch/pytorch#188344).
    x = F.avg_pool2d(x.contiguous(), 3, 2, 1, count_include_pad=False)
    return x.contiguous(memory_format=torch.channels_last)


def leaky(x: Tensor) -> Tensor:
    return F.leaky_relu(x, LEAK)
