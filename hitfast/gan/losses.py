"""Losses that are plain functions of tensors. Each is computed in at least float32."""

from collections.abc import Iterable
from functools import reduce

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
    """Low when the places that look alike in a source also look alike in its translations."""
    return _decorrelation(_self_similarity(source_features), _self_similarity(translated_features))


def edge_loss(sources: Tensor, translations: Tensor) -> Tensor:
    """Low when the strong edges stay where they were, whichever side of them is brighter."""
    return _decorrelation(_edge_map(sources), _edge_map(translations))


def _self_similarity(features: Tensor) -> Tensor:
    places = _widened(features).flatten(2).mT
    places = F.normalize(places - places.mean(1, keepdim=True), dim=2)
    return (places @ places.mT) * (1 - torch.eye(places.shape[1], device=places.device))


def _edge_map(images: Tensor) -> Tensor:
    x = F.avg_pool2d(_widened(images), max(images.shape[-1] // _EDGE_SIDE, 1))
    corner = x[:, :, 1:, 1:]
    slopes = (corner - x[:, :, :-1, 1:]).square() + (corner - x[:, :, 1:, :-1]).square()
    return F.avg_pool2d((slopes.sum(1, keepdim=True) + 1e-4).sqrt(), 5, 2)


def _decorrelation(sources: Tensor, translations: Tensor) -> Tensor:
    """One minus the mean correlation of each source's map with the maps of its translations, which are adjacent."""
    a, b = (F.normalize(v - v.mean(1, keepdim=True), dim=1) for v in (sources.flatten(1), translations.flatten(1)))
    return 1 - (a[:, None] * b.unflatten(0, (len(a), -1))).sum(2).mean()
