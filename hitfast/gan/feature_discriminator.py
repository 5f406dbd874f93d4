"""The discriminator that judges by a frozen backbone's features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from hitfast.gan.layers import Conv, activated_chain


class FeatureDiscriminator(nn.Module):
    """Two spectral-norm convolutions and a path projection on each of a frozen backbone's four stages."""

    def __init__(self, width: int, stage_channels: Sequence[int], nodes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList()
        for stage, channels in enumerate(stage_channels):
            layers = [(channels, stage < 2), (width, stage < 1)]  # the early stages' large maps are halved
            convs = (Conv(inputs, width, *((4, 2) if halve else (3, 1))) for inputs, halve in layers)
            self.heads.append(nn.ModuleList(map(spectral_norm, convs)))
        self.embeddings = nn.Parameter(torch.randn(len(stage_channels), nodes, width) * 0.05)

    def forward(self, stages: Sequence[Tensor], paths: Tensor) -> list[Tensor]:
        """A map of realness scores for each stage."""
        scores = []
        for x, head, embedding in zip(stages, self.heads, paths @ self.embeddings, strict=True):
            x = activated_chain(head.children(), x)
            scores.append((x.to(paths.dtype) * embedding[..., None, None]).sum(1))
        return scores
