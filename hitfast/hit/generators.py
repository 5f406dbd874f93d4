"""The generators: a content encoder, a style encoder, and a decoder that a style steers through AdaIN."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast import ops
from hitfast.gan.layers import LEAK, Conv, ResidualBlocks, UpsampleConv, activated_chain, halving_convs
from hitfast.hit.config import HITConfig
from hitfast.ops.blocks import depth_to_space
from hitfast.ops.norm_reference import NormOptions

_MAPPING_WIDTH = 256
_DECODER_BLOCKS = 3
_LAYER_NORM = NormOptions(per_sample=True, eps_outside=True, correction=1, slope=0.0)
_LEAKY_ADAIN = NormOptions(scale_offset=1.0, slope=LEAK)


class ContentEncoder(nn.Module):
    def __init__(self, convs: list[Conv], blocks: int, activation: str) -> None:
        super().__init__()
        last = convs[-1]
        self.mode, self.activation, has_bias = last.padding_mode, activation, last.bias is not None
        self.convs = nn.ModuleList(convs)
        self.blocks = ResidualBlocks(last.out_channels, blocks, mode=self.mode, activation=activation, bias=has_bias)

    def forward(self, x: Tensor) -> Tensor:
        for i, conv in enumerate(self.convs):
            x = conv(x, padded=i > 0, biased=False)
            # Every layer that follows, 4x4 or 3x3, takes the same one pixel of padding.
            x = ops.instance_norm(x, activation=self.activation, pad=self.blocks.halo, padding_mode=self.mode)
        return self.blocks(x, padded=True)


class StyleEncoder(nn.Module):
    def __init__(self, convs: list[Conv], style_dim: int, slope: float) -> None:
        super().__init__()
        self.convs, self.slope = nn.ModuleList(convs), slope
        self.head = nn.Linear(convs[-1].out_channels, style_dim)

    def forward(self, x: Tensor) -> Tensor:
        x = activated_chain(self.convs, x, self.slope)
        return self.head(x.mean((2, 3), dtype=self.head.weight.dtype))


class Mapping(nn.Module):
    """From a style to a (gamma, beta) for each AdaIN layer."""

    def __init__(self, style_dim: int, channels: list[int], *, strong_start: bool) -> None:
        super().__init__()
        self.channels = channels
        self.hidden = nn.ModuleList([nn.Linear(style_dim, _MAPPING_WIDTH), nn.Linear(_MAPPING_WIDTH, _MAPPING_WIDTH)])
        self.out = nn.Linear(_MAPPING_WIDTH, 2 * sum(channels))
        for layer in self.modules():
            if isinstance(layer, nn.Linear) and (strong_start or layer is not self.out):
                nn.init.kaiming_normal_(layer.weight)
                if strong_start:
                    nn.init.zeros_(layer.bias)

    def forward(self, style: Tensor) -> list[tuple[Tensor, Tensor]]:
        for layer in self.hidden:
            style = F.relu(layer(style))
        parts = self.out(style).split(self.channels * 2, 1)
        return list(zip(parts[: len(self.channels)], parts[len(self.channels) :], strict=True))


class PaperDecoder(nn.Module):
    """AdaIN in the residual blocks only; two doublings under per-sample norm."""

    def __init__(self, width: int, style_dim: int, mode: str) -> None:
        super().__init__()
        self.mapping = Mapping(style_dim, [4 * width] * 2 * _DECODER_BLOCKS, strong_start=True)
        self.blocks = ResidualBlocks(4 * width, _DECODER_BLOCKS, mode=mode, activation="relu", bias=True)
        widths = (2 * width, width)
        self.ups = nn.ModuleList(UpsampleConv(2 * channels, channels, mode=mode, bias=True) for channels in widths)
        self.scales = nn.ParameterList(torch.rand(channels) for channels in widths)
        self.shifts = nn.ParameterList(torch.zeros(channels) for channels in widths)
        self.to_rgb = Conv(width, 3, 7, mode=mode)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        x = self.blocks(content, self.mapping(style))
        for up, scale, shift, halo in zip(self.ups, self.scales, self.shifts, (0, self.to_rgb.halo), strict=True):
            x = up(x, (scale, shift, _LAYER_NORM._replace(pad=halo)))
        return self.to_rgb(x, padded=True).tanh()


class DeepDecoder(nn.Module):
    """AdaIN after every convolution. The last doubling stays packed in channels, so no layer runs at full size."""

    def __init__(self, widths: list[int], style_dim: int, mode: str) -> None:
        """`widths`: the channels of the content, then of each larger map short of the full size."""
        super().__init__()
        self.blocks = ResidualBlocks(widths[0], _DECODER_BLOCKS, mode=mode, activation="leaky_relu", bias=False)
        self.convs = nn.ModuleList()
        channels = [widths[0]] * 2 * _DECODER_BLOCKS
        for inputs, outputs in pairwise(widths):
            self.convs.append(UpsampleConv(inputs, outputs, mode=mode, bias=False))
            self.convs.append(Conv(outputs, outputs, mode=mode, bias=False))
            channels += [outputs, outputs]
        self.convs.append(UpsampleConv(widths[-1], widths[-1] // 4, mode=mode, bias=False, packed=True))
        self.to_rgb = Conv(widths[-1], 3 * 4, mode=mode, gain=0.3)
        self.mapping = Mapping(style_dim, [*channels, widths[-1]], strong_start=False)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        modulation, in_blocks = self.mapping(style), 2 * _DECODER_BLOCKS
        x = self.blocks(content, modulation[:in_blocks], scale_offset=1.0)
        for conv, (gamma, beta) in zip(self.convs, modulation[in_blocks:], strict=True):
            if isinstance(conv, UpsampleConv) and not conv.packed:
                x = conv(x, (gamma, beta, _LEAKY_ADAIN))
            else:
                x = ops.adain(conv(x), gamma, beta, activation="leaky_relu", scale_offset=1.0)
        return depth_to_space(self.to_rgb(x).tanh(), 2)


class Generator(nn.Module):
    """`decoder(content(x), styles)` takes any whole number of styles for each image, an image's styles adjacent."""

    def __init__(self, config: HITConfig) -> None:
        super().__init__()
        width, mode, style_dim = config.width, config.padding, config.style_dim
        self.stride = config.stride
        self.decoder: nn.Module
        if config.generator == "paper":

            def encoder_convs(*widths: int) -> list[Conv]:
                return [Conv(3, width, 7, mode=mode), *halving_convs([width, *widths], mode=mode)]

            self.content = ContentEncoder(encoder_convs(2 * width, 4 * width), blocks=3, activation="relu")
            self.style = StyleEncoder(encoder_convs(2 * width, *[4 * width] * 3), style_dim, slope=0.0)
            self.decoder = PaperDecoder(width, style_dim, mode)
        else:
            halvings = self.stride.bit_length() - 1
            # From the content's 4 x width outwards, halving to no less than a half of width.
            ladder = [max(4 * width >> i, width // 2) for i in range(halvings)]
            content_convs = halving_convs([3, *reversed(ladder)], mode=mode, bias=False)
            self.content = ContentEncoder(content_convs, blocks=2, activation="leaky_relu")
            self.style = StyleEncoder(halving_convs([3, *reversed(ladder), 4 * width], mode=mode), style_dim, LEAK)
            self.decoder = DeepDecoder([ladder[0], *ladder[:-1]], style_dim, mode)
