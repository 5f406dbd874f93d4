"""The networks that read and write outlines, [N, K, 2]. They are small, and compute in float32 on every device."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD_WIDTH = 32
_GATHER_GAIN = 0.25  # Adam moves the latent by the sum of thousands of weights' steps
_CRITIC_WIDTH = 128
_LEAK = 0.2
_BEND_GAIN = 8.0  # brings second differences to about the size of the points


class Block(nn.Module):
    """Self-attention and a feed-forward layer, each after a layer norm. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(1, width // _HEAD_WIDTH))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        for last in self.mix, self.narrow:
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)

    def forward(self, x: Tensor) -> Tensor:
        # The norms have no scale or shift: the layers after them would absorb both.
        parts = self.qkv(F.layer_norm(x, x.shape[-1:])).unflatten(2, (3, self.heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        x = x + self.mix(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return x + self.narrow(self.widen(F.layer_norm(x, x.shape[-1:])).relu())


class ShapeTransformer(nn.Module):
    """One encoder for all classes, which is not told the class, and one decoder, which is."""

    def __init__(self, classes: int, points: int, width: int, layers: int, latent: int) -> None:
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.ids = nn.Parameter(torch.randn(points, width) * 0.3)
        self.blank = nn.Parameter(torch.zeros(width))
        self.encoder = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.gather = nn.Linear(points * width, latent)
        self.scatter = nn.Linear(latent, points * width)
        self.queries = nn.Parameter(torch.randn(classes, points * width) * 0.3)
        self.decoder = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.place = nn.Linear(width, 2)

    def encode(self, outlines: Tensor, blanked: Tensor | None = None) -> Tensor:
        """Latents [N, latent]. `blanked` [N, K, 1] marks the points whose place is withheld."""
        words = self.embed(outlines)
        if blanked is not None:
            words = torch.where(blanked, self.blank, words)
        tokens = self.encoder(words + self.ids)
        return self.gather(tokens.flatten(1)) * _GATHER_GAIN

    def decode(self, latents: Tensor, classes: Tensor) -> Tensor:
        """All points at once, from a query for each. `classes` is one-hot, [N, classes]."""
        tokens = torch.addmm(self.scatter(latents), classes, self.queries)
        return self.place(self.decoder(tokens.unflatten(1, self.ids.shape)))

    def forward(self, outlines: Tensor, classes: Tensor) -> Tensor:
        return self.decode(self.encode(outlines), classes)


class Perceptron(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        widths = [inputs, _CRITIC_WIDTH, _CRITIC_WIDTH]
        hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.LeakyReLU(_LEAK))]
        super().__init__(*hidden, nn.Linear(_CRITIC_WIDTH, outputs))


class OutlineCritic(nn.Module):
    """How real an outline is as one of its class, from its points and how it bends at each."""

    def __init__(self, classes: int, points: int) -> None:
        super().__init__()
        self.layers = Perceptron(4 * points, classes)

    def forward(self, outlines: Tensor, classes: Tensor) -> Tensor:
        bends = (outlines.roll(1, 1) + outlines.roll(-1, 1) - 2 * outlines) * _BEND_GAIN
        return (self.layers(torch.cat([outlines, bends], 2).flatten(1)) * classes).sum(1)
