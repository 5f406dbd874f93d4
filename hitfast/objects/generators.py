"""The image-to-image generators: CycleGAN's, its pyramid of branches, and pix2pixHD's."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast import ops
from hitfast.gan.layers import Conv, ResidualBlocks, UpsampleConv, halved
from hitfast.nn import BottlenextBlock
from hitfast.ops.blocks import depth_to_space
from hitfast.ops.convolution import conv2d

GROUPS = 16
_NARROWEST_GROUP = 4  # that the kernel covers

Blocks = Callable[[int], nn.Module]
"""Makes a chain of residual blocks with so many channels."""


def residual_blocks(
    channels: int, count: int, *, bottlenext: bool, mode: str, bias: bool = False, groups: int | None = None
) -> nn.Module:
    """`bias` gives every convolution the bias that published networks have, and that its norm removes."""
    if not bottlenext:
        return ResidualBlocks(channels, count, mode=mode, activation="relu", bias=bias)
    groups = groups or next(g for g in (GROUPS, 8, 4, 2, 1) if g == 1 or channels // 2 % (g * _NARROWEST_GROUP) == 0)
    blocks = nn.Sequential(*(_Bottlenext(channels, groups=groups, padding_mode=mode) for _ in range(count)))
    for layer in blocks.modules():
        if bias and isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    return blocks


class _Bottlenext(BottlenextBlock):
    """With its weights cast to the input's dtype, as every layer here has them."""

    def forward(self, x: Tensor) -> Tensor:
        weights = (conv.weight.to(x.dtype) for conv in (self.reduce, self.grouped, self.expand))
        return ops.bottlenext(x, *weights, **self.options)


class _Down(Conv):
    """A convolution under an instance norm and a ReLU."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.kernel_size[0] == 7:
            return ops.instance_norm(super().forward(x, biased=False), activation="relu")
        x = conv2d(x, self.weight.to(x.dtype), None, self.stride, (self.kernel_size[0] - 1) // 2)
        return ops.instance_norm(x, activation="relu")


class _Transposed(nn.ConvTranspose2d):
    """CycleGAN's doubling, for a norm to follow."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool) -> None:
        super().__init__(inputs, outputs, 3, 2, 1, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return F.conv_transpose2d(x, self.weight.to(x.dtype), None, 2, 1, 1)


class _Pyramid(nn.Module):
    """Down through `downs` and up through `ups`. Each of the coarsest maps has a branch, added on the way up."""

    def __init__(self, downs: Sequence[_Down], ups: Sequence[nn.Module], branches: int, blocks: Blocks) -> None:
        super().__init__()
        self.downs, self.ups = nn.ModuleList(downs), nn.ModuleList(ups)
        self.branches = nn.ModuleList(blocks(down.out_channels) for down in downs[::-1][:branches])

    def forward(self, x: Tensor, halo: int = 0) -> Tensor:
        """The result carries `halo` pixels of reflection."""
        maps = []
        for down in self.downs:
            maps.append(x := down(x))
        x, *finer = (branch(features) for branch, features in zip(self.branches, maps[::-1], strict=False))
        for i, up in enumerate(self.ups):
            residual, pad = finer[i] if i < len(finer) else None, halo if i == len(self.ups) - 1 else 0
            x = ops.instance_norm(up(x), activation="relu", residual=residual, pad=pad)
        return x


def _published_pyramid(inputs: int, width: int, halvings: int, branches: int, blocks: Blocks, bias: bool) -> _Pyramid:
    steps = list(pairwise(width << i for i in range(halvings + 1)))
    downs = [_Down(inputs, width, 7, mode="reflect", bias=bias), *(_Down(a, b, 3, 2, bias=bias) for a, b in steps)]
    return _Pyramid(downs, [_Transposed(b, a, bias=bias) for a, b in reversed(steps)], branches, blocks)


class PaperGenerator(nn.Module):
    """The thesis's feature translation pyramid. With one branch it is CycleGAN's generator. It ends before the tanh."""

    def __init__(self, inputs: int, outputs: int, width: int, halvings: int, branches: int, blocks: Blocks) -> None:
        super().__init__()
        self.pyramid = _published_pyramid(inputs, width, halvings, branches, blocks, bias=False)
        self.head = Conv(width, outputs, 7, mode="reflect", gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.pyramid(x, self.head.halo), padded=True)


class FastGenerator(nn.Module):
    """The same pyramid with zero padding and no layer at full size: the last doubling stays packed in channels."""

    def __init__(self, inputs: int, outputs: int, width: int, halvings: int, branches: int, blocks: Blocks) -> None:
        super().__init__()
        widths = [width << i for i in range(halvings)]
        downs = [_Down(a, b, 4, 2, bias=False) for a, b in pairwise([inputs, *widths])]
        ups = [UpsampleConv(a, b, mode="zeros", bias=False) for a, b in pairwise(widths[::-1])]
        self.pyramid = _Pyramid(downs, ups, branches, blocks)
        self.finish = _Down(width, width, bias=False)
        self.head = Conv(width, 4 * outputs, gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return depth_to_space(self.head(self.finish(self.pyramid(x))), 2)


class Pix2PixHD(nn.Module):
    """pix2pixHD's generator with one local enhancer (Wang et al., CVPR 2018). The defaults are its Cityscapes model.

    It maps channels-last [N, inputs, H, W], with sides that are multiples of `stride`, to [N, outputs, H, W] in
    [-1, 1]. `efficient` makes its residual blocks bottlenext blocks, in `groups` groups: None suits the kernel.
    """

    def __init__(
        self,
        inputs: int = 36,
        outputs: int = 3,
        width: int = 32,
        *,
        halvings: int = 4,
        blocks: int = 9,
        local_blocks: int = 3,
        efficient: bool = True,
        groups: int | None = GROUPS,
    ) -> None:
        super().__init__()
        chain = partial(residual_blocks, bottlenext=efficient, mode="reflect", bias=True, groups=groups)
        self.stride = 2 << halvings
        self.coarse = _published_pyramid(inputs, 2 * width, halvings, 1, partial(chain, count=blocks), bias=True)
        self.down = nn.Sequential(_Down(inputs, width, 7, mode="reflect"), _Down(width, 2 * width, 3, 2))
        self.up = nn.Sequential(chain(2 * width, local_blocks), _Transposed(2 * width, width, bias=True))
        self.head = Conv(width, outputs, 7, mode="reflect", gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(self.down(x) + self.coarse(halved(x)))
        return self.head(ops.instance_norm(x, activation="relu", pad=self.head.halo), padded=True).tanh()
