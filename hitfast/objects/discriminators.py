"""The multi-scale PatchGAN."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hitfast import ops
from hitfast.gan.layers import LEAK, Conv, halved, halving_convs


class PatchDiscriminator(nn.Module):
    """Unshared trunks at halving sizes. `published` is CycleGAN's trunk; the other has no norm, and so suits R1."""

    def __init__(self, inputs: int, width: int, scales: int, *, published: bool) -> None:
        super().__init__()
        self.published = published
        self.trunks = nn.ModuleList(self._trunk([inputs, width, 2 * width, 4 * width]) for _ in range(scales))

    def forward(self, x: Tensor) -> list[Tensor]:
        """For each scale, a float32 map of realness scores: [N, 1, h, w]."""
        return [layers[-1].float() for layers in self.features(x)]

    def features(self, x: Tensor) -> list[list[Tensor]]:
        """For each scale, every layer's output. The last is realness."""
        found = []
        for scale, trunk in enumerate(self.trunks):
            maps = [x := halved(x) if scale else x]
            convs: list[Any] = list(trunk.children())
            for i, conv in enumerate(convs[:-1]):
                if i and self.published:
                    maps.append(ops.instance_norm(conv(maps[-1], biased=False), activation="leaky_relu"))
                else:
                    maps.append(conv(maps[-1], slope=LEAK))
            found.append([*maps[1:], convs[-1](maps[-1])])
        return found

    def _trunk(self, widths: list[int]) -> nn.ModuleList:
        kernel, last = (4, 2 * widths[-1]) if self.published else (3, widths[-1])
        ends = [Conv(a, b, kernel, gain=1) for a, b in pairwise([widths[-1], last, 1])]
        return nn.ModuleList([*halving_convs(widths), *ends])
