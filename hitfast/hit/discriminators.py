"""The discriminators. Each scores how real an image is, given `paths`: its node and ancestors, [N, K]."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hitfast.gan.layers import LEAK, Conv, activated_chain, halved, halving_convs, leaky
from hitfast.ops.bias_act import apply_epilogue
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.skips import treated_and_plain


class Verdict(NamedTuple):
    realness: Tensor
    """[N, ...]"""
    logits: Tensor
    """[N, classes of all levels]"""


class MultiScaleDiscriminator(nn.Module):
    """The paper's: three unshared trunks at halving sizes. Realness does not depend on the category."""

    def __init__(self, width: int, classes: int, mode: str) -> None:
        super().__init__()
        widths = [3, width, 2 * width, 4 * width, 8 * width]
        self.trunks = nn.ModuleList(nn.ModuleList(halving_convs(widths, mode=mode)) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(widths[-1], 1 + classes) for _ in range(3))
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0)

    def forward(self, x: Tensor, paths: Tensor) -> list[Verdict]:
        verdicts = []
        for scale, (trunk, head) in enumerate(zip(self.trunks, self.heads, strict=True)):
            if scale:
                x = halved(x)
            features = activated_chain(trunk.children(), x)
            scores = head(features.permute(0, 2, 3, 1).to(paths.dtype))
            verdicts.append(Verdict(scores[..., 0], scores[..., 1:].mean((1, 2))))
        return verdicts


class ProjectionDiscriminator(nn.Module):
    """Residual, with no norm. Realness is the features' product with the embeddings along the category's path."""

    def __init__(self, width: int, size: int, nodes: int, classes: int) -> None:
        super().__init__()
        # Enough halvings to end on a map of side 4 to 7; the last layers keep their widths at every size.
        maps = (size // 4).bit_length() - 1
        widths = ([width // 2] * maps + [width, 2 * width, 4 * width, 4 * width, 6 * width])[-maps:]
        self.stem = Conv(3, widths[0], 4, 2)
        self.mixes = nn.ModuleList(Conv(channels, channels) for channels in widths[:-1])
        self.downs = nn.ModuleList(Conv(a, b, 4, 2, gain=1) for a, b in pairwise(widths))
        self.skips = nn.ModuleList(Conv(a, b, 2, 2, bias=False, gain=0.7) for a, b in pairwise(widths))
        self.summary = nn.Linear(widths[-1] * (size >> maps) ** 2, 8 * width)
        self.embedding = nn.Parameter(torch.randn(nodes, 8 * width) * 0.02)
        self.classifier = nn.Linear(8 * width, classes)

    def forward(self, x: Tensor, paths: Tensor) -> list[Verdict]:
        # x stays without its bias, which is added only on the way into an activation. That spares each level a pass.
        bias: Tensor = self.stem.get_parameter("bias")
        x, activation = self.stem(x, biased=False), Epilogue(LEAK)
        for mix, down, skip in zip(self.mixes, self.downs, self.skips, strict=True):
            activated, x = treated_and_plain(x, bias, activation)
            x = skip(x) + down(mix(activated, slope=LEAK), biased=False)
            bias = torch.addmv(down.get_parameter("bias"), skip.get_parameter("weight").sum((2, 3)), bias)
        x = apply_epilogue(x, bias, activation)
        features = leaky(self.summary(x.permute(0, 2, 3, 1).flatten(1).to(paths.dtype)))
        return [Verdict((features * (paths @ self.embedding)).sum(1), self.classifier(features))]
