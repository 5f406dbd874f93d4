"""Losses that are plain functions of tensors. Each is computed in at least float32."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

_EDGE_SIDE = 64


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def l1(a: Tensor, b: Tensor) -> Tensor:
    gap = a - b
    return torch.linalg.vector_norm(gap, 1, dtype=torch.promote_types(gap.dtype, torch.float32)) / gap.numel()


def adversarial(kind: str, realness: Tensor, *, real: bool) -> Tensor:
    """The cost of these scores if they ought to say `real`."""
    if kind == "least_squares":
        return (realness - float(real)).square().mean()
    signed = -realness if real else realness
    return (F.softplus(signed) if kind == "logistic" else F.relu(1 + signed)).mean()


def r1(realness: Tensor, images: Tensor) -> Tensor:
    """Mescheder et al., ICML 2018: the mean squared gradient of `realness`, summed over real `images`, at each."""
    (gradient,) = torch.autograd.grad(realness, images, create_graph=True)
    return gradient.to(realness.dtype).square().sum() / len(images)


def total(values: Iterable[Tensor]) -> Tensor:
    """`sum`, without a kernel that adds 0."""
    return reduce(torch.add, values)


def total_variation(images: Tensor) -> Tensor:
    return l1(images[:, :, 1:], images[:, :, :-1]) + l1(images[..., 1:], images[..., :-1])


def layout_loss(source_features: Tensor, translated_features: Tensor) -> Tensor:
    """Low when the places that look alike in a source also look alike in its translations, which are adjacent.

    One minus the correlation of two matrices of cosines between places, each with zeros on its diagonal.
    """
    a, b = (_Places.of(features, len(source_features)) for features in (source_features, translated_features))
    return 1 - (a.scatter(b) / (a.scatter(a) * b.scatter(b)).clamp_min(1e-24).sqrt()).mean()


def edge_loss(sources: Tensor, translations: Tensor) -> Tensor:
    """Low when the strong edges stay where they were, whichever side of them is brighter."""
    return _decorrelation(_edge_map(sources), _edge_map(translations))


class _Places(NamedTuple):
    """Stands for the matrices of cosines between places, which are never formed: that spares many large passes."""

    directions: Tensor
    """[sources, images of each, places, channels], from each image's mean"""
    diagonal: Tensor
    """One, or zero for a place with no direction."""
    total: Tensor
    """Of the other cosines."""

    @classmethod
    def of(cls, features: Tensor, sources: int) -> Self:
        places = _widened(features).flatten(2).mT.unflatten(0, (sources, -1))
        places = places - places.mean(2, keepdim=True)
        lengths = torch.linalg.vector_norm(places, dim=3)
        scales = lengths.clamp_min(1e-12).reciprocal()
        directions, diagonal = places * scales[..., None], (lengths * scales).detach().square()
        return cls(directions, diagonal, directions.sum(2).square().sum(2) - diagonal.sum(2))

    def scatter(self, other: Self) -> Tensor:
        """The inner product of the two matrices, each less its mean. That of x x' and y y' is the square of x' y."""
        whole = (self.directions.mT @ other.directions).square().sum((2, 3))
        return whole - (self.diagonal * other.diagonal).sum(2) - self.total * other.total / self.diagonal.shape[2] ** 2


def _edge_map(images: Tensor) -> Tensor:
    x = F.avg_pool2d(_widened(images), max(images.shape[-1] // _EDGE_SIDE, 1))
    corner = x[:, :, 1:, 1:]
    slopes = (corner - x[:, :, :-1, 1:]).square() + (corner - x[:, :, 1:, :-1]).square()
    return F.avg_pool2d((slopes.sum(1, keepdim=True) + 1e-4).sqrt(), 5, 2)


def _decorrelation(sources: Tensor, translations: Tensor) -> Tensor:
    """One minus the mean correlation of each source's map with the maps of its translations, which are adjacent."""
    a, b = (F.normalize(v - v.mean(1, keepdim=True), dim=1) for v in (sources.flatten(1), translations.flatten(1)))
    return 1 - (a[:, None] * b.unflatten(0, (len(a), -1))).sum(2).mean()
