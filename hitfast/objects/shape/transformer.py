"""The network that reads and writes outlines, [N, K, 2].

Outlines and tokens are float32 on every device. A 16-bit `dtype` lets a GPU's kernels multiply in it.
"""

import torch
from torch import Tensor, nn

from hitfast.ops.transformer import decode_points, encode_points

_GATHER_GAIN = 0.25  # Adam moves the latent by the sum of thousands of weights' steps


class Block(nn.Module):
    """The weights of self-attention and a feed-forward layer. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        for last in self.mix, self.narrow:
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)


class ShapeTransformer(nn.Module):
    """One encoder for all classes, which is not told the class, and one decoder, which is."""

    def __init__(self, classes: int, points: int, width: int, layers: int, latent: int) -> None:
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.ids = nn.Parameter(torch.randn(points, width) * 0.3)
        self.blank = nn.Parameter(torch.zeros(width))
        self.encoder = nn.ModuleList(Block(width) for _ in range(layers))
        self.gather = nn.Linear(points * width, latent)
        self.scatter = nn.Linear(latent, points * width)
        self.queries = nn.Parameter(torch.randn(classes, points * width) * 0.3)
        self.decoder = nn.ModuleList(Block(width) for _ in range(layers))
        self.place = nn.Linear(width, 2)

    def encode(self, outlines: Tensor, blanked: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Latents [N, latent]. `blanked` [N, K, 1] marks the points whose place is withheld."""
        embedding = self.embed.weight, self.embed.bias, self.blank, self.ids
        tokens = encode_points(outlines, blanked, embedding, [*self.encoder.parameters()], dtype)
        return self.gather(tokens.flatten(1)) * _GATHER_GAIN

    def decode(self, latents: Tensor, classes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """All points at once, from a query for each. `classes` is one-hot, [N, classes]."""
        tokens = torch.addmm(self.scatter(latents), classes, self.queries).unflatten(1, self.ids.shape)
        return decode_points(tokens, [*self.place.parameters()], [*self.decoder.parameters()], dtype)

    def forward(self, outlines: Tensor, classes: Tensor) -> Tensor:
        return self.decode(self.encode(outlines, torch.zeros_like(outlines[..., :1], dtype=torch.bool)), classes)
